"""Counts the main loops of Xe's default kernels for few rows, with plain and with quantized weights. Nothing is timed.

An EU issues at most one instruction a cycle, which bounds the share of the memory's bandwidth that a loop can use.
"""

import math
from collections.abc import Iterator

from rows import Row
from xe_loops import ARCHS, built

from gemmforge import registry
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
SHAPES = (Shape(1, 8192, 8192), Shape(16, 28672, 8192))


def counted(arch: str, name: str, shape: Shape) -> tuple[int, float, float]:
    """The teams, the instructions for each KiB of weights, and the bytes that the EUs could take over memory's rate."""
    (a, b, scaling), target = WEIGHTS[name], registry.target(arch)
    strategy, loop = built(arch, Problem(a, b, a, shape=shape, scaling=(None, scaling)), ALIGNED, {})
    threads = math.prod(strategy.waves) * strategy.teams
    each = (loop.dpas + loop.others) * threads / (strategy.tile[1] * strategy.tile[2] * b.bits / 8)
    return strategy.teams, 1024 * each, target.units * target.details.eus / each / target.costs.memory


def rows(seed: int) -> Iterator[Row]:
    for arch in ARCHS:
        bounds = {name: min(counted(arch, name, shape)[2] for shape in SHAPES) for name in WEIGHTS}
        for name in ("bf16", min(bounds, key=bounds.get)):
            what = f"{arch}, few rows, counted: bound on reading {'the worst weights, ' * (name != 'bf16')}{name}"
            yield Row(what, 100 * bounds[name], 100, "memory's rate", "%", True)
