"""What a call costs the host, beside torch's own, on products so small that the GPU keeps up."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gemmforge
from gemmforge.bench import timing
from gemmforge.bench.report import OURS
from gemmforge.torch import Linear

Call = Callable[[Tensor, Tensor, Tensor], object]

_CALLS = 200  # between waits for the GPU: too few to fill its queue, too many for their addresses to be remembered


def _compare(theirs: Call, ours: Call, sets: list[tuple[Tensor, Tensor, Tensor]], rounds: int) -> dict[str, float]:
    calls = list(itertools.islice(itertools.cycle(sets), _CALLS))
    samples: dict[str, list[float]] = {OURS: [], "torch": []}
    for _ in range(rounds + 1):
        for name, function in ((OURS, ours), ("torch", theirs)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for a, b, out in calls:
                function(a, b, out)
            samples[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def measure(dtype: torch.dtype, rounds: int = 15, place: str = "cuda") -> dict[str, dict[str, float]]:
    """Microseconds a call, by kind of call."""
    aligned, ragged = (
        [timing.draw(shape, "rcr", dtype, place) for _ in range(_CALLS)] for shape in ((256, 256, 256), (255, 255, 255))
    )
    layers: list[Any] = [kind(256, 256, device=place, dtype=dtype) for kind in (torch.nn.Linear, Linear)]
    fresh: tuple[Call, Call] = (lambda a, b, out: torch.mm(a, b), lambda a, b, out: gemmforge.matmul(a, b))
    into: tuple[Call, Call] = (
        lambda a, b, out: torch.mm(a, b, out=out),
        lambda a, b, out: gemmforge.matmul(a, b, out=out),
    )
    forward: tuple[Call, Call] = (lambda a, b, out: layers[0](a), lambda a, b, out: layers[1](a))
    both: tuple[Call, Call] = (lambda a, b, out: layers[0](a).backward(a), lambda a, b, out: layers[1](a).backward(a))
    found = {
        "same tensors": _compare(*fresh, aligned[:1], rounds),
        "new addresses": _compare(*fresh, aligned, rounds),
        "new addresses, out=": _compare(*into, aligned, rounds),
        "ragged, same tensors": _compare(*fresh, ragged[:1], rounds),
        "ragged, new addresses": _compare(*fresh, ragged, rounds),
        "Linear, forward and backward": _compare(*both, aligned, rounds // 3 + 1),
    }
    with torch.no_grad():
        return found | {"Linear, inference": _compare(*forward, aligned, rounds)}
