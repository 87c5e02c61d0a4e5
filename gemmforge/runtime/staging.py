"""Repeats a product of contiguous numpy arrays on a chip, with no planning, packing or allocation on the device."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from gemmforge.core.problem import VECTOR
from gemmforge.device import MOVING, Device, Prepared
from gemmforge.driver import ALIGNMENT, DriverDevice
from gemmforge.runtime.work import Work

MOST_KEPT = 1 << 28  # bytes on each device; beside the copies of a larger call, planning and allocating cost nothing
_NAMES = {"a": "a", "b": "b", "c": "c", "bias": "bias", "out": "d"}  # of the arrays: the caller's, and a call's
_SPELLED = (str, int, float, type(None), type, np.dtype)  # whose repr tells their values apart


class _Block:
    """One device's memory for these calls, which take turns in it."""

    def __init__(self) -> None:
        self.lock, self.address, self.size = threading.Lock(), 0, 0

    def reserve(self, device: DriverDevice, size: int) -> int:
        if size > self.size:
            old, self.address, self.size = self.address, 0, 0
            if old:
                device.release(old)
            self.address, self.size = device.allocate(size), size
        return self.address


_blocks: defaultdict[Device, _Block] = defaultdict(_Block)


def signature(arguments: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """All that decides the plan of such a call; None for a call of any other kind."""
    found: list[tuple[Any, ...]] = []
    out = arguments.get("out")
    for name, value in arguments.items():
        if type(value) is np.ndarray and name in _NAMES:
            shared = name != "out" and type(out) is np.ndarray and np.may_share_memory(value, out)
            if shared or not (value.flags.forc and value.size):
                return None
            found.append((name, value.shape, value.strides, value.dtype, value.ctypes.data % VECTOR))
        elif isinstance(value, _SPELLED):
            found.append((name, repr(value)))
        else:
            return None
    return tuple(found)


class Staged:
    """The work of every call with one signature."""

    def __init__(self, device: DriverDevice, work: Work) -> None:
        assert work.job
        self.device, self.job, self.scales = device, work.job, {"alpha": work.alpha, "beta": work.beta}
        self.read = [name for name in _NAMES if name in work.operands]
        d = work.operands["d"]
        self.result: tuple[Any, ...] = d.shape, d.dtype, "C" if d.flags.c_contiguous else "F"
        self.offsets, self.size = {}, 0
        for name, array in work.operands.items():
            self.offsets[name] = self.size + array.ctypes.data % VECTOR
            # Whole blocks, since a kernel may read on to the end of the one that holds an operand's last element.
            self.size += ((VECTOR + array.nbytes) // ALIGNMENT + 1) * ALIGNMENT
        self.offsets |= {"workspace": self.size} if self.job.workspace else {}
        self.size += self.job.workspace
        self.launches: list[Prepared] = []

    @classmethod
    def of(cls, device: Device, work: Work) -> "Staged | None":
        """None unless it only reads the caller's own arrays, and writes all of one result in one pass."""
        whole = work.job and not (work.job.loops or work.job.kernel.problem.triangle or work.codes or work.returned)
        if not (isinstance(device, DriverDevice) and whole and work.made.items() <= {("d", "nothing")}):
            return None
        if not (work.operands.keys() <= {*_NAMES.values()} and work.operands["d"].flags.forc):
            return None
        return staged if (staged := cls(device, work)).size <= MOST_KEPT else None

    def run(self, arguments: Mapping[str, Any]) -> Any:
        device, block, out = self.device, _blocks[self.device], arguments.get("out")
        result = np.empty(*self.result) if out is None else out
        with block.lock:
            base = block.reserve(device, self.size)
            call = {name: base + offset for name, offset in self.offsets.items()}
            for name in self.read:
                device.copy_in(call[name], arguments[name].ctypes.data, arguments[name].nbytes)
            if not self.launches:
                (whole,) = self.job.calls(call, **self.scales)
                self.launches = [device.prepare(self.job.handle, each, whole) for each in self.job.entry.launches]
            call |= self.scales
            moving = tuple([call.get(name, 0) for name in MOVING[: MOVING.index("beta") + 1]])
            for launch in self.launches:
                launch(moving, 0)
            device.copy_out(result.ctypes.data, call["d"], result.nbytes)
        return result
