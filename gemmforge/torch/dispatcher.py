"""Which calls torch has to see as operators, and how an operator gets derivatives that tracers and transforms keep."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

from gemmforge.errors import RequestError

PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
C: Any = torch._C
duals: Any = forward_ad
_library: Any = torch.library.Library("gemmforge", "DEF")  # type: ignore[no-untyped-call]


def constant(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which takes a second to import."""
    function._dynamo_marked_constant = True
    return function


@constant
def transformed() -> bool:
    """Whether forward mode or `torch.func` is at work. A compiler really enters those as it traces."""
    return bool(duals._current_level >= 0 or C._are_functorch_transforms_active())


def watched(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a compiler, a tracer, a mode or a subclass has to see the call as an operator."""
    if torch.compiler.is_compiling():
        return True
    plain = type(first) in PLAIN and PLAIN.issuperset(map(type, others))
    return bool(not plain or C._len_torch_dispatch_stack() or first.is_meta or C._is_tracing())


def unseen(*arrays: Any) -> bool:
    """Whether these are tensors, or None, in whose product torch has no part: not even by autocast or autograd."""
    if watched(*arrays) or C._is_any_autocast_enabled() or transformed():
        return False
    return not (torch.is_grad_enabled() and C._any_requires_grad(*arrays))


def recorded(tensors: Iterable[Tensor]) -> bool:
    """Whether reverse mode follows one of them. Under a transform, False does not rule out a derivative."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def derived(tensors: list[Tensor]) -> bool:
    """Whether either mode follows one of them. Only an operator's own kernel for derivatives gets the whole truth."""
    return recorded(tensors) or (
        transformed() and any(duals.unpack_dual(x, level=0).tangent is not None for x in tensors)
    )


def define(schema: str, compute: Any, describe: Any, mapped: Any = None, tags: tuple[Any, ...] = ()) -> Any:
    """The operator. Without a rule `mapped`, `vmap` calls it for one item after another."""
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    name, _, overload = schema.partition("(")[0].partition(".")
    operator = getattr(getattr(torch.ops.gemmforge, name), overload or "default")

    def looped(info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
        def item(index: int) -> Any:
            return operator(*tree_map(lambda x, axis: x if axis is None else x.select(axis, index), arguments, axes))

        if not info.batch_size:
            raise RequestError("vmap needs at least one item for groups, and for what is quantized")
        stacked = tree_map(lambda *items: torch.stack(items), *map(item, range(info.batch_size)))
        return stacked, tree_map(lambda _: 0, stacked)

    _library.impl(operator, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, describe, lib=_library)
    torch.library.register_vmap(operator, mapped or looped, lib=_library)
    return operator


def serve(operator: Any, kernel: Callable[..., Any], *keys: str) -> None:
    for key in keys:
        _library.impl(operator, kernel, key)


def below(operator: Any, *arguments: Any) -> Any:
    """From an operator's kernel for derivatives: its result, which only outer transforms record."""
    with C._AutoDispatchBelowAutograd():
        return operator(*arguments)


class Derivatives(torch.autograd.Function):
    """An operator's, for one transform at a time, as torch's own have them.

    A function around the operator would be lost in an exported graph, and inside it `torch.func` refuses the Python
    half of `apply`. A subclass has `remember`, `backward`, and `tangent`, which takes what is saved for forward mode
    and then the arguments' tangents.
    """

    remember: Callable[..., None]
    tangent: Callable[..., Tensor]

    @classmethod
    def of(cls, result: Tensor, *arguments: Any) -> Any:
        """The result, which these arguments gave, with its derivatives."""
        with enable_single_level_autograd_function():
            return super(torch.autograd.Function, cls).apply(*arguments, (cls, result))  # type: ignore[misc]

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *arguments, (ctx.own, result) = arguments  # type: ignore[assignment]
        ctx.own.remember(ctx, *arguments)
        return result

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with duals._set_fwd_grad_enabled(True):  # for an outer transform's derivative of this one
            primals = (duals.unpack_dual(each, level=0).primal for each in ctx.saved_tensors)
            return ctx.own.tangent(ctx, *primals, *tangents)
