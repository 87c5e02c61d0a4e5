"""Matrices placed in memory on purpose, with NaN between and around their rows."""

import contextlib
import copy
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gemmforge.core.problem import NARROW_PITCH, VECTOR
from gemmforge.core.types import U8, DType
from gemmforge.device import Device
from gemmforge.emulation.memory import pages, poisoned

_GUARD = 1024  # bytes at either end, beyond two rows; a multiple of the alignment of an allocation
APART = 3 << 31  # bytes: past 2³², and whole groups of 6-bit codes
_FAR = 1 << 16  # from this pitch on, only the bytes next to a row are filled


class Placement(enum.StrEnum):
    """Where a matrix's rows (its columns, if it is column-major) start."""

    DENSE = "dense"  # aligned, without padding
    PADDED = "padded"  # every row on 16 bytes, with padding, and the last as near to the end of a block as can be
    ROOMY = "roomy"  # the same with long gaps, for entries that ask for a least pitch
    BY_8 = "by8"  # every row on 8 bytes and no more
    BY_4 = "by4"
    BY_2 = "by2"
    ODD = "odd"  # an odd start and an odd leading dimension
    SHIFTED = "shifted"  # every row one element past 16 bytes
    LAST = "last"  # without padding, and ending with an aligned block, so that nothing after it may be read
    WIDE = "wide"  # the largest aligned pitch that `ordinary` entries take
    FAR = "far"  # the last row starts past 2³² bytes
    FARTHER = "farther"  # and past 2³² elements (of up to 4 bytes), with an odd leading dimension
    REPEATED = "repeated"  # one row, broadcast
    OVERLAPPING = "overlapping"  # each row starts one element after the one before

    def grain(self, dtype: DType) -> int:
        """The bytes on which it starts every row, with a gap after each; 0 if it says something else."""
        grains = {"padded": VECTOR, "roomy": VECTOR, "by8": 8, "by4": 4, "by2": 2, "odd": 1}
        return max(grains[self], dtype.size) if self in grains else 0

    def step(self, rows: int, piled: bool) -> int:
        """The rows from one matrix of a stack to the next."""
        return rows if piled or self in (Placement.DENSE, Placement.LAST) else rows + 1 | 1

    def locate(self, rows: int, width: int, dtype: DType, slack: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """The start past an aligned address and the pitch, in bytes, of rows that hold `width` bytes.

        `slack` adds so many grains to each, though padded rows stay at the end of their block.
        """
        size, group = dtype.size, 3 if dtype.bits == 6 else 1  # a pitch is made of whole groups of bytes

        def beyond(least: int, step: int) -> int:
            step = max(step, size) * group
            return (least // step + 1 | 1) * step

        vector, steps, grain = VECTOR * group, max(rows - 1, 1), self.grain(dtype)
        if self in (Placement.BY_8, Placement.BY_4, Placement.BY_2, Placement.ODD):
            return grain * (1 + slack[0]), beyond(width, grain) + grain * group * slack[1]
        padded = (width // vector + 1 + slack[1]) * vector
        roomy = padded + 8 * vector
        return {
            Placement.DENSE: (0, width),
            Placement.PADDED: (-((rows - 1) * padded + width) % _GUARD // VECTOR * VECTOR, padded),
            Placement.ROOMY: (-((rows - 1) * roomy + width) % _GUARD // VECTOR * VECTOR, roomy),
            Placement.SHIFTED: (size * (1 + slack[0]), padded),
            Placement.LAST: (-rows * width % _GUARD, width),
            Placement.WIDE: (0, max((NARROW_PITCH - 1) // vector * vector, padded)),
            Placement.FAR: (0, beyond(max(2**32 // steps, width), VECTOR)),
            Placement.FARTHER: (size, beyond(max(2**32 * min(size, 4) // steps, width), size)),
            Placement.REPEATED: (0, 0),
            Placement.OVERLAPPING: (0, size * group),
        }[self]


def bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "u8,u8")


class Guarded:
    """`view` is the matrix, or a stack of them. `frame` is that with its padding and guard bands; all start as NaN.

    A view of 4-bit or 6-bit elements has their bytes, packed along the contiguous axis. With `apart`, the stack's
    outermost stride is past 2³² bytes.
    """

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[int],
        column_major: bool,
        placement: Placement,
        apart: bool = False,
        slack: tuple[int, int] = (0, 0),
        piled: bool = False,
    ) -> None:
        self.dtype, self.shape, self._column_major = dtype, tuple(shape), column_major
        *stack, rows, self._length = (*shape[:-2], shape[-1], shape[-2]) if column_major else shape
        stored = U8 if dtype.packing > 1 else dtype
        size, width = stored.size, dtype.bytes(self._length + dtype.packing - 1)
        step = placement.step(rows, piled)
        lines = max((math.prod(stack) - 1) * step + rows, 0)
        start, pitch = placement.locate(lines, width, dtype, slack)
        far = pitch >= width + _FAR
        start += _GUARD if far else _GUARD * (1 + -(-2 * pitch // _GUARD))
        strides = [math.prod(stack[axis + 1 :]) * step * pitch for axis in range(len(stack))]

        # The frame is `pieces` runs of `span` bytes, `gap` from one to the next.
        pieces, gap, span = (max(lines, 1), pitch, width) if far else (1, 0, max(lines - 1, 0) * pitch + width)
        if apart and not far and math.prod(stack) > 1:
            axis = next(axis for axis, extent in enumerate(stack) if extent > 1)
            span -= (stack[axis] - 1) * strides[axis]
            strides[axis] += APART
            pieces, gap = stack[axis], strides[axis]
        count = (2 * start + span) // size
        self._memory = memory = pages((pieces - 1) * gap + count * size, pieces > 1)
        self.frame = bits(np.ndarray((pieces, count), stored.numpy, memory, 0, (gap or count * size, size)))
        # A payload tells padding from a NaN that a kernel has computed.
        filler = np.full(1, 0xFF if stored != dtype else 113 if dtype.integer else np.nan, stored.numpy)
        filler.view(np.uint8)[0] |= 5 * (size > 1)
        self._filler = bits(filler)[0]
        self.frame[...] = self._filler
        extents = (*stack, rows, width // size)
        self._rows: np.ndarray = np.ndarray(extents, stored.numpy, memory, start, (*strides, pitch, size))
        self.view = self._turned(self._rows)

    def _turned(self, array: np.ndarray) -> np.ndarray:
        return array.swapaxes(-1, -2) if self._column_major else array

    def read(self) -> np.ndarray:
        """A copy of the elements."""
        rows, width = self._rows.copy(), self.dtype.bits
        if self.dtype.packing > 1:
            digits = np.unpackbits(rows, -1, bitorder="little")[..., : self._length * width]
            rows = np.packbits(digits.reshape(*rows.shape[:-1], self._length, width), -1, "little")[..., 0]
        return self._turned(rows.view(self.dtype.numpy))

    def write(self, values: np.ndarray) -> None:
        """The spare bits of a packed row become ones."""
        rows, width = self._turned(np.asarray(values).astype(self.dtype.numpy, copy=False)), self.dtype.bits
        if self.dtype.packing > 1:
            own = np.unpackbits(rows.view(np.uint8)[..., None], -1, width, "little")
            digits = np.ones((*rows.shape[:-1], 8 * self._rows.shape[-1]), np.uint8)
            digits[..., : self._length * width] = own.reshape(*rows.shape[:-1], self._length * width)
            rows = np.packbits(digits, -1, "little")
        self._rows[...] = rows

    def offset(self, array: np.ndarray) -> int | None:
        """Bytes from the frame's start to that of an array within it."""
        offset = array.ctypes.data - self.frame.ctypes.data
        return offset if 0 <= offset < len(self._memory) else None

    def trampled(self) -> int | None:
        """The first byte outside the matrix that has changed, counted from the matrix's start. Wipes the matrix."""
        bits(self.view)[...] = self._filler
        changed = np.argwhere(self.frame != self._filler)
        if not len(changed):
            return None
        return int(changed[0] @ self.frame.strides) + self.frame.ctypes.data - self.view.ctypes.data


@contextlib.contextmanager
def framed(device: Device, matrices: Sequence[Guarded]) -> Iterator[Device]:
    """The same device, except that padding and guard bands travel with these matrices, there and back.

    What it allocates is full of NaN.
    """
    if device.emulated:  # works in place, and objects to a stray access itself
        yield device
        return
    mirrors: dict[Guarded, int] = {}
    owners: dict[int, Guarded] = {}

    def upload(array: np.ndarray, writable: bool = False) -> int:
        for matrix in matrices:
            if (offset := matrix.offset(array)) is not None:
                if matrix not in mirrors:
                    mirrors[matrix] = device.upload(matrix.frame, writable=True)
                owners[mirrors[matrix] + offset] = matrix
                return mirrors[matrix] + offset
        return device.upload(array, writable)

    def download(address: int, array: np.ndarray) -> None:
        matrix = owners.get(address)
        device.download(*((mirrors[matrix], matrix.frame) if matrix else (address, array)))

    def free(address: int) -> None:
        if address not in owners:
            device.free(address)

    twin: Any = copy.copy(device)
    twin.upload, twin.download, twin.free = upload, download, free
    twin.allocate = lambda size: device.upload(poisoned(size), writable=True)
    try:
        yield twin
    finally:
        for address in mirrors.values():
            device.free(address)
