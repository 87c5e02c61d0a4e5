"""Elements of 4 and 6 bits, packed along k with the first in the lowest bits."""

import math
from typing import NamedTuple

import numpy as np

from gemmforge.core.problem import VECTOR
from gemmforge.core.types import U4, DType, dtype


def packed_width(k: int, dtype: DType) -> int:
    """The bytes of a row."""
    return dtype.bytes(k + dtype.packing - 1)


def packed_pitch(k: int, dtype: DType = U4) -> int:
    """Bytes between rows that all start on a vector."""
    return dtype.bytes(k + -k % dtype.aligned(VECTOR))


def pack(codes: np.ndarray, dtype: DType) -> np.ndarray:
    """The bytes of codes that lie one to a byte, along the last axis. Those that fill the last group are 0."""
    k, size = codes.shape[-1], dtype.bytes(dtype.packing)
    groups = np.zeros((*codes.shape[:-1], -(-k // dtype.packing)), "u1" if size == 1 else "<u4")
    for place in range(dtype.packing):
        part = codes[..., place :: dtype.packing].view(np.uint8) & (1 << dtype.bits) - 1
        groups[..., : part.shape[-1]] |= part.astype(groups.dtype) << place * dtype.bits
    return groups[..., None].view(np.uint8)[..., :size].reshape(*codes.shape[:-1], packed_width(k, dtype))


def unpack(data: np.ndarray, dtype: DType, k: int) -> np.ndarray:
    """The first k codes along the last axis, one to a byte."""
    size, data = dtype.bytes(dtype.packing), data[..., : packed_width(k, dtype)].view(np.uint8)
    groups = data if size == 1 else sum(data[..., i::size].astype(np.uint32) << 8 * i for i in range(size))
    codes = np.stack([groups >> place * dtype.bits & (1 << dtype.bits) - 1 for place in range(dtype.packing)], axis=-1)
    return codes.astype(np.uint8, copy=False).reshape(*data.shape[:-1], math.prod(codes.shape[-2:]))[..., :k]


class Packed(NamedTuple):
    """Such elements as kernels read them: `k` along one axis of an array of bytes, whose stride there is 1."""

    codes: np.ndarray
    dtype: DType
    axis: int
    k: int

    @classmethod
    def of(cls, array: np.ndarray, axis: int) -> "Packed":
        k, kind = array.shape[axis], dtype(array.dtype)
        data = pack(np.moveaxis(array, axis, -1), kind)
        codes = np.zeros((*data.shape[:-1], packed_pitch(k, kind)), np.uint8)[..., : data.shape[-1]]
        codes[...] = data
        return cls(np.moveaxis(codes, -1, axis), kind, axis, k)
