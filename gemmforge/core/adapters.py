"""Edge strategies for unaligned operands that need nothing particular of a chip."""

import attrs

from gemmforge.core import ir
from gemmforge.core.edges import Access, Adapter, Overhead
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, maximum, round_up, wrap
from gemmforge.core.problem import MAX_ADDRESS, VECTOR
from gemmforge.core.state import State
from gemmforge.core.strategy import Mode

LINE = 128  # bytes of a cache line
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
        size = matrix.dtype.size
        rows, width = matrix.extents if matrix.contiguous else matrix.extents[::-1]
        pitch = argument(round_up(maximum(width, 1), LINE // size))
        address = state.reserve(bounded(maximum(rows, 1) * pitch * size, 0, MAX_ADDRESS))
        copy = attrs.evolve(matrix, name=f"{matrix.name}_aligned", address=address, pitch=pitch, alignment=VECTOR)
        shape = (TRANSFER[0], TRANSFER[1] // size)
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
    """Builds each tile from rows that share one misalignment, and starts its steps along k that far before column 0.

    Rows that are `step` apart start at the same place within a vector. The other operand follows the moved origin.
    """

    name = "interleave"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d" or not access.k_major:
            return "it serves operands whose contiguous dimension is k"
        if access.alignment == VECTOR or not access.ordinary:
            return "it serves unaligned rows with ordinary strides"
        if access.shifted:
            return "the other operand has moved the origin of k already"
        axis = "ab".index(access.name)
        if access.strategy.cluster[axis] > 1:
            return "workgroups of one cluster would need different origins of k"
        if {access.strategy.remainders[axis], access.strategy.remainders[2]} & {Mode.IGNORE, Mode.KNOWN}:
            return "its remainders vary from tile to tile"
        return None

    def adapt(self, access: Access) -> Access:
        return attrs.evolve(access, alignment=VECTOR, step=VECTOR // access.alignment)
