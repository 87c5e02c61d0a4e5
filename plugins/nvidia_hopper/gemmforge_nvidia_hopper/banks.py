"""The first read of each operand, for `gemmforge explain` to draw over the banks of shared memory."""

from collections.abc import Iterator

from gemmforge.core import ir
from gemmforge.core.expr import evaluate, wrap
from gemmforge.core.kernel import SharedRead
from gemmforge.core.layout import ROW
from gemmforge.core.problem import VECTOR
from gemmforge.core.strategy import Route
from gemmforge.core.tiling import fragment_layout
from gemmforge_nvidia_hopper import tma
from gemmforge_nvidia_hopper.loads import BoxLoads, Shift
from gemmforge_nvidia_hopper.vectors import in_bytes

_BANKS = 32


def shared_reads(program: ir.Program) -> Iterator[SharedRead]:
    """Of operands that `wgmma` reads in place, and of narrow ones that lanes read a word at a time."""
    for operand in program.operands:
        matrix, edge = operand.matrix, operand.edge
        assert isinstance(edge, BoxLoads)
        if operand.route == Route.SHARED:
            name, width, places = "wgmma (a core matrix; a row a lane)", VECTOR, [(row, 0) for row in range(8)]
        elif matrix.dtype.bits == 4 and not isinstance(edge, Shift):
            name, width, places = "ld.shared.v4 (four lanes read each)", VECTOR, [(row, 0) for row in range(8)]
        elif matrix.dtype.size == 2 or (matrix.dtype.size == 1 and operand.k_major):
            hands = edge.hands(operand)
            layout = fragment_layout(program.atom, program.strategy, operand.axis, operand.shape)
            layout = layout.dealt(ROW, hands, 8 * hands)
            name, width = (
                "ld.shared.b32" if matrix.dtype == program.atom.types[0] else "ld.shared (a part of a word)",
                4,
            )
            own = (layout.coordinates(lane=lane) for lane in range(_BANKS))
            places = [tma.in_memory_order(matrix, (row, k // matrix.dtype.packing)) for row, k in own]
        else:
            continue
        window = in_bytes(ir.Window(matrix, (wrap(0), wrap(0)), operand.shape, (None, None)))
        shape = tma.in_memory_order(matrix, window.shape)
        arrangement = edge.arrange(shape, matrix.dtype.size, matrix.alignment, operand.k_major, 1)
        offsets = (evaluate(arrangement.offset(*place, window), program.problem.dense_call()) for place in places)
        yield SharedRead(operand.name, name, [each - each % 4 for each in offsets], width, _BANKS, [range(len(places))])
