"""Adds only an edge strategy to the CDNA targets: `--strategy routes=staged,edges=clamp/clamp/auto`."""

from gemmforge.core import ir
from gemmforge.core.edges import Access, EdgeStrategy
from gemmforge.core.expr import maximum, minimum
from gemmforge.core.target import Target
from gemmforge.hookspecs import hookimpl
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.copies import Staging
from gemmforge_amd_common.edges import Predicate

GEMMFORGE_API = 1

_LOADS = {1: "ubyte", 2: "ushort", 4: "dword", 8: "dwordx2", 16: "dwordx4"}


@hookimpl
def gemmforge_edge_strategies(target: Target) -> list[EdgeStrategy] | None:
    return [Clamp()] if target.family == "cdna" else None


class Clamp(Predicate):
    """A lane that is past an edge loads the last element before it, so no lane is ever switched off.

    What it loads does no harm: such rows are never stored, and the core masks K's tail, as `zero_fills` is False.
    """

    name = "clamp"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d":
            return "a clamped store would overwrite a result"
        if not access.ordinary:
            return "with k = 0 there is no element to clamp to"
        return "it loads whole bytes" if access.dtype.packing > 1 else super().refusal(access)

    def select(self, selector: Context, op: ir.Copy | ir.Store) -> None:
        assert isinstance(op, ir.Copy) and isinstance(op.destination, ir.Fragment)
        staging, matrix = Staging.of(selector, op.operand), op.source.matrix
        for result, place in zip(staging.registers(selector, op.destination), staging.places(selector), strict=True):
            position = op.source.position(place.along(0), place.along(1))
            row, column = (minimum(x, maximum(end - 1, 0)) for x, end in zip(position, matrix.extents, strict=True))
            address = selector.integers.vector(matrix.address + matrix.locate(row, column), 2)
            selector.code.emit(f"global_load_{_LOADS[matrix.dtype.size]}", result, address, "off")
