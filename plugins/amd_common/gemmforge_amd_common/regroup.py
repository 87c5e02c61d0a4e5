"""An adapter that copies an operand's scales into the order in which the main loop wants them.

A step needs a few bytes from each row of the caller's scales, and each costs a whole cache line: for MXFP4 that is as
much again as the codes. In the copy, a row's scales for neighbouring blocks fill a word, and the words are
column-major. `prepack` keeps such a copy of a weight's.
"""

import attrs

from gemmforge.core import ir, lanes, matrices
from gemmforge.core.adapters import Realign
from gemmforge.core.edges import Access, Overhead
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, maximum, minimum, variable, wrap
from gemmforge.core.formula import Formula
from gemmforge.core.problem import LINE, MAX_ADDRESS, MAX_PITCH
from gemmforge.core.state import State
from gemmforge.core.strategy import MAX_STEPS
from gemmforge.core.types import I32
from gemmforge_amd_common.scales import MAX_REGROUPED, WORD, parts

_WORDS = 8  # that a workgroup copies, of as many rows as its threads allow
_ROWS = lanes.PASS_THREADS // _WORDS
_LINE_STALL = 0.5  # modelled
_MOST_ROWS = 1 << 24  # so that the words of a step are within 32-bit offsets


def scale_traffic(access: Access) -> float:
    """What an operand's scales add to the traffic of its codes, where the caller keeps them."""
    scaling, depth = access.scaling, access.strategy.tile[2]
    if not scaling or scaling.layout != "r":
        return 0
    return len(scaling.parts) * LINE / int(access.dtype.bytes(depth)) / max(scaling.block[0], 1)


def scale_stalls(access: Access) -> float:
    """Cycles of a step for which lanes' loads of those lines hold up the codes', where the atom applies the scales."""
    waits = access.atom.scale_block and access.atom.lanes == 64 and scale_traffic(access)
    return _LINE_STALL * access.shape[0] if waits and access.scaling and access.scaling.block[0] == 1 else 0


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
        copied = share * (not access.scaling.worded) + self.realigns
        return Overhead(step=-scale_stalls(access), passes=2 * copied, traffic=1 + share - scale_traffic(access))

    def adapt(self, access: Access) -> Access:
        return super().adapt(access) if self.realigns else access

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        assert matrix.scales
        scaling = state.problem.scaling[matrix.name == "b"]
        source = _given if scaling and scaling.worded else _regrouped
        copies = {part: source(state, each, matrix.extents) for part, each in parts(matrix).items()}
        matrix = super().rewrite(state, matrix) if self.realigns else matrix
        return attrs.evolve(matrix, scales=ir.Scales(copies.get("scale"), copies.get("zero")))


def _in_words(state: State, scales: ir.Matrix, words: ir.Matrix, pitch: Expr) -> ir.Matrix:
    """The scales as they lie in those words. Its `spacing` counts the words from one column of them to the next."""
    reach = words.extents[1] + MAX_STEPS * state.strategy.tile[2]  # copies run past the end
    columns = ceil_div(reach, scales.block[1] * scales.dtype.elements(WORD))
    state.require((pitch <= _MOST_ROWS) & (minimum(pitch, _MOST_ROWS) * columns * WORD <= MAX_REGROUPED))
    fields = {"contiguous": 1, "pitch": wrap(scales.dtype.elements(WORD)), "spacing": bounded(pitch, 0, _MOST_ROWS)}
    return attrs.evolve(words, dtype=scales.dtype, block=scales.block, **fields)  # type: ignore[arg-type]


def _given(state: State, matrix: ir.Matrix, extents: tuple[Expr, Expr]) -> ir.Matrix:
    words = attrs.evolve(matrices.companion(state, "b_words", I32, "n"), extents=extents)
    return _in_words(state, matrix, words, variable("ldb_words", hi=MAX_PITCH))


def _regrouped(state: State, matrix: ir.Matrix, extents: tuple[Expr, Expr]) -> ir.Matrix:
    (rows, k), dtype, block, count = extents, matrix.dtype, matrix.block[1], matrix.dtype.elements(WORD)
    words = argument(ceil_div(k, block * count))
    size = rows * words * WORD
    stack, stacked = matrices.copy_stack(state, matrix, size)
    address = state.reserve(bounded(maximum(size, WORD) * stacked, 0, MAX_ADDRESS))
    stack = tuple(layer._replace(stride=argument(layer.stride // WORD) * WORD) for layer in stack)
    copy = ir.Matrix(f"{matrix.name}_regrouped", I32, address, extents, 0, rows, WORD, stack=stack)
    grid = {layer.name: layer.extent for layer in stack}
    grid |= {
        "rows": argument(maximum(ceil_div(rows, _ROWS), 1)),
        "words": argument(maximum(ceil_div(words, _WORDS), 1)),
    }
    workgroups = stacked * grid["rows"] * grid["words"] * (k > 0)
    state.require(workgroups <= ir.MAX_TILES // 8)

    def move(state: State, index: Expr) -> None:
        place = {name: state.declare(f"at_{name}", at) for name, at in matrices.numbered(grid, index).items()}
        source, target, thread = matrices.placed(matrix, place), matrices.placed(copy, place), lanes.thread()
        row = bounded(minimum(place["rows"] * _ROWS + thread // _WORDS, rows - 1), 0, rows.hi)
        word = place["words"] * _WORDS + thread % _WORDS
        inside = (word < words) & (place["rows"] * _ROWS + thread // _WORDS < rows)

        def read(number: int) -> Formula:  # past the row's end, its last again: the GEMM masks those
            column = bounded(minimum(word * count + number, argument(ceil_div(k, block)) - 1), 0, k.hi) * block
            return lanes.fetch_words(state, source.address + source.locate(row, column), dtype.size)[0]

        joined, *others = (read(number) for number in range(count))
        for number, each in enumerate(others, 1):
            joined |= each << number * dtype.bits
        state.emit(lanes.Put((joined,), target.address + target.locate(row, word), WORD, inside))

    state.ledger.preparations.append((workgroups, move))
    return _in_words(state, matrix, copy, rows)
