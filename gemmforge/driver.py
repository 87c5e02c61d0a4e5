"""A base for devices with memory of their own: it mirrors views, given a driver's four memory calls."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gemmforge.device import Device

ALIGNMENT = 256
_LONGEST_GAP = 1 << 16  # bytes between rows that take less time to copy than another driver call does


def _span(array: np.ndarray) -> int:
    low, high = byte_bounds(array)
    return high - low if array.size else 0


def _pieces(array: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Parts of a view that are each worth one copy: with its gaps and 0, or short rows far apart and their pitch."""
    if not array.size:
        return
    view = array.squeeze()
    rows = np.moveaxis(view, int(np.argmax(view.strides)), 0) if view.ndim else view
    if not rows.ndim or rows.strides[0] - _span(rows[:1]) <= _LONGEST_GAP:
        yield array, 0
    elif rows[:1].flags.c_contiguous and rows[:1].nbytes <= _LONGEST_GAP:
        yield rows, rows.strides[0]
    else:
        for index in range(len(rows)):
            yield from _pieces(rows[index : index + 1])


def graph_seconds(call: Callable[..., Any], flagged: str, relaxed: Any, queue: Callable[[int], None]) -> float:
    """`Device.time` for CUDA and HIP. Each lot is a graph, and the host submits the second while the first runs.

    `call` takes a driver function's name without its prefix. `flagged` ends the names of those that take flags.
    """
    with contextlib.ExitStack() as cleanup:

        def made(kind: str, function: str, *arguments: Any) -> Any:
            handle = call(function, *arguments)
            cleanup.callback(call, f"{kind}Destroy", handle)
            return handle

        stream, graphs = made("Stream", f"StreamCreate{flagged}", 0), []
        marks = [made("Event", f"EventCreate{flagged}", 0) for _ in range(2)]
        for _ in marks:
            call("StreamBeginCapture", stream, relaxed)
            try:
                queue(int(stream))
            finally:
                graph = made("Graph", "StreamEndCapture", stream)
            graphs.append(made("GraphExec", f"GraphInstantiate{flagged}", graph, 0))
            call("GraphUpload", graphs[-1], stream)
        for graph, mark in zip(graphs, marks, strict=True):
            call("GraphLaunch", graph, stream)
            call("EventRecord", mark, stream)
        call("EventSynchronize", marks[1])
        return float(call("EventElapsedTime", *marks)) / 1e3


class DriverDevice(Device):
    """Subclasses supply `allocate`, `release`, `copy_in` and `copy_out`, besides `load` and `launch`."""

    @abstractmethod
    def release(self, address: int) -> None:
        """Frees what `allocate` returned, once the launches that use it have ended."""

    @abstractmethod
    def copy_in(self, address: int, host: int, size: int) -> None:
        """Copies bytes to the device, ahead of every later launch on stream 0 or on the stream that `time` gives."""

    @abstractmethod
    def copy_out(self, host: int, address: int, size: int) -> None:
        """Waits for what was launched, and copies bytes to the host."""

    def copy_rows_in(self, address: int, pitch: int, rows: np.ndarray) -> None:
        """`copy_in` of a contiguous array's rows, to `pitch` bytes apart. Override it if the driver has one call."""
        for index in range(len(rows)):
            self.copy_in(address + index * pitch, rows[index:].ctypes.data, rows[:1].nbytes)

    def copy_rows_out(self, rows: np.ndarray, address: int, pitch: int) -> None:
        """Likewise, of `copy_out`."""
        for index in range(len(rows)):
            self.copy_out(rows[index:].ctypes.data, address + index * pitch, rows[:1].nbytes)

    def upload(self, array: np.ndarray, writable: bool = False) -> int:
        lead = array.ctypes.data % ALIGNMENT
        # Whole blocks, since a kernel may read on to the end of the aligned block that holds an operand's last element.
        base = self.allocate(((lead + _span(array)) // ALIGNMENT + 1) * ALIGNMENT)
        try:
            for piece, pitch in _pieces(array):
                target = base + lead + piece.ctypes.data - array.ctypes.data
                if pitch:
                    self.copy_rows_in(target, pitch, np.ascontiguousarray(piece))
                else:
                    self.copy_in(target, piece.ctypes.data, _span(piece))
        except BaseException:
            self.release(base)
            raise
        return base + lead

    def download(self, address: int, array: np.ndarray) -> None:
        for piece, pitch in _pieces(array):
            source = address + piece.ctypes.data - array.ctypes.data
            if pitch:
                self.copy_rows_out(rows := np.empty(piece.shape, piece.dtype), source, pitch)
                piece[...] = rows
            elif piece.flags.forc:
                self.copy_out(piece.ctypes.data, source, piece.nbytes)
            else:  # the gaps are someone else's memory
                landed = np.empty(_span(piece), np.uint8)
                self.copy_out(landed.ctypes.data, source, landed.size)
                piece[...] = np.ndarray(piece.shape, piece.dtype, landed, strides=piece.strides)

    def free(self, address: int) -> None:
        self.release(address - address % ALIGNMENT)
