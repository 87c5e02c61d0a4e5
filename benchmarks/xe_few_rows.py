"""Counts the main loops of Xe's default kernels for few rows, with plain and with quantized weights. Nothing is timed.

An EU issues at most one instruction a cycle, which bounds the share of the memory's bandwidth that a loop can use.
"""

import math

from rich.console import Console
from rich.table import Table
from xe_main_loop import built

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, Problem, Shape
from gemmforge.core.scaling import MX_SCALING, Scaling
from gemmforge.core.types import BF16, E2M1, E4M3, F16, I8, U4, U8

WEIGHTS = {  # the activations' type, the weights' and their scaling
    "bf16": (BF16, BF16, None),
    "i8, rows": (BF16, I8, Scaling((1, 0))),
    "e4m3, rows": (BF16, E4M3, Scaling((1, 0))),
    "u4 as f16, 128": (F16, U4, Scaling((1, 128), F16, U8)),
    "u4 as bf16, 128": (BF16, U4, Scaling((1, 128), BF16, U8)),
    "mxfp4": (BF16, E2M1, MX_SCALING),
}


def row(arch: str, name: str, shape: Shape) -> list[str]:
    (a, b, scaling), backend = WEIGHTS[name], registry.backend(arch)
    problem, target = Problem(a, b, a, shape=shape, scaling=(None, scaling)), backend.target
    strategy, loop = built(arch, problem, ALIGNED, {})
    threads = math.prod(strategy.waves) * strategy.teams
    each = (loop.dpas + loop.others) * threads / (strategy.tile[1] * strategy.tile[2] * b.bits / 8)
    bound = target.units * target.details.eus / each / target.costs.memory
    seconds = dict(planner.rank(backend, problem, ALIGNED))[strategy]
    share = shape.n * shape.k * b.bits / 8 / target.costs.memory / target.costs.clock / seconds
    tile = "x".join(map(str, strategy.tile))
    return [arch, name, str(shape), tile, str(strategy.teams), f"{1024 * each:.0f}", f"{bound:.2f}", f"{share:.2f}"]


def main() -> None:
    table = Table("arch", "weights", "shape", "tile", "teams", "instructions", "issue bound", "modelled", box=None)
    table.caption = (
        "Instructions for each KiB of weights. Issue bound: the bytes that the EUs could take, over the memory's "
        "bandwidth. Modelled: the time to read the weights' codes, over the planner's estimate, with the launch."
    )
    for arch in ("xe-hpg", "xe-hpc", "xe2"):
        for name in WEIGHTS:
            for shape in (Shape(1, 8192, 8192), Shape(16, 28672, 8192)):
                table.add_row(*row(arch, name, shape))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
