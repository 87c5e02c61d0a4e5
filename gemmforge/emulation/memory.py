"""Guarded global memory: a kernel works on the host's arrays in place, and may touch nothing else.

An emulated address is the host's own, so alignment, aliasing and rows that lie gigabytes apart carry over at no cost.
"""

import contextlib
import mmap
from collections.abc import Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from gemmforge.errors import CheckFailed

Addresses = NDArray[np.int64]
Bytes = NDArray[np.uint8]

POISON = 0xFF  # a NaN in every IEEE and OCP float type
BLOCK = 64
_FIRST_ADDRESS = 4096  # numpy takes no null pointer
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value; Python names it from 3.13


@cache
def _host(width: int) -> NDArray[np.void]:
    """The process's address space, as overlapping items of `width` bytes."""
    space = {"data": (_FIRST_ADDRESS, False), "shape": (2**62 // width,), "strides": (1,), "typestr": f"|V{width}"}
    return np.asarray(SimpleNamespace(__array_interface__={**space, "version": 3}))


def poisoned(size: int) -> Bytes:
    """Fresh bytes, aligned to 256, in blocks that hold nothing else."""
    block = np.full(size + 256 + BLOCK, POISON, np.uint8)
    return block[-block.ctypes.data % 256 :][:size]


def pages(size: int, sparse: bool) -> mmap.mmap:
    """Zeros that take memory only where they are touched."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    if sparse:
        with contextlib.suppress(OSError):  # from a kernel that has no huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)  # or each row would have 2 MiB cleared for it
    return memory


def span(arrays: Iterable[NDArray[Any]]) -> range:
    """The addresses from the first of these arrays' blocks to the end of the last."""
    bounds = [byte_bounds(array) for array in arrays if array.size] or [(0, 0)]
    return range(min(low for low, _ in bounds) & -BLOCK, (max(high for _, high in bounds) + BLOCK - 1) & -BLOCK)


def kept_from(spans: Iterable[range], array: NDArray[Any]) -> NDArray[Any]:
    """The array or, if it reaches into one of these spans, a copy with its strides and its address modulo 256."""
    own = span([array])
    if not any(own.start < other.stop and other.start < own.stop for other in spans):
        return array
    first = own.start & -256
    copy = np.ndarray(array.shape, array.dtype, pages(own.stop - first, True), array.ctypes.data - first, array.strides)
    copy[...] = array
    return copy


def runs_of(array: NDArray[Any]) -> tuple[Addresses, Addresses]:
    """Where each contiguous run of the array's elements starts and ends."""
    starts, length = np.array([array.ctypes.data], np.int64), array.itemsize
    for stride, extent in sorted(zip(array.strides, array.shape, strict=True), key=lambda axis: abs(axis[0])):
        starts += min(stride, 0) * (extent - 1)
        if abs(stride) <= length:
            length += abs(stride) * (extent - 1)
        else:
            starts = np.add.outer(np.arange(extent) * abs(stride), starts).ravel()
    return starts, starts + length


class _Intervals:
    """A union of address ranges."""

    def __init__(self, runs: list[tuple[Addresses, Addresses]]) -> None:
        floor = np.array([np.iinfo(np.int64).min])
        starts = np.concatenate([floor, *(start for start, _ in runs)])
        order = np.argsort(starts, kind="stable")
        starts = starts[order]
        ends = np.maximum.accumulate(np.concatenate([floor + 2**32, *(end for _, end in runs)])[order])
        gaps = starts[1:] > ends[:-1]
        self._starts, self._ends = starts[np.append(True, gaps)], ends[np.append(gaps, True)]

    def hold(self, addresses: Addresses, width: int) -> NDArray[np.bool_]:
        ends: Addresses = self._ends[self._starts.searchsorted(addresses, "right") - 1]
        return (addresses <= ends - width) & (addresses > 0)


class GlobalMemory:
    """What one launch may read and write.

    A write must lie in the elements of a writable array. A read may also stray within an aligned 64-byte block that
    holds an element, and finds poison there.

    >>> memory, row = GlobalMemory(), np.arange(4, dtype=np.uint8)
    >>> address = memory.map(row[:3], "A")
    >>> memory.gather(np.array([address + 2]), 2)
    array([[  2, 255]], dtype=uint8)
    """

    def __init__(self, turn: int = 0) -> None:
        self.turn = turn  # of this launch, among its device's
        self._arrays: list[tuple[str, NDArray[Any], bool]] = []
        self._rights: tuple[_Intervals, _Intervals, _Intervals] | None = None

    def map(self, array: NDArray[Any], name: str, *, writable: bool = False) -> int:
        """Opens the elements of a view of any strides to the kernel, and returns the address of its first."""
        if array.size:
            self._arrays.append((name, array, writable))
            self._rights = None
        return array.ctypes.data

    def allocate(self, size: int, name: str) -> int:
        """Maps `size` writable, poisoned bytes."""
        return self.map(poisoned(size), name, writable=True)

    def with_constants(self, data: bytes, name: str) -> tuple["GlobalMemory", int]:
        """This memory plus a read-only copy of `data`, such as a launch's arguments; and the copy's address."""
        wider, constants = GlobalMemory(self.turn), poisoned(len(data))
        wider._arrays, constants[:] = self._arrays.copy(), np.frombuffer(data, np.uint8)
        return wider, wider.map(constants, name)

    def gather(self, addresses: NDArray[Any], width: int) -> Bytes:
        """Reads `width` bytes at each address; the result has one more axis, of that length."""
        elements, blocks, _ = self._intervals()
        flat = addresses.astype(np.int64, copy=False).ravel()
        inside = elements.hold(flat, width)
        if inside.all():
            return _host(width)[flat - _FIRST_ADDRESS].view(np.uint8).reshape(*addresses.shape, width)
        self._require(blocks, flat, width, "read")
        data = np.empty((flat.size, width), np.uint8)
        data[inside] = _host(width)[flat[inside] - _FIRST_ADDRESS].view(np.uint8).reshape(-1, width)
        strays = flat[~inside, None] + np.arange(width)
        held = elements.hold(strays, 1)
        rest = np.full(strays.shape, POISON, np.uint8)
        rest[held] = _host(1)[strays[held] - _FIRST_ADDRESS].view(np.uint8)
        data[~inside] = rest
        return data.reshape(*addresses.shape, width)

    def scatter(self, addresses: NDArray[Any], data: NDArray[Any]) -> None:
        """Writes an equal share of `data`, of any type, at each address."""
        if addresses.size:
            width = data.nbytes // addresses.size
            flat = addresses.astype(np.int64, copy=False).ravel()
            self._require(self._intervals()[2], flat, width, "write")
            _host(width)[flat - _FIRST_ADDRESS] = np.ascontiguousarray(data).ravel().view(f"V{width}")

    def writable(self, addresses: Addresses, width: int) -> NDArray[np.bool_]:
        """Whether each access starts or ends in what the launch may write."""
        results = self._intervals()[2]
        return results.hold(addresses, 1) | results.hold(addresses + (width - 1), 1)

    def _intervals(self) -> tuple[_Intervals, _Intervals, _Intervals]:
        if self._rights is None:
            runs = [runs_of(array) for _, array, _ in self._arrays]
            blocks = [(starts & -BLOCK, (ends + BLOCK - 1) & -BLOCK) for starts, ends in runs]
            results = [run for run, (_, _, writable) in zip(runs, self._arrays, strict=True) if writable]
            self._rights = _Intervals(runs), _Intervals(blocks), _Intervals(results)
        return self._rights

    def _require(self, allowed: _Intervals, addresses: Addresses, width: int, verb: str) -> None:
        inside = allowed.hold(addresses, width)
        if inside.all():
            return
        address = int(addresses[inside.argmin()])
        where = "the result" if verb == "write" else "the 64-byte blocks that hold an operand"
        message = f"a {verb} of {width} bytes at {address % 2**64:#x} is outside {where}"
        if self._arrays:
            name, array, _ = min(self._arrays, key=lambda entry: _distance(entry[1], address))
            message += f" (byte {address - array.ctypes.data} of {name}: shape {array.shape}, strides {array.strides})"
        raise CheckFailed(message)


def _distance(array: NDArray[Any], address: int) -> int:
    low, high = byte_bounds(array)
    return max(low - address, address - high + 1, 0)
