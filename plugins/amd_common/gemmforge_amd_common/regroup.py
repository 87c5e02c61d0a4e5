"""An adapter that copies an operand's scales into the order in which the main loop wants them.

A step needs a few bytes from each row of the caller's scales, and each costs a whole cache line: for MXFP4 that is as
much again as the codes. In the copy, the scales of one step lie together, row after row.
"""

from collections.abc import Callable

import attrs

from gemmforge.core import ir, lanes, matrices
from gemmforge.core.adapters import Realign
from gemmforge.core.edges import Access, Overhead
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, maximum, minimum, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import LINE, MAX_ADDRESS
from gemmforge.core.state import State
from gemmforge.core.strategy import MAX_STEPS
from gemmforge_amd_common.scales import MAX_REGROUPED, WORD, parts

_STEPS = 8  # that a workgroup copies, of as many rows as its threads allow
_ROWS = lanes.PASS_THREADS // _STEPS


def scale_traffic(access: Access) -> float:
    """What an operand's scales add to the traffic of its codes, where the caller keeps them."""
    scaling, depth = access.scaling, access.strategy.tile[2]
    if not scaling or scaling.layout != "r":
        return 0
    return len(scaling.parts) * LINE / int(access.dtype.bytes(depth)) / max(scaling.block[0], 1)


class Regroup(Realign):
    """Copies the scales and zero points in a launch before the GEMM, and with `realigns` the codes too."""

    def __init__(self, realigns: bool) -> None:
        self.realigns, self.name = realigns, "realign-regroup" if realigns else "regroup"

    def refusal(self, access: Access) -> str | None:
        scaling, depth = access.scaling, access.strategy.tile[2]
        if not scaling or scaling.block[0] != 1 or not scaling.block[1]:
            return "it serves operands whose scales vary by the row, and along k"
        if any(depth % (scaling.block[1] * WORD // each.size) for each in scaling.parts.values()):
            return "a row's scales for one step must be whole words"
        return super().refusal(access) if self.realigns else None

    def overhead(self, access: Access) -> Overhead:
        assert access.scaling
        share = sum(each.bits for each in access.scaling.parts.values()) / access.scaling.block[1] / access.dtype.bits
        return Overhead(passes=2 * (share + self.realigns), traffic=1 + share - scale_traffic(access))

    def adapt(self, access: Access) -> Access:
        return super().adapt(access) if self.realigns else access

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        assert matrix.scales
        copies = {part: _regrouped(state, each, matrix.extents) for part, each in parts(matrix).items()}
        matrix = super().rewrite(state, matrix) if self.realigns else matrix
        return attrs.evolve(matrix, scales=ir.Scales(copies.get("scale"), copies.get("zero")))


def _regrouped(state: State, matrix: ir.Matrix, extents: tuple[Expr, Expr]) -> ir.Matrix:
    """The copy. Its `spacing` counts from one step to the next, for each block; within a step blocks are neighbours."""
    (rows, k), dtype, depth, block = extents, matrix.dtype, state.strategy.tile[2], matrix.block[1]
    count, steps = depth // block, argument(ceil_div(k, depth))
    size = rows * steps * dtype.bytes(count)
    state.require(rows * (steps + MAX_STEPS) * dtype.bytes(count) <= MAX_REGROUPED)  # copies run past the end
    stack, stacked = matrices.copy_stack(state, matrix, size)
    address = state.reserve(bounded(maximum(size, WORD) * stacked, 0, MAX_ADDRESS))
    stack = tuple(layer._replace(stride=argument(layer.stride // WORD) * WORD) for layer in stack)
    copy = ir.Matrix(f"{matrix.name}_regrouped", dtype, address, extents, 1, wrap(count), WORD, stack=stack)
    copy = attrs.evolve(copy, block=matrix.block, spacing=rows)
    grid = {layer.name: layer.extent for layer in stack}
    grid |= {
        "rows": argument(maximum(ceil_div(rows, _ROWS), 1)),
        "steps": argument(maximum(ceil_div(steps, _STEPS), 1)),
    }
    workgroups = stacked * grid["rows"] * grid["steps"] * (k > 0)
    state.require(workgroups <= ir.MAX_TILES // 8)

    def move(state: State, index: Expr) -> None:
        place = {name: state.declare(f"at_{name}", at) for name, at in matrices.numbered(grid, index).items()}
        source, target, thread = matrices.placed(matrix, place), matrices.placed(copy, place), lanes.thread()
        row = bounded(minimum(place["rows"] * _ROWS + thread // _STEPS, rows - 1), 0, rows.hi)
        step = place["steps"] * _STEPS + thread % _STEPS
        inside = (step < steps) & (place["rows"] * _ROWS + thread // _STEPS < rows)

        def read(number: int) -> Formula:  # past the row's end, its last again: the GEMM masks those
            column = bounded(minimum(step * count + number, argument(ceil_div(k, block)) - 1), 0, k.hi) * block
            return lanes.fetch_words(state, source.address + source.locate(row, column), dtype.size)[0]

        start = target.address + dtype.bytes((step * rows + row) * count)
        for number, word in enumerate(_words(read, count, dtype.bits)):
            state.emit(lanes.Put((word,), start + WORD * number, WORD, inside))

    state.ledger.preparations.append((workgroups, move))
    return copy


def _words(read: Callable[[int], Formula], count: int, bits: int) -> list[Formula]:
    words: list[Formula] = []
    for number, element in enumerate([read(each) for each in range(count)]):
        words.append(words.pop() | element << shift if (shift := number * bits % 32) else element)
    return words
