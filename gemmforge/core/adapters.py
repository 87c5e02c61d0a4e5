"""Edge strategies for unaligned operands that need nothing particular of a chip."""

import attrs

from gemmforge.core import batching, ir, matrices
from gemmforge.core.edges import Access, Adapter, Overhead
from gemmforge.core.expr import Expr, argument, bounded, ceil_div, maximum, select, wrap
from gemmforge.core.problem import MAX_ADDRESS, VECTOR
from gemmforge.core.scaling import carried, promotion
from gemmforge.core.splitting import reduces
from gemmforge.core.state import State
from gemmforge.core.strategy import Mode

TRANSFER = (32, 32 * VECTOR)  # rows and bytes that one workgroup realigns
TRANSPOSITION = (128, 8 * VECTOR)  # or transposes


class Realign(Adapter):
    """Copies the operand into aligned workspace, in a launch before the GEMM."""

    name = "realign"
    expands = True  # it moves the codes, and leaves the rest to the edge strategy after it

    def refusal(self, access: Access) -> str | None:
        if access.name == "d":
            return "it serves operands only"
        easy = access.alignment == VECTOR and access.ordinary and not access.problem.batching.pointers
        return "it is aligned already" if easy else None

    def overhead(self, access: Access) -> Overhead:
        return Overhead(passes=2)

    def adapt(self, access: Access) -> Access:
        return attrs.evolve(access, alignment=VECTOR, scratch=True)

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        return _copied(state, matrix, padded(matrix, matrix.contiguous), wrap(1))


class ShiftPointer(Adapter):
    """Moves a partial vector at the M or N edge back inside the matrix, so that no load needs repair.

    The sums go to their owners before the epilogue. A matrix narrower than one vector leaves no room to move back in,
    so a launch that other calls skip copies it to rows of one vector each.
    """

    name = "shift-pointer"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d" or access.k_major:
            return "it serves operands that are contiguous along m or n"
        if promotion(access.problem):
            return "sums are scaled block by block before they would reach their owners"
        if access.problem.batching.pointers:
            return "it needs an address that the host knows"
        return "it needs tiles that start on a multiple of their size" if access.shifted else None

    def adapt(self, access: Access) -> Access:
        return attrs.evolve(access, alignment=access.dtype.size, pulled=True)

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        width, extent = matrix.dtype.elements(VECTOR), matrix.extents[matrix.contiguous]
        narrow = extent < width
        if narrow.hi:
            matrix = copied_when(state, matrix, wrap(width), narrow)
        pull = ir.Pull(width, argument(select(narrow, 0, -extent % width)))
        return attrs.evolve(matrix, alignment=matrix.dtype.size, pull=pull if width > 1 else None)


def padded(matrix: ir.Matrix, axis: int) -> Expr:
    """The pitch of a copy whose rows run along this axis."""
    return argument(matrices.copy_pitch(matrix.dtype, matrix.extents[axis], VECTOR))


def copied_when(state: State, matrix: ir.Matrix, pitch: Expr, when: Expr) -> ir.Matrix:
    """A copy with this pitch in the calls of which `when` holds, and in the others the matrix itself."""
    copy = _copied(state, matrix, pitch, when)

    def either(copied: Expr, given: Expr) -> Expr:
        return argument(select(when, copied, given))

    layers = zip(copy.stack, matrix.stack, strict=True)
    stack = tuple(own._replace(stride=either(other.stride, own.stride)) for other, own in layers)
    return attrs.evolve(
        matrix, address=either(copy.address, matrix.address), pitch=either(pitch, matrix.pitch), stack=stack
    )


def _copied(state: State, matrix: ir.Matrix, pitch: Expr, when: Expr, transposed: bool = False) -> ir.Matrix:
    """The matrix in aligned workspace, where a launch before the GEMM puts it in the calls of which `when` holds."""
    dtype = matrix.dtype
    rows, width = matrix.extents if matrix.contiguous else matrix.extents[::-1]
    size = maximum(width if transposed else rows, 1) * dtype.bytes(pitch)
    stack, count = matrices.copy_stack(state, matrix, size)
    address = state.reserve(bounded(size * count, 0, MAX_ADDRESS) * when)
    copy = attrs.evolve(matrix, name=f"{matrix.name}_aligned", address=address, pitch=pitch, alignment=VECTOR)
    copy = attrs.evolve(copy, contiguous=matrix.contiguous ^ transposed, stack=stack)
    block = TRANSPOSITION if transposed else TRANSFER
    shape = (block[0], block[1] if dtype.bits == 6 else dtype.elements(block[1]))
    across = argument(ceil_div(width, shape[1]))
    blocks = wrap(ceil_div(rows, shape[0]) * across)
    if stack:
        state.require(blocks * count * when <= ir.MAX_TILES // 2)

    def transfer(state: State, index: Expr) -> None:
        place: dict[str, Expr] = {}
        if stack:
            each = argument(bounded(maximum(blocks, 1), 1, ir.MAX_TILES))
            number = state.declare("matrix", index // each)
            index = state.declare("block", bounded(index - number * each, 0, ir.MAX_TILES))
            numbers = matrices.numbered({layer.name: layer.extent for layer in stack}, number)
            place = {name: state.declare(f"at_{name}", value) for name, value in numbers.items()}
            place |= batching.pointers(state, [matrix], place)
        origin = (index // maximum(across, 1) * shape[0], index % maximum(across, 1) * shape[1])
        row, column = (bounded(start, 0, end.hi) for start, end in zip(origin, (rows, width), strict=True))
        source, destination = (
            ir.Window(
                attrs.evolve(each, extents=(rows, width), contiguous=int(each.contiguous == matrix.contiguous)),
                (row, column),
                shape,
                (rows - row, width - column),
            )
            for each in (matrices.placed(matrix, place), matrices.placed(copy, place))
        )
        state.emit(ir.Note(f"copy {matrix.name.upper()} to the workspace"), ir.Transfer(source, destination))

    state.ledger.preparations.append((blocks * count * when, transfer))
    return copy


class Transpose(Realign):
    """`realign`, with the copy contiguous along the other dimension: for atoms that read only one way, or faster."""

    name = "transpose"

    def refusal(self, access: Access) -> str | None:
        if access.name == "d" or access.dtype.bits not in (8, 32):
            return "it serves 8-bit and 32-bit operands only"
        if access.name == "a" and access.problem.batching.groups:
            return "groups are ranges of A's rows"
        return "it serves consecutive rows" if access.step > 1 else None

    def adapt(self, access: Access) -> Access:
        letters = zip("abd", access.problem.layout, strict=True)
        layout = "".join("rc"[letter == "r"] if name == access.name else letter for name, letter in letters)
        return attrs.evolve(super().adapt(access), problem=attrs.evolve(access.problem, layout=layout))

    def rewrite(self, state: State, matrix: ir.Matrix) -> ir.Matrix:
        return _copied(state, matrix, padded(matrix, 1 - matrix.contiguous), wrap(1), transposed=True)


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
        problem, strategy = access.problem, access.strategy
        parted = (strategy.split != 1 or strategy.stream) and not reduces(access.target, problem, strategy)
        if parted or problem.batching.groups or problem.triangle or problem.epilogue.gated or problem.epilogue.custom:
            return "groups, triangles, gates and parts of K have tiles of neighbouring rows"
        blocks = promotion(problem) or any(each and each.block[1] for each in carried(problem))
        if access.name != "d" and blocks:
            return "it moves the origin of k off the blocks that share a scale"
        if max(problem.dtype(name).packing for name in ("d" if access.name == "d" else "ab")) > 1:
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
