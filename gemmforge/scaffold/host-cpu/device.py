"""The device: the calls that a driver would have, done with the host's memory and threads."""

import ctypes
import mmap
import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.driver import DriverDevice

from .target import TARGET


class Cpu(DriverDevice):
    def __init__(self, name: str) -> None:
        self.name, self.arch, self.units = name, TARGET.name, TARGET.units
        self._allocations: dict[int, mmap.mmap] = {}

    @property
    def identity(self) -> str:
        return f"{self.name} ({platform.machine()}, {self.units} cores)"

    def load(self, module: Module) -> ctypes.CDLL:
        with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
            file.write(module.binary)
            return ctypes.CDLL(file.name)

    def launch(self, handle: ctypes.CDLL, launch: BoundLaunch, stream: int = 0) -> None:
        function = handle[launch.launch.function]
        kinds = (ctypes.c_float if each.kind == "f32" else ctypes.c_int64 for each in launch.launch.arguments)
        function.argtypes, function.restype = [ctypes.c_int64, *kinds], None
        with ThreadPoolExecutor(self.units) as threads:  # ctypes releases the interpreter's lock
            list(threads.map(lambda workgroup: function(workgroup, *launch.values), range(launch.grid)))

    def allocate(self, size: int) -> int:
        """Pages cost nothing until they are touched, so a few rows may lie gigabytes apart."""
        memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._allocations[address] = memory
        return address

    def release(self, address: int) -> None:
        self._allocations.pop(address).close()

    def copy_in(self, address: int, host: int, size: int) -> None:
        ctypes.memmove(address, host, size)

    def copy_out(self, host: int, address: int, size: int) -> None:
        ctypes.memmove(host, address, size)
