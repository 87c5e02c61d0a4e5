"""Matrices placed in memory on purpose, with NaN between and around their rows."""

import contextlib
import copy
import enum
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gemmforge.core.problem import NARROW_PITCH, VECTOR
from gemmforge.core.types import DType
from gemmforge.device import Device

_GUARD = 1024  # bytes at either end, beyond two rows; a multiple of the alignment of an allocation
_FAR = 1 << 16  # from this pitch on, only the bytes next to a row are filled
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value; Python names it from 3.13


class Placement(enum.StrEnum):
    """Where a matrix's rows (its columns, if it is column-major) start."""

    DENSE = "dense"  # aligned, without padding
    PADDED = "padded"  # every row on 16 bytes, with padding, and the last as near to the end of a block as can be
    ROOMY = "roomy"  # the same with long gaps, for entries that ask for a least pitch
    BY_8 = "by8"  # every row on 8 bytes and no more
    BY_4 = "by4"
    ODD = "odd"  # an odd start and an odd leading dimension
    SHIFTED = "shifted"  # every row one element past 16 bytes
    LAST = "last"  # without padding, and ending with an aligned block, so that nothing after it may be read
    WIDE = "wide"  # the largest aligned pitch that `ordinary` entries take
    FAR = "far"  # the last row starts past 2³² bytes
    FARTHER = "farther"  # and past 2³² elements (of up to 4 bytes), with an odd leading dimension
    REPEATED = "repeated"  # one row, broadcast
    OVERLAPPING = "overlapping"  # each row starts one element after the one before

    def locate(self, rows: int, width: int, size: int) -> tuple[int, int]:
        """The start past an aligned address and the pitch, in bytes, of rows that hold `width` bytes."""

        def beyond(least: int, step: int) -> int:
            step = max(step, size)
            return (least // step + 1 | 1) * step

        padded, steps = (width // VECTOR + 1) * VECTOR, max(rows - 1, 1)
        roomy = padded + 8 * VECTOR
        return {
            Placement.DENSE: (0, width),
            Placement.PADDED: (-((rows - 1) * padded + width) % _GUARD // VECTOR * VECTOR, padded),
            Placement.ROOMY: (-((rows - 1) * roomy + width) % _GUARD // VECTOR * VECTOR, roomy),
            Placement.BY_8: (max(8, size), beyond(width, 8)),
            Placement.BY_4: (max(4, size), beyond(width, 4)),
            Placement.ODD: (size, beyond(width, size)),
            Placement.SHIFTED: (size, padded),
            Placement.LAST: (-rows * width % _GUARD, width),
            Placement.WIDE: (0, max(NARROW_PITCH - VECTOR, padded)),
            Placement.FAR: (0, beyond(max(2**32 // steps, width), VECTOR)),
            Placement.FARTHER: (size, beyond(max(2**32 * min(size, 4) // steps, width), size)),
            Placement.REPEATED: (0, 0),
            Placement.OVERLAPPING: (0, size),
        }[self]


def bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "u8,u8")


class Guarded:
    """`view` is the matrix. `frame` is its elements with the padding and guard bands; all start as NaN."""

    def __init__(self, dtype: DType, shape: tuple[int, int], column_major: bool, placement: Placement) -> None:
        rows, columns = shape[::-1] if column_major else shape
        size, width = dtype.size, columns * dtype.size
        start, pitch = placement.locate(rows, width, size)
        far = pitch >= width + _FAR
        start += _GUARD if far else _GUARD * (1 + -(-2 * pitch // _GUARD))
        length = (2 * start + max(rows - 1, 0) * pitch + width) // size * size
        self._memory = memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE | _NO_RESERVE)
        if far:
            shape, strides = (max(rows, 1), (2 * start + width) // size), (pitch, size)
            self.frame = bits(np.ndarray(shape, dtype.numpy, memory, 0, strides))
        else:
            self.frame = bits(np.frombuffer(memory, dtype.numpy))
        # A payload tells padding from a NaN that a kernel has computed.
        filler = np.full(1, 113 if dtype.integer else np.nan, dtype.numpy)
        filler.view(np.uint8)[0] |= 5 * (size > 1)
        self._filler = bits(filler)[0]
        self.frame[...] = self._filler
        view: np.ndarray = np.ndarray((rows, columns), dtype.numpy, memory, start, (pitch, size))
        self.view = view.T if column_major else view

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
    """The same device, except that padding and guard bands travel with these matrices, there and back."""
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
    try:
        yield twin
    finally:
        for address in mirrors.values():
            device.free(address)
