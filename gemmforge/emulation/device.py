"""The memory side of a device that is an emulator."""

import itertools
import threading
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.device import Device
from gemmforge.emulation.memory import GlobalMemory, poisoned

_lock = threading.Lock()  # over what the emulators hold


class _Held(NamedTuple):
    array: np.ndarray
    name: str
    writable: bool
    thread: int


class Emulator(Device):
    """A view is its own mirror. A subclass supplies `execute`."""

    emulated = True

    def __init__(self, arch: str, units: int) -> None:
        self.name, self.arch, self.units = f"emulator:{arch}", arch, units
        self._held: dict[int, list[_Held]] = {}
        self._turns = itertools.count()

    @abstractmethod
    def execute(self, handle: Any, launch: BoundLaunch, memory: GlobalMemory, /) -> None:
        """Runs one function to its end; raises CheckFailed for a finding."""

    def load(self, module: Module) -> Any:
        return module

    def launch(self, handle: Any, launch: BoundLaunch, stream: int = 0) -> None:
        pairs = zip(launch.launch.arguments, launch.values, strict=True)
        names = {value: argument.name for argument, value in pairs if argument.kind == "pointer"}
        memory = GlobalMemory(next(self._turns))
        with _lock:
            for address, views in self._held.items():
                for array, name, writable, _ in views:
                    memory.map(array, names.get(address, name), writable=writable)
        self.execute(handle, launch, memory)

    def allocate(self, size: int) -> int:
        return self._hold(poisoned(size), "an allocation", True)

    def upload(self, array: np.ndarray, writable: bool = False) -> int:
        return self._hold(array, "the result" if writable else "an operand", writable)

    def download(self, address: int, array: np.ndarray) -> None:
        if address != array.ctypes.data:
            mirror = self._held[address][-1].array
            array[...] = mirror if mirror.dtype == array.dtype else mirror.view(array.dtype).reshape(array.shape)

    def free(self, address: int) -> None:
        """Of the views that start at one address, such as C and D in place, it releases this thread's newest."""
        with _lock:
            views, thread = self._held[address], threading.get_ident()
            del views[max(range(len(views)), key=lambda index: (views[index].thread == thread, index))]
            if not views:
                del self._held[address]

    def _hold(self, array: np.ndarray, name: str, writable: bool) -> int:
        with _lock:
            self._held.setdefault(array.ctypes.data, []).append(_Held(array, name, writable, threading.get_ident()))
        return array.ctypes.data


class Renamed(Emulator):
    """Another architecture's emulator, as the device of a target that is derived from it."""

    def __init__(self, model: Device, name: str, arch: str) -> None:
        assert isinstance(model, Emulator)
        super().__init__(arch, model.units)
        self.name, self.model = name, model
        if hasattr(model, "mutants"):
            self.mutants = model.mutants

    def load(self, module: Module) -> Any:
        return self.model.load(module)

    def execute(self, handle: Any, launch: BoundLaunch, memory: GlobalMemory, /) -> None:
        self.model.execute(handle, launch, memory)
