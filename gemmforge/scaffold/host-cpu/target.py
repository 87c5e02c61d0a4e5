"""What the chip has, and the strategies that are worth trying on it."""

import os
from collections.abc import Iterator

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import Problem
from gemmforge.core.strategy import Mode, Route, Strategy
from gemmforge.core.target import Atom, Costs, Target
from gemmforge.core.types import BF16, F16, F32

TYPES = (BF16, F16, F32)
SIDE = 16

# A wave is one thread, so its one lane holds a whole block, row after row.
_BLOCK = Layout.of(lane=[], register=[(SIDE, COLUMN, 1), (SIDE, ROW, 1)])

TARGET = Target(
    name="mychip",
    family="mychip",
    units=os.cpu_count() or 1,
    shared_bytes=0,
    registers=0,
    atoms=tuple(
        Atom(
            name=f"block.{dtype}",
            shape=(SIDE, SIDE, SIDE),
            types=(dtype, dtype, F32),
            first=_BLOCK,
            second=_BLOCK,
            accumulator=_BLOCK,
            cycles=SIDE**3 / 4,
            evidence="the C loops in selector.py",
            vector=True,
        )
        for dtype in TYPES
    ),
    # Rough figures: they only rank the tiles below.
    costs=Costs(clock=3e9, matrix_units=1, memory=8, cache=2, shared=32, store=2),
    # What an epilogue may use beside add, mul and fma. The core spells ReLU and clamps in these, and refuses the rest.
    operations=frozenset(("constant.f32", "select.f32")),
    evidence="run",  # with any lower level, each kernel is checked on the device before its first use
)


def strategies(target: Target, problem: Problem) -> Iterator[Strategy]:
    for atom in target.atoms:
        if atom.types == (problem.a, problem.b, problem.accumulate):
            for tile in ((64, 64, 16), (32, 32, 16), (16, 64, 16)):
                yield Strategy(
                    tile=tile,
                    waves=(1, 1),
                    atom=atom.name,
                    routes=(Route.REGISTERS, Route.REGISTERS),
                    stages=1,
                    prefetch=0,
                    remainders=(Mode.GENERAL, Mode.GENERAL, Mode.SPLIT),
                )
