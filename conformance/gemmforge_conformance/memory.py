"""How the workers share a chip's memory."""

import fcntl
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from gemmforge import isolation
from gemmforge.device import Device
from gemmforge.driver import DriverDevice
from gemmforge.errors import DeviceError
from gemmforge.verify import Case, Placement

_GIGABYTES = {Placement.WIDE, Placement.FAR, Placement.FARTHER}
_LARGEST_KEPT = 1 << 24  # bytes
Result = TypeVar("Result")


@functools.cache
def recycling(device: Device) -> dict[str, Any]:
    """Methods in place of the device's, which keep small allocations for the next case.

    A driver maps memory for one process at a time, which takes longer than all the rest of a small case.
    """
    if not isinstance(device, DriverDevice):
        return {}
    spare: defaultdict[int, list[int]] = defaultdict(list)
    sizes: dict[int, int] = {}

    def allocate(size: int) -> int:
        if size > _LARGEST_KEPT:
            return device.allocate(size)
        size = 1 << (size - 1).bit_length()
        sizes[address := spare[size].pop() if spare[size] else device.allocate(size)] = size
        return address

    def release(address: int) -> None:
        if address in sizes:
            spare[sizes[address]].append(address)
        else:
            device.release(address)

    return {"allocate": allocate, "release": release}


def with_room(case: Case, run: Callable[[], Result]) -> Result:
    """A case that finds the memory full runs again, while none that spans gigabytes does."""
    with open(__file__, "rb") as lock:

        def wait(mode: int) -> None:
            isolation.step(None, None)  # whoever has the lock has a time limit
            fcntl.flock(lock, mode)

        if case.apart or _GIGABYTES & {case.a, case.b, case.c, case.d, case.others}:
            wait(fcntl.LOCK_SH)
        try:
            return run()
        except DeviceError as error:
            if not re.search("out.?of.?memory|allocation.failure", str(error), re.IGNORECASE):
                raise
        wait(fcntl.LOCK_EX)
        return run()
