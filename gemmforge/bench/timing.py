"""Times any number of ways to multiply, fairly, and checks what was timed.

    inputs = Inputs.draw((4096, 4096, 4096), "rcr")
    timings = measure({"cublas": lambda a, b, out: torch.mm(a, b, out=out), "mine": mine}, inputs)

Each contender becomes a graph that rotates over input sets many times as large as the L2 cache. The graphs are
replayed in turn, in shuffled order, so that all meet the same clocks on a chip that throttles. The median counts.
"""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import torch
from torch import Tensor

Multiply = Callable[[Tensor, Tensor, Tensor], Any]  # (a, b, out); it may return another tensor instead of filling out
Replay = Callable[[], object]

_REPLAY_SECONDS = 1e-3  # at least, so that the gap between two replays does not count
_FLOPS, _BYTES = 8e14, 3e12  # a second; they only size the graphs
_MOST_CALLS = 256
_ROUNDS = 5, 200


def draw(shape: Sequence[int], layout: str, dtype: torch.dtype, device: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Dense random A and B, and room for their product."""

    def empty(rows: int, columns: int, order: str) -> Tensor:
        strides = (columns, 1) if order == "r" else (1, rows)
        return torch.empty_strided((rows, columns), strides, dtype=dtype, device=device)

    m, n, k = shape
    return empty(m, k, layout[0]).normal_(), empty(k, n, layout[1]).normal_(), empty(m, n, layout[2])


@attrs.frozen(slots=False, eq=False)
class Inputs:
    sets: Sequence[tuple[Tensor, Tensor, Tensor]]  # a, b, out
    calls: int  # in one graph
    tf32: bool = False  # factors may lose all but 10 bits of their mantissas

    @classmethod
    def draw(
        cls, shape: Sequence[int], layout: str = "rcr", dtype: torch.dtype = torch.bfloat16, device: Any = "cuda"
    ) -> Self:
        m, n, k = shape
        read = (m + n) * k * dtype.itemsize
        count = set_count(read, m * n * dtype.itemsize, device)
        sets = [draw(shape, layout, dtype, device) for _ in range(count)]
        least = max(2 * m * n * k / _FLOPS, (read + m * n * dtype.itemsize) / _BYTES)
        return cls(sets, count * min(math.ceil(_REPLAY_SECONDS / least / count), _MOST_CALLS // count))

    @functools.cached_property
    def _reference(self) -> tuple[Tensor, Tensor]:
        a, b, out = self.sets[-1]
        k, epsilon = a.shape[1], 2.0**-9 if self.tf32 else torch.finfo(out.dtype).eps
        product = a.float() @ b.float() if out.dtype.itemsize < 4 else a.double() @ b.double()
        # Sums that are no wider than the result take k roundings of about √k each, in a random walk.
        summing = 8 * k * torch.finfo(out.dtype).eps * (out.dtype.itemsize >= 4)
        return product, product.abs().add_(2 * math.sqrt(k)).mul_(epsilon).add_(summing)

    def fault(self, results: Sequence[Tensor], slack: float = 1) -> str:
        """What is wrong with one result for each set: all must be fully written, and the last right to rounding."""
        product, tolerance = self._reference
        if results[-1].shape != product.shape:
            return f"the result's shape is {tuple(results[-1].shape)}"
        wrong = ~((results[-1] - product).abs_().div_(slack) <= tolerance)
        if wrong.any():
            first = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
            return f"{int(wrong.sum())} of {wrong.numel()} elements are wrong, the first at {first}"
        return "elements are left unwritten" if torch.stack([each.isnan().any() for each in results]).any() else ""


@attrs.frozen
class Contender:
    """A way to multiply with inputs of its own, or whose result is no product."""

    multiply: Multiply
    inputs: Inputs
    checked: bool = True
    slack: float = 1  # times the tolerance, which is for sums kept in f32 and rounded once


@attrs.frozen
class Timing:
    microseconds: float = math.nan  # for one call: the median replay's
    spread: float = math.nan  # between the quartiles, as a fraction of the median
    fault: str = ""  # why the time must not be believed, or why there is none


def cache_bytes(device: Any) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


def set_count(read: int, written: int, device: Any) -> int:
    """So many that what a kernel's eviction hints keep in the cache, from one round to the next, hardly counts."""
    size = cache_bytes(device)
    return min(max(2, math.ceil(2 * size / read), math.ceil(16 * size / (read + written))), _MOST_CALLS)


def settle() -> None:
    """Waits for the GPU and gives back the memory of inputs and graphs that are gone."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@functools.cache
def _side_stream(device: int) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def capture(warm_up: Callable[[], object], work: Callable[[], object]) -> Replay:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        warm_up()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


def clock(replays: Sequence[Replay]) -> list[float]:
    """Seconds for each, queued back to back."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(replays) + 1)]  # type: ignore[no-untyped-call]
    marks[0].record()
    for replay, mark in zip(replays, marks[1:], strict=True):
        replay()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]


class _Graph:
    def __init__(self, contender: Contender) -> None:
        self.contender, sets = contender, contender.inputs.sets
        self.results = [out for _, _, out in sets]

        def work() -> None:
            for index in range(contender.inputs.calls):
                result = contender.multiply(*sets[index % len(sets)])
                if isinstance(result, Tensor):
                    self.results[index % len(sets)] = result

        self.replay = capture(lambda: contender.multiply(*sets[0]), work)

    def fault(self) -> str:
        if not self.contender.checked:
            return ""
        for result in self.results:
            result.fill_(math.nan)
        self.replay()
        return self.contender.inputs.fault(self.results, self.contender.slack)


def measure(contenders: Mapping[str, Multiply | Contender], inputs: Inputs, seconds: float = 0.1) -> dict[str, Timing]:
    """Spends about `seconds` for each contender. One that raises or is wrong gets a `fault`; the others go on."""
    graphs, timings = {}, dict.fromkeys(contenders, Timing())
    for name, each in contenders.items():
        try:
            graphs[name] = _Graph(each if isinstance(each, Contender) else Contender(each, inputs))
        except Exception as error:
            timings[name] = Timing(fault=f"{type(error).__name__}: {error}")
    if not graphs:
        return timings
    round_seconds = sum(clock([graph.replay for graph in graphs.values()]))
    rounds = min(max(round(seconds * len(graphs) / round_seconds), _ROUNDS[0]), _ROUNDS[1])
    warming = rounds // 5 + 1
    shuffler = random.Random(0)
    order = [name for _ in range(warming + rounds) for name in shuffler.sample(list(graphs), len(graphs))]
    samples = list(zip(order, clock([graphs[name].replay for name in order]), strict=True))[warming * len(graphs) :]
    for name, graph in graphs.items():
        low, median, high = statistics.quantiles(time for whose, time in samples if whose == name)
        timings[name] = Timing(median / graph.contender.inputs.calls * 1e6, (high - low) / median, graph.fault())
    return timings
