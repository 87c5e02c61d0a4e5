"""Multiplies plain tensors in as little host time as Python allows.

A call's signature (shapes, strides, types, alignments and options) is planned once. Later calls look it up, allocate,
and hand new addresses to launches that are already packed. The commonest calls also leave a shortcut, which recognizes
their like with the C++ tensor guards of torch.compile, ahead of every check in Python.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gemmforge.core.types import DType
from gemmforge.device import MOVING, PERIOD, Prepared
from gemmforge.runtime import asking, outputs, recording, work
from gemmforge.runtime.ahead import Phantoms
from gemmforge.runtime.geometry import oriented
from gemmforge.runtime.job import USUAL
from gemmforge.runtime.request import DEFAULTS, Options, inputs
from gemmforge.torch.tensors import TorchArrays, current_stream, guard, is_lazy, torch_type

_MOST_RECIPES = 4096
_MOST_ALIKE = 8  # shortcuts for one pair of shapes
_NAMES = MOVING[:5]

# What torch's own generated code calls, since the public forms take microseconds. A build without a GPU lacks one.
_C: Any = torch._C
_current_device: Callable[[], int | None] = getattr(_C, "_cuda_getDevice", lambda: None)
_allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _C._dynamo.guards._empty_strided_cuda


class _Recipe:
    """What every call of one signature does. Its slots are those of `_NAMES`, and then the further arrays'."""

    def __init__(self, names: tuple[str, ...], operands: list[Any], beta: float, options: Options) -> None:
        self.options = options  # keeps alive what the signature names by id
        self.arrays = arrays = TorchArrays.of(operands[0], options.device)
        given = dict(zip(names, operands, strict=True))
        planned = work.planned(Phantoms(arrays), given, 1.0, beta, options)
        self.job, self.place, self.index = planned.job, arrays.place, arrays.place.index
        self.names = (*names, *(name for name in planned.made if name not in names))
        made = ((self.names.index(name), planned.operands[name], filling) for name, filling in planned.made.items())
        self.temporaries = [(slot, like.shape, like.steps, torch_type(like.dtype), how) for slot, like, how in made]
        self.written = [
            names.index(name) for name in outputs.written(planned.operands, options) if given.get(name) is not None
        ]
        self.returned = [names.index(name) for name in planned.returned]
        self.codes = planned.codes
        self.spans = [0 if each is None else arrays.span(each) for each in operands]
        self.distances = self.near([0 if each is None else each.data_ptr() for each in operands])
        self.workspace = self.job.workspace if self.job else 0
        self.used = [(slot, name) for slot, name in enumerate(self.names) if name in planned.operands]
        self.reads_c = "c" in planned.operands
        last = max(MOVING.index(name) for _, name in self.used)
        self.further = [self.names.index(name) if name in self.names else 0 for name in MOVING[USUAL : last + 1]]
        self.direct: list[Prepared] | None = None  # the only launches, once a call without loops has packed them

    def near(self, addresses: list[int]) -> list[int | None]:
        """How far each operand lies from each that is written, where they could overlap: the plan depends on that."""
        spans, found = self.spans, []
        for slot in self.written:
            start, reach = addresses[slot], spans[slot]
            found += [at - start if -span < at - start < reach else None for at, span in zip(addresses, spans)]  # noqa: B905
        return found

    @property
    def repeatable(self) -> bool:
        """Whether it does no more than allocate and launch, on the current device."""
        copies = len(self.temporaries) - (not self.spans[3])
        apart = not self.spans[3] or all(self.distances[slot] is None for slot in (0, 1, 4))
        return self.direct is not None and not copies and apart and _current_device() == self.index

    def run(self, operands: list[Any], alpha: float, beta: float) -> None:
        """The general way: on the CPU, in loops, or for the first time."""
        job, arrays = self.job, self.arrays
        if job is None:
            return
        named = {name: operands[slot] for slot, name in self.used}
        if not arrays.resident:
            arrays.run(job, named, alpha, beta)
            return
        launches = arrays.launch(job, named, alpha, beta)
        if not job.loops:
            self.direct = launches


class _Shortcut:
    def __init__(self, recipe: _Recipe, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None) -> None:
        tensors = [each for each in (a, b, bias, out) if each is not None]
        self.recipe = recipe
        self.matches = guard(tensors)
        self.requires_grad = any(each.requires_grad for each in tensors)
        self.residues = tuple(0 if each is None else each.data_ptr() % PERIOD for each in (a, b, bias, out))


_recipes: dict[Any, _Recipe] = {}
_shortcuts: dict[Any, list[_Shortcut]] = {}
_scales: dict[Any, DType] = {}  # in which a signature's function computes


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
        _, shape, strides, dtype, _ = recipe.temporaries[0]
        out = _allocate(shape, strides, dtype)
        at_d = out.data_ptr()
    else:
        span_a, span_b, _, span_d, span_bias = recipe.spans
        if -span_a < at_a - at_d < span_d or -span_b < at_b - at_d < span_d or -span_bias < at_bias - at_d < span_d:
            return None
        _C._increment_version((out,))
    workspace = _allocate((recipe.workspace,), (1,), torch.uint8) if recipe.workspace else None
    moving = (at_a, at_b, 0, at_d, at_bias, 0 if workspace is None else workspace.data_ptr(), alpha, 0.0)
    stream = current_stream(recipe.index)
    for launch in recipe.direct:
        launch(moving, stream)
    return out


def _recipe(key: Any, names: tuple[str, ...], operands: list[Any], beta: float, options: Options) -> _Recipe:
    recipe = _recipes.get(key)
    if recipe is None:
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        recipe = _recipes[key] = _Recipe(names, operands, beta, options)
    return recipe


def _recorded(key: Any, names: tuple[str, ...], operands: list[Any], options: Options) -> Options:
    """With the caller's function as it is now. It may act differently in each call, so it cannot be part of a key."""
    if (scale := _scales.get(key)) is None:
        if len(_scales) >= _MOST_RECIPES:
            _scales.clear()
        arrays = TorchArrays.of(operands[0], options.device)
        given = ((name, each) for name, each in zip(names, operands, strict=True) if each is not None)
        held = {name: oriented(name, arrays.view(each), options).dtype for name, each in given}
        scale = _scales[key] = asking.typed(held, options).scale
    epilogue = recording.recorded(options, scale, len(inputs(names)))
    return options._replace(epilogue=epilogue, activation=None, clamp=None)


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
    further: Mapping[str, Tensor] | None = None,
) -> Any:
    """Records nothing for autograd. `beta` is 0 without `c`. With `shortcut`, `repeat` may serve such calls later."""
    if (a.is_conj() or b.is_conj()) and options.kernel is None:  # the kernel conjugates, so nothing is copied
        options, shortcut = options._replace(conjugate="a" * a.is_conj() + "b" * b.is_conj()), False
        a, b = (each.conj() if each.is_conj() else each for each in (a, b))
    operands: list[Any] = [a, b, c, out, bias]
    addresses, signature = [], [not beta, None if options is DEFAULTS else _hashable(options)]
    names: tuple[str, ...] = _NAMES
    if further:
        names += tuple(further)
        operands += further.values()
        signature.append(names)
    try:
        for each in operands:
            if each is None:
                addresses.append(0)
                signature.append(None)
            else:
                address = each.data_ptr()
                addresses.append(address)
                signature += each.shape, each.stride(), each.dtype, each.device, is_lazy(each), address % PERIOD
    except RuntimeError:  # a tensor without strides, of which planning says more
        _Recipe(names, operands, beta, options)
        raise
    key: Any = tuple(signature)
    if options.epilogue is not None:
        options = _recorded(key, names, operands, options)
        key = key, options.epilogue
    recipe = _recipes.get(key) or _recipe(key, names, operands, beta, options)
    if recipe.written:
        if (distances := recipe.near(addresses)) != recipe.distances:
            recipe = _recipe((key, *distances), names, operands, beta, options)
        own = {slot: operands[slot] for slot in recipe.written}
        _C._increment_version(tuple(own.values()))
    if recipe.codes:
        operands, addresses = [*operands, None, None], [*addresses, 0, 0]

    here = recipe.direct is not None and _current_device() == recipe.index
    for slot, shape, strides, dtype, filling in recipe.temporaries:
        if here:
            temporary = _allocate(shape, strides, dtype)
        else:
            temporary = torch.empty_strided(shape, strides, dtype=dtype, device=recipe.place)
        if filling == "copy":
            recipe.arrays.assign(temporary, operands[slot])
        elif filling == "zeros":
            temporary.zero_()
        operands[slot], addresses[slot] = temporary, temporary.data_ptr()

    if recipe.direct is None:
        recipe.run(operands, alpha, beta)
    else:
        if not recipe.reads_c:
            addresses[2] = 0
        workspace = recipe.arrays.workspace(recipe.workspace) if recipe.workspace else None
        moving = (*addresses[:5], 0 if workspace is None else workspace.data_ptr(), alpha, beta)
        if recipe.further:
            moving += tuple([addresses[slot] for slot in recipe.further])
        stream = current_stream(recipe.index)
        for launch in recipe.direct:
            launch(moving, stream)

    if shortcut and a is not b and recipe.repeatable:  # the guards match only distinct tensors
        if len(_shortcuts) >= _MOST_RECIPES:
            _shortcuts.clear()
        alike = _shortcuts.setdefault((a.shape, b.shape, bias is None, out is None), [])
        if len(alike) < _MOST_ALIKE:
            alike.append(_Shortcut(recipe, a, b, bias, out))

    for slot in recipe.returned:
        recipe.arrays.assign(own[slot], operands[slot])
    if recipe.codes:
        return outputs.quantized(
            recipe.codes, *map(dict(zip(recipe.names, operands, strict=False)).get, outputs.RESULT)
        )
    return operands[3] if out is None else out


def _hashable(options: Options) -> Any:
    key = (options[:-2], options.epilogue is None, id(options.kernel))
    try:
        hash(key)
    except TypeError:  # such as a strategy given as a dict
        return repr(key)
    return key
