"""Multiplies plain tensors in as little host time as Python allows.

A call's signature (shapes, strides, types, alignments and options) is planned once. Later calls look it up, allocate,
and hand new addresses to launches that are already packed.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmforge.device import MOVING, PERIOD, Prepared
from gemmforge.runtime import work
from gemmforge.torch.tensors import TorchArrays

_MOST_RECIPES = 4096
_NAMES = ("a", "b", "c", "d", "bias")
_current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)


class Options(NamedTuple):
    """The keywords of `matmul` that are neither tensors nor scales."""

    out_dtype: Any = None
    accumulate: Any = None
    device: Any = None
    strategy: Any = None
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
            (slot, each.shape, each.stride(), each.dtype)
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


_recipes: dict[Any, _Recipe] = {}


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
) -> Tensor:
    """Records nothing for autograd. The caller has checked that `beta` is 0 without `c`."""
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
                signature += each.shape, each.stride(), each.dtype, each.device, each.is_neg(), address % PERIOD
    except RuntimeError:  # a tensor without strides, of which planning says more
        _Recipe(operands, beta, options)
        raise
    key = tuple(signature)
    recipe = _recipes.get(key) or _recipe(key, operands, beta, options)
    if out is not None:
        if (distances := recipe.near(addresses)) != recipe.distances:
            recipe = _recipe((key, *distances), operands, beta, options)
        torch._C._increment_version((out,))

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
