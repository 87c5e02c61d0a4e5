"""4-bit elements, two to a byte along k."""

from typing import NamedTuple

import numpy as np

from gemmforge.core.problem import VECTOR
from gemmforge.core.types import DType, dtype


def packed_pitch(k: int) -> int:
    """Bytes between the rows into which the runtime packs k 4-bit elements."""
    return -(-k // (2 * VECTOR)) * VECTOR


class Packed(NamedTuple):
    """4-bit elements as kernels read them: `k` along one axis of an array of bytes, whose stride there is 1."""

    codes: np.ndarray
    dtype: DType
    axis: int
    k: int

    @classmethod
    def of(cls, array: np.ndarray, axis: int) -> "Packed":
        k, rows = array.shape[axis], np.moveaxis(array, axis, -1).view(np.uint8)
        codes = np.zeros((*rows.shape[:-1], packed_pitch(k)), np.uint8)[..., : -(-k // 2)]
        codes[...] = rows[..., ::2] & 15
        codes[..., : k // 2] |= rows[..., 1::2] << 4
        return cls(np.moveaxis(codes, -1, axis), dtype(array.dtype), axis, k)

    def unpacked(self) -> np.ndarray:
        codes = np.moveaxis(self.codes, self.axis, -1)
        halves = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        return np.moveaxis(halves[..., : self.k], -1, self.axis).view(self.dtype.numpy)
