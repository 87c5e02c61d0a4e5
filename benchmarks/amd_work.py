"""Models AMD's main loops with few rows, and with batches, groups, parts of K and gates.

python benchmarks/amd_work.py [ARCH ...]

No chip is involved. The cycle model gives each load one fixed latency and knows no limit of device memory, so a rate
above memory's says only that the loop keeps enough loads in flight, and does little enough else, not to be the limit.
"""

import sys

from rich.console import Console
from rich.table import Table

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.problem import ALIGNED, Batching, Problem, Shape
from gemmforge.core.types import F32

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
SKINNY = ((1, 4096, 4096), (8, 1024, 16384), (16, 14336, 4096), (32, 4096, 14336), (4096, 8, 4096))
FEATURES = {
    "batches": ({"batching": Batching(3)}, {}),
    "pointers": ({"batching": Batching(1, pointers=True)}, {}),
    "groups": ({"batching": Batching(groups=True), "count": 8}, {}),
    "split=2": ({}, {"split": 2}),
    "stream-K": ({}, {"stream": True, "resident": 1}),
    "gated": ({"epilogue": Epilogue.record(compose("silu", gated=True), F32, gated=True)}, {}),
}


def modelled(arch: str, problem: Problem, wishes: dict):
    """The planner's strategy, its multiply-adds a cycle on one compute unit, and how many units have work."""
    backend = registry.backend(arch)
    kernel = planner.first_built(
        backend, problem, ALIGNED, wishes, lambda strategy: planner.build_entry(backend, problem, ALIGNED, strategy)
    )
    (entry,), units = kernel.entries, backend.target.units
    call = problem.dense_call() | {"units": units, "alpha": 1.0, "offsets": 0}
    launch = next(each for each in entry.launches if each.function.endswith(entry.name)).bind(call)
    loop = backend.assembler.loop_cycles(kernel.module, launch)
    return entry.strategy, loop["multiply_adds"] / loop["cycles"], min(launch.grid, units)


def streaming(arch: str, shape: tuple[int, int, int]) -> str:
    strategy, rate, units = modelled(arch, Problem(shape=Shape(*shape)), {})
    axis = int(shape[1] < shape[0])  # the thin one
    rereads = -(-shape[axis] // strategy.tile[axis])
    return f"{2 * rate / strategy.tile[axis] * units / rereads / registry.target(arch).costs.memory:.2f}"


def features(arch: str) -> list[str]:
    whole = {"split": 1, "stream": False}
    strategy, plain, _ = modelled(arch, Problem(), whole)
    whole["tile"] = strategy.tile
    persistent = modelled(arch, Problem(), whole | {"resident": 1})[1]  # which stream-K has to be
    return [
        f"{(persistent if 'stream' in wishes else plain) / modelled(arch, Problem(**fields), whole | wishes)[1]:.3f}"
        for fields, wishes in FEATURES.values()
    ]


if __name__ == "__main__":
    archs = sys.argv[1:] or ARCHS
    shapes = Table("", *(str(Shape(*each)) for each in SKINNY), title="bf16: the loops' bytes a cycle over memory's")
    loops = Table("", *FEATURES, title="bf16, the default tile: the loop's cycles over the plain one's")
    for arch in archs:
        shapes.add_row(arch, *(streaming(arch, each) for each in SKINNY))
        loops.add_row(arch, *features(arch))
    Console().print(shapes, loops)
