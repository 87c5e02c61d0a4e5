"""K split among workgroups: each stores its sums in the workspace, and a second launch adds them up in a fixed order.

No workgroup waits for another, and no state outlives the call.
"""

from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, round_up
from gemmforge.core.formula import Formula
from gemmforge.core.problem import MAX_ADDRESS, VECTOR, Problem
from gemmforge.core.state import State
from gemmforge.core.strategy import Strategy
from gemmforge.core.types import DType

MIN_STEPS = 4  # in each part, when the launch chooses their number
VECTORS = 256  # of sums that one workgroup adds up
MAX_SUMS = ir.MAX_TILES * VECTOR  # bytes in one part, so that its vectors have 32-bit indices


def stored_type(problem: Problem, strategy: Strategy) -> DType:
    """Of what the workgroups that multiply store."""
    return problem.d if strategy.split == 1 else problem.accumulate


def filling(room: Any, steps: Any, minimum: Any, maximum: Any) -> Any:
    """The parts of K that fill a chip with `room` for that many times the tiles: on expressions, or on arrays."""
    return maximum(minimum(room, steps // MIN_STEPS), 1)


class Partials:
    """One matrix of sums for each part of K, shaped like D, with aligned rows."""

    def __init__(self, state: State, result: ir.Matrix, count: Expr) -> None:
        dtype, (rows, width) = state.problem.accumulate, result.extents[:: 1 if result.contiguous else -1]
        pitch = argument(round_up(width, dtype.elements(VECTOR)))
        self.result, self.count = result, count
        state.require(rows <= MAX_SUMS // dtype.bytes(pitch))
        self.size = argument(bounded(rows * dtype.bytes(pitch), 0, MAX_SUMS))
        address = state.reserve(bounded(self.size * count, 0, MAX_ADDRESS))
        self.first = attrs.evolve(result, name="partials", dtype=dtype, address=address, pitch=pitch, alignment=VECTOR)
        self.grid = ceil_div(self.size, VECTORS * VECTOR)

    def matrix(self, part: Expr) -> ir.Matrix:
        return attrs.evolve(self.first, address=self.first.address + self.size * part)

    def reduce(self, formula: Formula, state: State) -> None:
        start = bounded(ir.WORKGROUP * VECTORS, 0, ir.MAX_TILES)
        state.emit(ir.Reduce(formula, self.first, self.count, self.size, start, VECTORS, self.result))
