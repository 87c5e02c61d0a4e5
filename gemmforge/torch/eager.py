"""Multiplies plain tensors in as little host time as Python allows.

A call's signature (shapes, strides, types, alignments and options) is planned once. Later calls look it up, allocate,
and hand new addresses to launches that are already packed. The commonest calls also leave a shortcut, which recognizes
their like with the C++ tensor guards of torch.compile, ahead of every check in Python.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmforge.device import MOVING, PERIOD, Prepared
from gemmforge.runtime import work
from gemmforge.torch.tensors import TorchArrays

_MOST_RECIPES = 4096
_MOST_ALIKE = 8  # shortcuts for one pair of shapes
_NAMES = ("a", "b", "c", "d", "bias")

# What torch's own generated code calls, since the public forms take microseconds. A build without a GPU lacks two.
_C: Any = torch._C
_current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", lambda index: 0)
_current_device: Callable[[], int | None] = getattr(_C, "_cuda_getDevice", lambda: None)
_allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _C._dynamo.guards._empty_strided_cuda


class Options(NamedTuple):
    """The keywords of `matmul` that are neither tensors nor scales."""

    out_dtype: Any = None
    accumulate: Any = None
    device: Any = None
    strategy: Any = None
    dtype: Any = None
    conjugate: Any = None
    kernel: Any = None


DEFAULTS = Options()


class _Recipe:
    """What every call of one signature does."""

    def __init__(self, operands: list[Any], beta: float, options: Options) -> None:
        a, b, c, out, bias = operands
        keywords = options._asdict()
        self.options = options  # keeps alive what the signature names by id
        self.arrays = arrays = TorchArrays.of(a, keywords.pop("device"))
        planned = work.plan(arrays, a, b, c=c, beta=beta, bias=bias, out=out, **keywords)
        self.job, self.place, self.index = planned.job, arrays.place, arrays.place.index
        used = [planned.operands.get(name) for name in _NAMES]
        used[3] = planned.operands.get("d", planned.result)
        self.temporaries = [
            (slot, tuple(each.shape), each.stride(), each.dtype)
            for slot, each in enumerate(used)
            if each is not None and each is not operands[slot]
        ]
        self.spans = [0 if each is None else _span(arrays, each) for each in operands]
        self.distances = self.near([0 if each is None else each.data_ptr() for each in operands])
        self.workspace = self.job.workspace if self.job else 0
        self.reads_c = used[2] is not None
        self.launches: dict[tuple[int, ...], list[Prepared]] = {}  # by the addresses modulo PERIOD
        self.direct: list[Prepared] | None = None  # the only launches, once a call without a batch has packed them

    def near(self, addresses: list[int]) -> list[int | None]:
        """How far each operand lies from `out`, where they could overlap: the plan depends on that."""
        start, reach = addresses[3], self.spans[3]
        return [at - start if -span < at - start < reach else None for at, span in zip(addresses, self.spans)]  # noqa: B905

    @property
    def repeatable(self) -> bool:
        """Whether it does no more than allocate and launch, on the current device."""
        copies = len(self.temporaries) - (not self.spans[3])
        apart = not self.spans[3] or all(self.distances[slot] is None for slot in (0, 1, 4))
        return self.direct is not None and not copies and apart and _current_device() == self.index

    def run(self, operands: list[Any], alpha: float, beta: float) -> None:
        """The general way: on the CPU, over a batch, or for the first time."""
        job, arrays = self.job, self.arrays
        if job is None:
            return
        named = {name: each for name, each in zip(_NAMES, operands, strict=True) if each is not None}
        if not self.reads_c:
            named.pop("c", None)
        if not arrays.resident:
            arrays.run(job, named, alpha, beta)
            return
        if self.workspace:
            named["workspace"] = torch.empty(self.workspace, dtype=torch.uint8, device=self.place)
        stream = _current_stream(self.index)
        for call in job.calls({name: each.data_ptr() for name, each in named.items()}, alpha, beta):
            moving, launches = tuple(call[name] for name in MOVING), self._packed(job, call)
            for launch in launches:
                launch(moving, stream)
        if not job.batch:
            self.direct = launches

    def _packed(self, job: work.Job, call: Mapping[str, Any]) -> list[Prepared]:
        residues = tuple(call[name] % PERIOD for name in _NAMES)
        if residues not in self.launches:
            self.launches[residues] = [
                self.arrays.device.prepare(job.handle, each, call) for each in job.entry.launches
            ]
        return self.launches[residues]


def _span(arrays: TorchArrays, tensor: Tensor) -> int:
    low, high = arrays.view(tensor).bounds()
    return high - low


class _Shortcut:
    """`matches` compares classes, shapes, strides, types, devices, `requires_grad` and the dispatch keys in force.

    The keys tell of transforms and torch.jit, whose calls so find no shortcut, but not of dispatch modes.
    """

    def __init__(self, recipe: _Recipe, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> None:
        tensors = [each for each in (a, b, bias, out) if each is not None]
        self.recipe = recipe
        self.matches = _C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self.requires_grad = any(each.requires_grad for each in tensors)
        self.residues = tuple(0 if each is None else each.data_ptr() % PERIOD for each in (a, b, bias, out))


_recipes: dict[Any, _Recipe] = {}
_shortcuts: dict[Any, list[_Shortcut]] = {}


def repeat(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, out: Tensor | None) -> Tensor | None:
    """The result, if an earlier call without `c` or options has left a shortcut that this one can take."""
    tensors: tuple[Tensor, ...] = (a, b) if bias is None else (a, b, bias)
    if out is not None:
        tensors += (out,)
    for shortcut in _shortcuts.get((a.shape, b.shape, bias is None, out is None), ()):
        if shortcut.matches(*tensors):
            at_a, at_b = a.data_ptr(), b.data_ptr()
            at_bias, at_d = 0 if bias is None else bias.data_ptr(), 0 if out is None else out.data_ptr()
            if (at_a % PERIOD, at_b % PERIOD, at_bias % PERIOD, at_d % PERIOD) == shortcut.residues:
                break
    else:
        return None
    recipe: Any = shortcut.recipe
    if _current_device() != recipe.index or (shortcut.requires_grad and torch.is_grad_enabled()):
        return None
    if out is None:
        _, shape, strides, dtype = recipe.temporaries[0]
        out = _allocate(shape, strides, dtype)
        at_d = out.data_ptr()
    else:
        span_a, span_b, _, span_d, span_bias = recipe.spans
        if -span_a < at_a - at_d < span_d or -span_b < at_b - at_d < span_d or -span_bias < at_bias - at_d < span_d:
            return None
        _C._increment_version((out,))
    workspace = _allocate((recipe.workspace,), (1,), torch.uint8) if recipe.workspace else None
    moving = (at_a, at_b, 0, at_d, at_bias, 0 if workspace is None else workspace.data_ptr(), alpha, 0.0)
    stream = _current_stream(recipe.index)
    for launch in recipe.direct:
        launch(moving, stream)
    return out


def _recipe(key: Any, operands: list[Any], beta: float, options: Options) -> _Recipe:
    recipe = _recipes.get(key)
    if recipe is None:
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        recipe = _recipes[key] = _Recipe(operands, beta, options)
    return recipe


def multiply(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    options: Options,
    out: Tensor | None = None,
    shortcut: bool = False,
) -> Tensor:
    """Records nothing for autograd. `beta` is 0 without `c`. With `shortcut`, `repeat` may serve such calls later."""
    if (a.is_conj() or b.is_conj()) and options.kernel is None:  # the kernel conjugates, so nothing is copied
        options, shortcut = options._replace(conjugate="a" * a.is_conj() + "b" * b.is_conj()), False
        a, b = (each.conj() if each.is_conj() else each for each in (a, b))
    operands: list[Any] = [a, b, c, out, bias]
    addresses, signature = [], [not beta, None if options is DEFAULTS else _hashable(options)]
    try:
        for each in operands:
            if each is None:
                addresses.append(0)
                signature.append(None)
            else:
                address = each.data_ptr()
                addresses.append(address)
                lazy = each.is_neg() or each.is_conj()
                signature += each.shape, each.stride(), each.dtype, each.device, lazy, address % PERIOD
    except RuntimeError:  # a tensor without strides, of which planning says more
        _Recipe(operands, beta, options)
        raise
    key = tuple(signature)
    recipe = _recipes.get(key) or _recipe(key, operands, beta, options)
    if out is not None:
        if (distances := recipe.near(addresses)) != recipe.distances:
            recipe = _recipe((key, *distances), operands, beta, options)
        _C._increment_version((out,))

    for slot, shape, strides, dtype in recipe.temporaries:
        temporary = torch.empty_strided(shape, strides, dtype=dtype, device=recipe.place)
        if slot != 3:
            recipe.arrays.assign(temporary, operands[slot])
        operands[slot], addresses[slot] = temporary, temporary.data_ptr()

    if recipe.direct is None:
        recipe.run(operands, alpha, beta)
    else:
        if not recipe.reads_c:
            addresses[2] = 0
        # Freed on return, and safely: torch's allocator hands it out again only to later work on this stream.
        workspace = torch.empty(recipe.workspace, dtype=torch.uint8, device=recipe.place) if recipe.workspace else None
        moving = (*addresses, 0 if workspace is None else workspace.data_ptr(), alpha, beta)
        stream = _current_stream(recipe.index)
        for launch in recipe.direct:
            launch(moving, stream)

    if shortcut and a is not b and recipe.repeatable:  # the guards match only distinct tensors
        if len(_shortcuts) >= _MOST_RECIPES:
            _shortcuts.clear()
        alike = _shortcuts.setdefault((a.shape, b.shape, bias is None, out is None), [])
        if len(alike) < _MOST_ALIKE:
            alike.append(_Shortcut(recipe, a, b, bias, out))

    result: Tensor = operands[3]
    if out is None or result is out:
        return result
    recipe.arrays.assign(out.detach(), result)
    return out


def _hashable(options: Options) -> Any:
    key = (*options[:-1], id(options.kernel))
    try:
        hash(key)
    except TypeError:  # such as a strategy given as a dict
        return repr(key)
    return key
