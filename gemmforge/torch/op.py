"""The operator `gemmforge::matmul`, its derivatives and autocast, and the shortest way through them for each call."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmforge.core import types
from gemmforge.errors import RequestError
from gemmforge.runtime import options as option_readers
from gemmforge.runtime.request import DEFAULTS, Options
from gemmforge.torch import dispatcher, eager
from gemmforge.torch.dispatcher import PLAIN, C, duals, transformed, unseen, watched
from gemmforge.torch.tensors import torch_type

OPTIONS = (  # in a schema, as `texts` gives them
    "str? out_dtype=None, str? accumulate=None, str? device=None, str? strategy=None, str? dtype=None,"
    " bool deterministic=True, bool batch_invariant=False"
)
stacked = C._functorch.is_legacy_batchedtensor  # as gradients are with `is_grads_batched`


def _multiply(a: Tensor, b: Tensor, c: Any, bias: Any, alpha: float, beta: float, options: Options) -> Tensor:
    usual = c is None and options is DEFAULTS
    repeated = eager.repeat(a, b, bias, alpha, None) if usual else None
    return eager.multiply(a, b, c, bias, alpha, beta, options, shortcut=usual) if repeated is None else repeated


def _compute(
    a: Tensor, b: Tensor, c: Any = None, bias: Any = None, alpha: float = 1.0, beta: float = 1.0, *rest: Any
) -> Tensor:
    return _multiply(a, b, c, bias, alpha, 0.0 if c is None else beta, Options(*rest) if rest else DEFAULTS)


def _differentiable(
    a: Tensor, b: Tensor, c: Any = None, bias: Any = None, alpha: float = 1.0, beta: float = 1.0, *rest: Any
) -> Any:
    arguments = a, b, c, bias, alpha, beta
    return _Derivatives.of(dispatcher.below(_operator, *arguments, *rest), *arguments, Options(*rest))


def _entered(*arguments: Any) -> Any:
    """A compiled graph's calls compute at once, and so enter Python only here."""
    return (_compute if unseen(*arguments[:4]) else _differentiable)(*arguments)


def describe(
    a: Tensor, b: Tensor, c: Any = None, bias: Any = None, alpha: float = 1.0, beta: float = 1.0, *rest: Any
) -> Tensor:
    """The result without its values, for sizes that may be symbols."""
    options = Options(*rest)
    result = option_readers.problem(options.dtype or (a.dtype, b.dtype), options.out_dtype).d
    return a.new_empty(result_shape(tuple(a.shape), tuple(b.shape)), dtype=torch_type(result))


def result_shape(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    if not a or not b:
        raise RequestError("a and b need at least one dimension; scale by a number with alpha")
    _check(a[-1] == b[max(len(b) - 2, 0)], lambda: f"shapes {a} and {b} do not multiply")
    return *torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]  # type: ignore[no-untyped-call]


_check: Any = torch._check


def cast(tensor: Tensor) -> Tensor:
    """As autocast treats `torch.mm`'s operands. C and the bias need no cast: kernels read them in f32 too."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    eligible = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16) and torch.is_autocast_enabled(kind)
    return _typed(tensor, torch.get_autocast_dtype(kind)) if eligible else tensor


def _mapped(
    info: Any,
    axes: tuple[int | None, ...],
    a: Tensor,
    b: Tensor,
    c: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    *rest: Any,
) -> tuple[Tensor, int]:
    """Under `vmap`: one batch, whose first dimension is the mapped one. A mapped bias goes with C."""

    def leading(tensor: Any, axis: int | None) -> Any:
        return tensor if tensor is None else tensor.unsqueeze(0) if axis is None else tensor.movedim(axis, 0)

    axes = (*axes, None, None)  # arguments that have their defaults are left out
    (a, b, c, bias), mapped_bias = map(leading, (a, b, c, bias), axes), axes[3] is not None
    shape = result_shape(tuple(a.shape[1:]), tuple(b.shape[1:]))
    a, b = a.unsqueeze(1) if a.dim() == 2 else a, b.unsqueeze(2) if b.dim() == 2 else b
    full = result_shape(tuple(a.shape[1:]), tuple(b.shape[1:]))

    def ranked(tensor: Tensor, rank: int = len(full)) -> Tensor:
        return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

    if c is not None:
        c = ranked(c, len(shape)).expand(-1, *shape).reshape(c.shape[0], *full)
    if mapped_bias and (c is None or not beta):
        c, bias, beta = ranked(bias), None, 1.0
    elif mapped_bias:
        wide = torch.promote_types(c.dtype, torch.float32) if c.is_floating_point() else c.dtype
        c, bias, beta = torch.add(ranked(bias), c.to(wide), alpha=int(beta) if beta.is_integer() else beta), None, 1.0
    a = ranked(a)
    result = _transformed(
        a.expand(info.batch_size, *a.shape[1:]), ranked(b), c, bias if bias is None else bias[0], alpha, beta, *rest
    )
    return result.reshape(info.batch_size, *shape), 0


def _autocast(a: Tensor, b: Tensor, *rest: Any) -> Any:
    a, b = cast(a), cast(b)
    with torch.autocast(a.device.type, enabled=False):
        return _operator(a, b, *rest)


def _remember(ctx: Any, a: Tensor, b: Tensor, c: Any, bias: Any, alpha: float, beta: float, options: Options) -> None:
    needed = ctx.needs_input_grad
    ctx.save_for_backward(a if needed[1] else None, b if needed[0] else None)
    ctx.settings = alpha, beta, options
    ctx.operands = a.shape, a.dtype, b.shape, b.dtype, b.stride()
    ctx.addends = None if c is None else (c.shape, c.dtype), None if bias is None else bias.dtype


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def gradient_type(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """In which a gradient is multiplied by operands of these types: the wider, and never that of codes."""
    wider = a if a is b else max(a, b, key=lambda x: (x.is_floating_point, x.itemsize, x is torch.bfloat16))
    return wider if wider.itemsize > 1 else torch.bfloat16


def gradient_options(options: Options) -> Options:
    """What a product's gradients keep of its options. Of named types that is tf32, which f32 tensors cannot say."""
    named = () if options.dtype is None else types.operand_types(options.dtype)
    kept = Options(
        device=options.device,
        dtype="tf32" if types.TF32 in named and all(map(types.TF32.holds, named)) else None,
        deterministic=options.deterministic,
        batch_invariant=options.batch_invariant,
    )
    return DEFAULTS if kept == DEFAULTS else kept


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Each call into torch takes a microsecond or more, so those that would change nothing are skipped."""
    (a, b), (alpha, beta, options), (c_like, bias_type) = ctx.saved_tensors, ctx.settings, ctx.addends
    (a_shape, a_type, b_shape, b_type, b_strides), needed = ctx.operands, ctx.needs_input_grad
    options = options if options is DEFAULTS else gradient_options(options)
    found: list[Tensor | None] = [None] * len(needed)
    rounded = gradient_type(a_type, b_type)
    if is_complex := gradient.is_complex():
        a, b = (each if each is None else each.conj() for each in (a, b))
        alpha, beta, rounded = alpha.conjugate(), beta.conjugate(), gradient.dtype

    def times(left: Tensor, right: Tensor) -> Tensor:
        return product(left, right, None, None, alpha, 0.0, options)

    if c_like and needed[2]:
        found[2] = _typed((gradient if beta == 1 else gradient * beta).sum_to_size(c_like[0]), c_like[1])
    vector_a, vector_b = len(a_shape) == 1, len(b_shape) == 1
    gradient = gradient.unsqueeze(-1) if vector_b else gradient
    gradient = gradient.unsqueeze(-2) if vector_a else gradient
    folded = len(b_shape) <= 2 < len(a_shape)  # one B for the whole batch, which is then one product
    gradient = gradient.flatten(0, -2) if folded else gradient
    if bias_type and needed[3]:
        found[3] = gradient.sum(tuple(range(gradient.dim() - 1)), dtype=bias_type)
    if needed[0]:
        full = times(_typed(gradient, rounded), b.unsqueeze(0) if vector_b else b.mT)
        found[0] = full.view(*a_shape) if folded else full if full.shape == a_shape else full.sum_to_size(a_shape)
    if needed[1]:
        rows = a.unsqueeze(0) if vector_a else a.flatten(0, -2) if folded else a
        if len(b_shape) == 2 and b_strides[0] == 1:  # x @ weight.T: the weight's gradient gets the weight's layout
            found[1] = times(_typed(gradient, rounded).t(), rows).t()
        else:
            full = times(rows.mT, _typed(gradient, rounded))
            found[1] = full.squeeze(-1) if vector_b else full.sum_to_size(b_shape)
    if is_complex:
        for index, dtype in enumerate((ctx.operands[1], ctx.operands[3])):
            if (part := found[index]) is not None and not dtype.is_complex:
                found[index] = part.real
    return tuple(found)


_SCHEMA = (
    f"(Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, float alpha=1.0, float beta=1.0, {OPTIONS}) -> Tensor"
)
_TAGS = (torch.Tag.flexible_layout,)  # so Inductor may pad an operand's rows
_operator = dispatcher.define(f"matmul{_SCHEMA}", _compute, describe, _mapped, _TAGS)
# For calls under a transform: a graph enters forward mode where `unseen` cannot see it.
_transformed = dispatcher.define(f"matmul.transformed{_SCHEMA}", _compute, describe, _mapped, _TAGS)
dispatcher.serve(_operator, _entered, "Autograd")
dispatcher.serve(_transformed, _differentiable, "Autograd")
dispatcher.serve(_operator, _autocast, "AutocastCUDA", "AutocastCPU")


@register_flop_formula(torch.ops.gemmforge.matmul)
def _operations(a: Any, *_: Any, out_shape: Any, **__: Any) -> Any:
    return 2 * a[-1] * math.prod(out_shape)


class _Recorded(torch.autograd.Function):
    """The operator's derivatives without the dispatcher's round trips through Python."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, c: Any, bias: Any, alpha: float, beta: float, options: Options
    ) -> Tensor:
        _remember(ctx, a, b, c, bias, alpha, beta, options)
        return _multiply(a, b, c, bias, alpha, beta, options)

    backward = staticmethod(_backward)


# Past the Python half of `apply`, which only serves torch.func.
_record: Callable[..., Tensor] = super(torch.autograd.Function, _Recorded).apply


class _Derivatives(dispatcher.Derivatives):
    backward = staticmethod(_backward)

    @staticmethod
    def remember(ctx: Any, a: Tensor, b: Tensor, *rest: Any) -> None:
        _remember(ctx, a, b, *rest)
        ctx.save_for_forward(a, b)

    @staticmethod
    def tangent(ctx: Any, a: Tensor, b: Tensor, *along: Any) -> Tensor:
        (along_a, along_b, along_c, along_bias), (alpha, beta, options) = along[:4], ctx.settings
        first = product(along_a, b, along_c, along_bias, alpha, beta, options)
        return product(a, along_b, first, None, alpha, 1.0, options)


def texts(options: Options) -> list[Any]:
    """An operator takes no Python objects."""
    if options.kernel is not None or not all(each is None or isinstance(each, str) for each in options[2:4]):
        raise RequestError("under tracing or a transform, call gemmforge.matmul, with device and strategy as text")
    names = [
        None if each is None else str(each) if isinstance(each, (str, torch.dtype)) else types.dtype(each).name
        for each in options[:2]
    ]
    dtype = options.dtype
    if not isinstance(dtype, (str, type(None))):
        dtype = ",".join(map(str, option_readers.operand_types(dtype)))
    return [*names, options.device, options.strategy, dtype, options.deterministic, options.batch_invariant]


def product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    options: Options,
    out: Tensor | None = None,
) -> Tensor:
    """Goes through the dispatcher only if something there has to see the call."""
    compiling = torch.compiler.is_compiling()
    if out is None and (compiling or C._is_any_autocast_enabled()):
        a, b = cast(a), cast(b)
    plain = not compiling and type(a) in PLAIN and type(b) in PLAIN and not C._len_torch_dispatch_stack()
    usual = plain and c is None and options is DEFAULTS and duals._current_level < 0
    if usual and (repeated := eager.repeat(a, b, bias, alpha, out)) is not None:
        return repeated

    recorded = torch.is_grad_enabled() and (
        a.requires_grad
        or b.requires_grad
        or (c is not None and c.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (out is not None and out.requires_grad)
    )
    if recorded and out is not None:
        raise RequestError("out= has no derivative, and an operand requires one: drop out=, or use torch.no_grad()")
    if not (watched(a, b, c, bias, out) or transformed() or stacked(a) or stacked(b)):
        if recorded:
            return _record(a, b, c, bias, alpha, beta, options)
        return eager.multiply(a, b, c, bias, alpha, beta, options, out, shortcut=usual)  # type: ignore[no-any-return]

    if out is not None and options.out_dtype is None:
        options = Options(out.dtype, *options[1:])
    if isinstance(alpha, complex) or isinstance(beta, complex):
        raise RequestError("under tracing or a transform, alpha and beta are real")
    call, arguments = _transformed if transformed() else _operator, (a, b, c, bias, alpha, beta, *texts(options))
    if out is None:
        return call(*arguments)  # type: ignore[no-any-return]
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        result = call(*arguments)
    if out.shape != result.shape or out.dtype != result.dtype:
        raise RequestError(f"out is {out.dtype} of {out.shape}, and the result is {result.dtype} of {result.shape}")
    return out.copy_(result)
