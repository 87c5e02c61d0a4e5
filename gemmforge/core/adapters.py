"""Edge strategies for unaligned operands that need nothing particular of a chip."""

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access, Adapter, Overhead
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, maximum, round_up, wrap
from gemmforge.core.problem import LINE, MAX_ADDRESS, VECTOR
from gemmforge.core.state import State
from gemmforge.core.strategy import Mode

TRANSFER = (32, 32 * VECTOR)  # rows and bytes that one workgroup realigns


class Realign(Adapter):
    """Copies the operand into aligned workspace, in a launch before the GEMM."""

    name = "realign"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d":
            return "it serves operands only"
        return "it is aligned already" if access.alignment == VECTOR and access.ordinary else None

    def overhead(self, access: Access) -> Overhead:
        return Overhead(passes=2)

    def adapt(self, access: Access) -> Access:
        return attrs.evolve(access, alignment=VECTOR, scratch=True)

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        dtype = matrix.dtype
        rows, width = matrix.extents if matrix.contiguous else matrix.extents[::-1]
        pitch = argument(round_up(maximum(width, 1), dtype.elements(LINE)))
        address = state.reserve(bounded(maximum(rows, 1) * dtype.bytes(pitch), 0, MAX_ADDRESS))
        copy = attrs.evolve(matrix, name=f"{matrix.name}_aligned", address=address, pitch=pitch, alignment=VECTOR)
        shape = (TRANSFER[0], dtype.elements(TRANSFER[1]))
        across = argument(ceil_div(width, shape[1]))

        def transfer(state: State, index: Expr) -> None:
            origin = (index // maximum(across, 1) * shape[0], index % maximum(across, 1) * shape[1])
            row, column = (bounded(start, 0, end.hi) for start, end in zip(origin, (rows, width), strict=True))
            source, destination = (
                ir.Window(
                    attrs.evolve(each, extents=(rows, width), contiguous=1),
                    (row, column),
                    shape,
                    (rows - row, width - column),
                )
                for each in (matrix, copy)
            )
            state.emit(ir.Note(f"realign {matrix.name.upper()}"), ir.Transfer(source, destination))

        state.ledger.preparations.append((wrap(ceil_div(rows, shape[0]) * across), transfer))
        return copy


class Interleave(Adapter):
    """Builds each tile from rows that share one misalignment, and moves it back along them to where they are aligned.

    Rows that are `step` apart start equally far into a grain. For an operand the origin of k moves, and the other
    operand follows. For D the tile's columns move, so that only the first and last tiles of a row are unaligned.
    """

    def __init__(self, grain: int = VECTOR) -> None:
        self.grain, self.name = grain, "interleave" if grain == VECTOR else f"interleave{grain}"

    def refusal(self, access: Access) -> str | None:
        outer, inner = tuple(access.problem.dimensions(access.name))
        if outer == "k" or access.problem.dimensions("ab"["mn".index(outer)])[1] != "k":
            return "the operand whose rows would be interleaved must be contiguous along k"
        if access.dtype.packing > 1:
            return "it moves tiles by whole elements, and these share their bytes"
        if outer == access.problem.dimensions("d")[1]:
            return "a tile's columns of D would not be neighbours"
        if access.alignment >= self.grain or not access.ordinary:
            return "it serves unaligned rows with ordinary strides"
        modes = [access.strategy.remainders["mnk".index(each)] for each in (outer, inner)]
        if {Mode.IGNORE, Mode.KNOWN} & set(modes):
            return "its remainders vary from tile to tile"
        if access.name == "d" and modes[1] == Mode.GENERAL:
            return "it needs the clean body of a split"
        return None

    def adapt(self, access: Access) -> Access:
        step = max(access.step, self.grain // access.alignment)
        return attrs.evolve(access, alignment=VECTOR, step=step, grain=self.grain)
