"""Strided arrays, described apart from any array library, and how a kernel can read them in place."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gemmforge.core import types
from gemmforge.core.packed import packed_pitch
from gemmforge.core.problem import VECTOR
from gemmforge.core.types import DType
from gemmforge.emulation.memory import runs_of

_OVERLAP_WORK: Any = 1000  # numpy's measure of effort, after which two views count as overlapping
# No kernel reads these, but rows' numbers and masks come in them.
WIDE_INTEGERS, BOOL = (DType("i64", 64, "int64"),), DType("bool", 8, "bool")
_CONVERTED = {each.numpy_name: each for each in (*WIDE_INTEGERS, BOOL)}


@functools.cache
def element_type(spelling: Any) -> DType:
    """Of an array of numpy or torch."""
    return _CONVERTED.get(str(spelling).rpartition(".")[2]) or types.dtype(spelling)


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: DType  # of a 4-bit type: an element to a byte, until `Arrays.pack` has put two there

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: DType, letter: str = "r") -> "View":
        """A new array, whose last two axes have this layout."""
        if letter == "c" and len(shape) > 1:
            return cls.dense((*shape[:-2], *shape[:-3:-1]), dtype, "r").transposed()
        return cls(0, shape, tuple(math.prod(shape[axis + 1 :]) * dtype.size for axis in range(len(shape))), dtype)

    @classmethod
    def packed(cls, shape: tuple[int, ...], dtype: DType, letter: str) -> "View":
        """The same, as `Arrays.pack` makes it."""
        if letter == "c":
            return cls.packed((*shape[:-2], *shape[:-3:-1]), dtype, "r").transposed()
        return cls.dense((*shape[:-1], packed_pitch(shape[-1], dtype)), dtype, "r")._replace(shape=shape)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides in elements."""
        return tuple(stride // self.dtype.size for stride in self.strides)

    def transposed(self) -> "View":
        shape, strides = ((*each[:-2], *each[:-3:-1]) for each in (self.shape, self.strides))
        return View(self.address, shape, strides, self.dtype)

    def varies(self) -> str:
        """Along which of its last two axes, m and n."""
        axes = zip("mn", self.shape[-2:], self.strides[-2:], strict=True)
        return "".join(name for name, extent, stride in axes if extent > 1 and stride)

    def insert(self, axis: int) -> "View":
        """With a new axis of one element, which becomes number `axis`, counted from the end."""
        at = len(self.shape) + 1 + axis
        shape, strides = (*self.shape[:at], 1, *self.shape[at:]), (*self.strides[:at], 0, *self.strides[at:])
        return View(self.address, shape, strides, self.dtype)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        kept = (0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return View(self.address, shape, (*[0] * (len(shape) - len(self.shape)), *kept), self.dtype)

    def bounds(self) -> tuple[int, int]:
        """The lowest address, and the one past the highest."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + low, self.address + high + self.dtype.size

    def repeats(self) -> bool:
        """Whether two of its elements may share memory."""
        span = self.dtype.size
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride < span:
                return 0 not in self.shape
            span += stride * (extent - 1)
        return False

    def overlaps(self, other: "View") -> bool:
        """Blocks of one matrix whose rows interleave do not."""
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        if low >= other_high or other_low >= high or 0 in self.shape + other.shape:
            return False
        return bool(np.may_share_memory(self._phantom(), other._phantom(), _OVERLAP_WORK))

    def _phantom(self) -> np.ndarray:
        """A numpy array at these addresses, which may be a device's: never read it."""
        start = self.address + VECTOR  # numpy refuses 0, at which `prepare` has its stand-ins
        where = {"data": (start, True), "shape": self.shape, "strides": self.strides, "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=where | {"typestr": f"|V{self.dtype.size}"}))

    def readings(self) -> dict[str, int]:
        """The leading dimension for each layout, `r` or `c`, in which the last two axes can be used in place.

        An axis of one element has a free stride, and gets one that keeps every row aligned, and a cache line apart.
        """
        size, found = self.dtype.size, {}
        steps = [stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1]
        empty = 0 in self.shape
        if not empty and any(step < 0 or step % size for step in (self.address, *steps)):
            return {}
        for letter, outer, inner in (("r", -2, -1), ("c", -1, -2)):
            if empty or self.shape[inner] == 1 or self.strides[inner] == size:
                free = empty or self.shape[outer] == 1
                unit = self.dtype.aligned(VECTOR)
                padded = max(-(-self.shape[inner] // unit), 8) * unit
                if free or not self.strides[outer] % self.dtype.bytes(self.dtype.packing):
                    found[letter] = padded if free else self.dtype.elements(self.strides[outer])
        return found

    def best_layout(self, letters: list[str]) -> str:
        """Of these readings, the first of those whose rows are best aligned and do not overlap."""
        readings = self.readings()

        def merit(letter: str) -> tuple[bool, int]:
            width = self.shape[-1 if letter == "r" else -2]
            return readings[letter] >= width, math.gcd(VECTOR, self.dtype.bytes(readings[letter]))

        return max(letters, key=merit)

    def alignment(self) -> int:
        """Of the start of every matrix in the batch, in bytes up to VECTOR."""
        return math.gcd(VECTOR, self.address, *self.strides[:-2])


@functools.lru_cache(maxsize=16)
def any_overlap(views: tuple[View, ...]) -> bool:
    """Whether two of them share a byte, in a time that grows with their rows and not with their pairs."""
    known = [each for each in views if each.address >= 0 and 0 not in each.shape]
    if not (known and _meet(*np.array([each.bounds() for each in known]).T)):
        return False
    return _meet(*map(np.concatenate, zip(*(runs_of(each._phantom()) for each in known), strict=True)))


def _meet(starts: np.ndarray, ends: np.ndarray) -> bool:
    return bool((np.sort(starts)[1:] < np.sort(ends)[:-1]).any())
