"""An adapter for operands whose rows are aligned for loads into LDS, but do not start on cache lines."""

from gemmforge.core import ir
from gemmforge.core.adapters import Realign, copied_when, padded
from gemmforge.core.edges import Access, Overhead
from gemmforge.core.expr import argument
from gemmforge.core.problem import LINE
from gemmforge.core.state import State


class Reline(Realign):
    """Each row of a tile would take two lines for one, and only so many can be in flight. The copy's are on lines.

    A call skips the copy if its pitch is whole lines, or if it has one row, or rows too short to be padded to lines.
    """

    name = "reline"

    def refusal(self, access: Access) -> str | None:
        aligned = access.name != "d" and super().refusal(access)
        return None if aligned else "it serves aligned operands whose address the host knows"

    def overhead(self, access: Access) -> Overhead:
        """One more pass than it makes: the workspace is certain and the gain modelled, so a small one is forgone."""
        return Overhead(passes=super().overhead(access).passes + 1)

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        lined, count = padded(matrix, matrix.contiguous), matrix.extents[1 - matrix.contiguous]
        now, then = (matrix.dtype.bytes(pitch) % LINE for pitch in (matrix.pitch, lined))
        return copied_when(state, matrix, lined, argument((now > 0) & (then < 1) & (count > 1)))
