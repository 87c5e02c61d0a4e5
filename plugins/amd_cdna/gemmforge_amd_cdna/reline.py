"""An adapter for operands whose rows are aligned for loads into LDS, but do not start on cache lines."""

import attrs

from gemmforge.core import ir
from gemmforge.core.adapters import Realign
from gemmforge.core.edges import Access
from gemmforge.core.expr import Expr, argument, select
from gemmforge.core.problem import LINE, VECTOR
from gemmforge.core.state import State


class Reline(Realign):
    """Each row of a tile would take two lines for one, and only so many can be in flight. The copy's are on lines.

    Calls whose rows are on lines already skip the copy.
    """

    name = "reline"

    def refusal(self, access: Access) -> str | None:
        easy = access.alignment == VECTOR and access.ordinary and not access.problem.batching.pointers
        return None if easy and access.name != "d" else "it serves aligned operands whose address the host knows"

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        astray = argument(matrix.dtype.bytes(matrix.pitch) % LINE > 0)
        rows, columns = (
            x if axis == matrix.contiguous else argument(x * astray) for axis, x in enumerate(matrix.extents)
        )
        copy = super().rewrite(state, attrs.evolve(matrix, extents=(rows, columns)))

        def either(copied: Expr, given: Expr) -> Expr:
            return argument(select(astray, copied, given))

        layers = zip(copy.stack, matrix.stack, strict=True)
        stack = tuple(own._replace(stride=either(other.stride, own.stride)) for other, own in layers)
        address, pitch = either(copy.address, matrix.address), either(copy.pitch, matrix.pitch)
        return attrs.evolve(matrix, address=address, pitch=pitch, stack=stack)
