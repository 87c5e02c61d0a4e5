"""An adapter for operands whose rows are aligned for loads into LDS, but do not start on cache lines."""

import attrs

from gemmforge.core import ir, matrices
from gemmforge.core.adapters import Realign
from gemmforge.core.edges import Access, Overhead
from gemmforge.core.expr import Expr, argument, select, substitute, variable
from gemmforge.core.problem import LINE, MAX_PITCH, MAX_STRIDE, VECTOR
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
        # The copy's limits are part of the entry's condition, which is asked of unaligned calls too.
        free = {name: variable(name, hi=MAX_STRIDE) for name in state.problem.distances(matrix.name)}
        free[f"ld{matrix.name}"] = variable(f"ld{matrix.name}", hi=MAX_PITCH)
        width, count = matrix.extents[matrix.contiguous], matrix.extents[1 - matrix.contiguous]
        pitches = substitute(matrix.pitch, free), matrices.copy_pitch(matrix.dtype, width, VECTOR)
        now, then = (matrix.dtype.bytes(pitch) % LINE for pitch in pitches)
        astray = argument((now > 0) & (then < 1) & (count > 1))
        rows, columns = (
            x if axis == matrix.contiguous else argument(x * astray) for axis, x in enumerate(matrix.extents)
        )
        stack = tuple(layer._replace(stride=substitute(layer.stride, free)) for layer in matrix.stack)
        copy = super().rewrite(state, attrs.evolve(matrix, extents=(rows, columns), stack=stack))

        def either(copied: Expr, given: Expr) -> Expr:
            return argument(select(astray, copied, given))

        layers = zip(copy.stack, matrix.stack, strict=True)
        stack = tuple(own._replace(stride=either(other.stride, own.stride)) for other, own in layers)
        address, pitch = either(copy.address, matrix.address), either(copy.pitch, matrix.pitch)
        return attrs.evolve(matrix, address=address, pitch=pitch, stack=stack)
