"""Models AMD's main loops with few rows, with quantized weights, and with batches, groups, parts of K and gates.

No chip is involved. The cycle model gives each load one fixed latency and knows no limit of device memory, so a rate
above memory's says only that the loop keeps enough loads in flight, and does little enough else, not to be the limit.
"""

from collections.abc import Iterator

from amd_loops import ARCHS, built
from rows import Row

from gemmforge import registry
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.expr import evaluate
from gemmforge.core.problem import Batching, Problem, Shape
from gemmforge.core.scaling import MX_SCALING, Scaling
from gemmforge.core.types import BF16, E2M1, F16, F32, U4, U8
from gemmforge.explain.report import loop_cycles
from gemmforge.runtime import dense

SKINNY = ((1, 4096, 4096), (8, 1024, 16384), (16, 14336, 4096), (32, 4096, 14336), (4096, 8, 4096))
WEIGHTS = (
    (F16, U4, Scaling((1, 128), F16, U8, "c")),
    (BF16, U4, Scaling((1, 128), BF16, U8, "c")),
    (BF16, E2M1, MX_SCALING),
)
FEATURES = {
    "batches": ({"batching": Batching(3)}, ""),
    "pointers": ({"batching": Batching(1, pointers=True)}, ""),
    "groups": ({"batching": Batching(groups=True), "count": 8}, ""),
    "split=2": ({}, "split=2,stream=no"),
    "stream-K": ({}, "split=1,stream=yes,resident=1"),
    "gates": ({"epilogue": Epilogue.record(compose("silu", gated=True), F32, gated=True)}, ""),
}
WHOLE = "split=1,stream=no"


def modelled(arch: str, problem: Problem, wishes: str = "") -> tuple[tuple[int, int, int], float, int]:
    """The planner's tile, its multiply-adds a cycle on one compute unit, and how many units have work."""
    backend, kernel = registry.backend(arch), built(arch, problem, wishes)
    (entry,), units, loop = kernel.entries, backend.target.units, loop_cycles(backend, kernel, {})
    launch = next(each for each in entry.launches if each.function.endswith(entry.name))
    grid = evaluate(launch.grid, dense.dense_call(problem) | {"units": units})
    return entry.strategy.tile, loop["multiply_adds"] / loop["cycles"], min(grid, units)


def streaming(arch: str, problem: Problem) -> float:
    """The share of memory's rate at which the loop takes the large operand."""
    (tile, rate, units), shape = modelled(arch, problem), problem.shape
    axis = int(shape[1] < shape[0])  # the thin one
    rereads = -(-shape[axis] // tile[axis])
    return problem.b.bits / 8 * rate / tile[axis] * units / rereads / registry.target(arch).costs.memory


def few_rows(arch: str, problems: dict[str, Problem]) -> Row:
    share, name = min((streaming(arch, problem), name) for name, problem in problems.items())
    return Row(f"{arch}, few rows, modelled: the worst {name}", 100 * share, 100, "memory's rate", "%", True)


def features(arch: str) -> Row:
    tile, plain, _ = modelled(arch, Problem(), WHOLE)
    same = f"tile={'x'.join(map(str, tile))}"
    persistent = modelled(arch, Problem(), f"{same},{WHOLE},resident=1")[1]  # which stream-K has to be
    rates = {
        name: modelled(arch, Problem(**x), f"{same},{wishes or WHOLE}")[1] for name, (x, wishes) in FEATURES.items()
    }
    share, name = min((rate / (persistent if name == "stream-K" else plain), name) for name, rate in rates.items())
    return Row(f"{arch} bf16, modelled: the worst feature, {name}", 100 * share, 100, "our plain loop", "%", True)


def rows(seed: int) -> Iterator[Row]:
    for arch in ARCHS:
        yield few_rows(arch, {f"bf16 shape, {Shape(*each)}": Problem(shape=Shape(*each)) for each in SKINNY})
        shape = Shape(16, 16384, 8192)
        yield few_rows(
            arch, {f"weights, {a} × {b}": Problem(a, b, shape=shape, scaling=(None, x)) for a, b, x in WEIGHTS}
        )
        yield features(arch)
