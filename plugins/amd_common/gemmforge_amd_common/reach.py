"""Two ways for lanes to reach the valid elements of a window of global memory: by buffer offsets, and by pointers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from gemmforge.core import ir
from gemmforge.core.expr import Expr, all_of, maximum, minimum, opaque, select, wrap
from gemmforge.core.problem import VECTOR
from gemmforge.machine.program import Instruction, Operand, Register
from gemmforge_amd_common.code import Source
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.isa import BUFFER_OFFSETS, EXEC, GLOBAL_OFFSETS, TO_LDS

_RECORDS = 1 << 31  # a descriptor's size; offsets within a tile of ordinary strides stay below it
_OUTSIDE = 0xC0000000  # an offset that fails the range check, and the inline constant -2.0
LOADS = {1: "ubyte", 2: "ushort", 4: "dword", 8: "dwordx2", 16: "dwordx4"}
STORES = LOADS | {1: "byte", 2: "short"}


class Place(NamedTuple):
    """Each lane's (row, column) in a window: expressions that many places share, plus constants."""

    lane: tuple[Expr, ...]
    more: tuple[int, ...]

    def along(self, axis: int) -> Expr:
        return self.lane[axis] + self.more[axis]

    def moved(self, axis: int, by: int) -> Place:
        return Place(self.lane, tuple(more + by * (each == axis) for each, more in enumerate(self.more)))


class Reach(Protocol):
    """An access happens in the lanes whose first element is valid. The others load anything, and store nothing."""

    def load(self, result: Register, place: Place, width: int) -> None: ...

    def store(self, data: Register, place: Place, width: int) -> None: ...


class Guards:
    """A window's edges: those that cut through it guard each lane, the others enable or disable it as a whole."""

    def __init__(self, window: ir.Window) -> None:
        self.inner, self.outer = window.matrix.contiguous, 1 - window.matrix.contiguous
        self.start = window.matrix.address + window.matrix.locate(*window.origin)
        edges = [(axis, valid, window.shape[axis]) for axis, valid in enumerate(window.valid) if valid is not None]
        self.enabled = all_of(-valid // size < 0 for _, valid, size in edges if valid.divisor % size == 0)
        self.valid = {axis: maximum(minimum(valid, size), 0) for axis, valid, size in edges if valid.divisor % size}

    def inside(self, place: Place, axis: int) -> Expr:
        return place.along(axis) < self.valid[axis] if axis in self.valid else wrap(1)


def overhang(window: ir.Window, place: Place) -> Expr:
    """Bytes by which to pull back a vector load, so that it stays within the aligned vectors that hold its row.

    Only the last, partial vector of an unaligned row is ever pulled back; `shift_down` undoes it.
    """
    guards, matrix = Guards(window), window.matrix
    if matrix.alignment == VECTOR or matrix.pull or guards.inner not in guards.valid:
        return wrap(0)
    left = matrix.dtype.bytes(guards.valid[guards.inner] - place.along(guards.inner) + matrix.dtype.packing - 1)
    into = (guards.start % VECTOR + matrix.locate(place.along(0), place.along(1))) % VECTOR
    return select(into + left <= VECTOR, into, 0)


def shift_down(context: Context, vector: Register, by: Expr) -> Register:
    """A loaded vector without its first `by` bytes; its last ones become anything."""
    if by.hi == 0:
        return vector
    code, integers, words = context.code, context.integers, list(vector)
    bits, result = integers.vector(by * 8), code.vgpr(vector.size)
    for distance in (2, 1):  # whole words first, since v_alignbit_b32 takes only the low five bits

        def is_far(bit: int = 32 * distance) -> tuple[Source, Source]:
            return 0, code.vector("v_and_b32", bit, bits)

        far = integers.recent_mask((by, distance), "v_cmp_ne_u32", is_far)
        words[:-distance] = [
            code.vector("v_cndmask_b32", *pair, far) for pair in zip(words, words[distance:], strict=False)
        ]
    for part, low, high in zip(result, words, [*words[1:], words[-1]], strict=True):
        code.emit("v_alignbit_b32", part, high, low, bits)
    return result


class Offsets:
    """A descriptor that starts at the window, and 32-bit offsets; invalid lanes get one that is out of range.

    The descriptor starts BUFFER_OFFSETS bytes early, so that an offset can make up for the instruction's own. A window
    that slides along k, within rows that are known to be long enough, keeps one descriptor and moves the scalar offset.
    """

    def __init__(self, context: Context, window: ir.Window) -> None:
        self.context, self.matrix, self.guards = context, window.matrix, Guards(window)
        code, integers, guards = context.code, context.integers, self.guards

        def descriptor() -> Register:
            made = code.sgpr(4)
            code.copy(made[3], [code.dialect.buffer_format])
            return made

        def point(made: Register, start: Expr) -> Register:
            moving, constant = (start - self.matrix.address).split()
            code.copy(made[:2], integers.words(moving + opaque(self.matrix.address + constant - BUFFER_OFFSETS), 2))
            integers.choose(made[2], guards.enabled, _RECORDS >> code.dialect.buffer_size_shift, 0)
            return made

        self.scalar: Operand = code.dialect.no_offset
        self.lead = 0  # bytes that every offset is to add
        is_operand = any(self.matrix.name == each.matrix.name for each in context.program.operands)
        if is_operand and guards.inner == 1 and window.valid[1] is None:
            along = self.matrix.locate(0, window.origin[1])
            start, (moving, self.lead) = guards.start - along, along.split()
            self.scalar = integers.word(moving)
            variables = start.variables | guards.enabled.variables
            self.descriptor = integers.shared((start, guards.enabled), variables, lambda: point(descriptor(), start))
        else:
            kept = integers.shared((self.matrix.name, "descriptor"), frozenset(), descriptor)
            self.descriptor = point(kept, guards.start)

    @staticmethod
    def spans(window: ir.Window) -> bool:
        """Whether its offsets are sure to reach all of a window."""
        return window.matrix.locate(*(side - 1 for side in window.shape)).hi + 2 * BUFFER_OFFSETS < _RECORDS

    def load(self, result: Register, place: Place, width: int, back: Expr | None = None) -> None:
        self._access(f"buffer_load_{LOADS[width]}", result, *self._address(place, back))

    def store(self, data: Register, place: Place, width: int) -> None:
        self._access(f"buffer_store_{STORES[width]}", data, *self._address(place))

    def _access(self, name: str, data: Register, offset: Register, modifiers: str) -> None:
        code = self.context.code
        code.emit(name, data, offset, self.descriptor, self.scalar, modifiers=modifiers)

    def load_to_lds(self, name: str, place: Place, field: int) -> Instruction:
        """Loads to M0 + `field`. The field moves the source too, so the offset takes it back."""
        offset = self._guarded(place, self._offset(place) - field)
        return self.context.code.emit(
            name + TO_LDS, offset, self.descriptor, self.scalar, modifiers=_modifiers(field), reads=[self.context.free]
        )

    def _address(self, place: Place, back: Expr | None = None) -> tuple[Register, str]:
        inner = self.guards.inner
        field = (self.matrix.dtype.bytes(place.more[inner]) + self.lead) % BUFFER_OFFSETS
        return self._guarded(place, self._offset(place) - field - (0 if back is None else back)), _modifiers(field)

    def _offset(self, place: Place) -> Expr:
        lane = opaque(self.matrix.locate(*place.lane) + BUFFER_OFFSETS)
        return lane + self.matrix.locate(*place.more) + self.lead

    def _guarded(self, place: Place, offset: Expr) -> Register:
        guards = self.guards
        for axis in (guards.outer, guards.inner):
            offset = select(guards.inside(place, axis), offset, _OUTSIDE)
        return self.context.integers.vector(offset)


def _modifiers(field: int) -> str:
    return f"offen offset:{field}" if field else "offen"


class Pointers:
    """A 64-bit address in each lane; invalid lanes are switched off."""

    def __init__(self, context: Context, window: ir.Window) -> None:
        self.context, self.matrix, self.guards = context, window.matrix, Guards(window)

    def load(self, result: Register, place: Place, width: int) -> None:
        address, field = self._address(place)
        self._access(place, f"global_load_{LOADS[width]}", result, address, field)

    def store(self, data: Register, place: Place, width: int) -> None:
        address, field = self._address(place)
        self._access(place, f"global_store_{STORES[width]}", address, data, field)

    def _address(self, place: Place) -> tuple[Register, str]:
        lane = opaque(self.guards.start + self.matrix.locate(*place.lane))
        return pointer(self.context, lane + self.matrix.locate(*place.more))

    def _access(self, place: Place, name: str, first: Register, second: Register, field: str) -> None:
        guards = self.guards
        with guarded(self.context, guards.enabled & guards.inside(place, 0) & guards.inside(place, 1)) as active:
            self.context.code.emit(name, first, second, "off", modifiers=field, reads=active)


def pointer(context: Context, address: Expr) -> tuple[Register, str]:
    """The register and the offset modifier of a global access."""
    field = max(address.split()[1], 0) % GLOBAL_OFFSETS
    return context.integers.vector(address - field, 2), f"offset:{field}" * bool(field)


@contextmanager
def guarded(context: Context, condition: Expr) -> Iterator[Sequence[int]]:
    """Switches off the lanes that fail a condition, for one instruction. Yields the units that it has to read."""
    if condition.constant == 1:
        yield ()
        return
    code, move = context.code, f"s_mov_b{context.lanes}"
    active, mask = code.special[EXEC], context.integers.mask(condition)
    code.start()  # a block of its own, so that nothing else is scheduled under the mask
    code.emit(move, active, mask)
    yield active.units
    code.emit(move, active, -1).effect = True
    code.start()
