"""The device `emulator:sm90`, which runs PTX text adversarially."""

import functools
from collections.abc import Callable

import numpy as np

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.device import Device
from gemmforge.emulation import POISON, GlobalMemory

from .interpreter import Function

__all__ = ["EmulatedHopper"]


class EmulatedHopper(Device):
    """An H100 with few compute units, so that persistent loops wrap on small problems."""

    name, arch, units, emulated = "emulator:sm90", "sm90", 4, True

    def __init__(self) -> None:
        self._mapped: list[tuple[np.ndarray, bool]] = []

    def allocate(self, size: int) -> int:
        block = np.full(size + 256, POISON, np.uint8)
        return self.upload(block[-block.ctypes.data % 256 :][:size], writable=True)

    def upload(self, array: np.ndarray, writable: bool = False) -> int:
        self._mapped.append((array, writable))
        return array.ctypes.data

    def download(self, address: int, array: np.ndarray) -> None:
        """Kernels work on the host's arrays in place."""

    def free(self, address: int) -> None:
        self._mapped = [each for each in self._mapped if each[0].ctypes.data != address]

    def load(self, module: Module) -> Callable[[str], Function]:
        return functools.cache(functools.partial(Function, module.assembly))

    def launch(self, handle: Callable[[str], Function], launch: BoundLaunch, stream: int = 0) -> None:
        memory = GlobalMemory()
        for array, writable in self._mapped:
            memory.map(array, "the result or workspace" if writable else "an operand", writable=writable)
        handle(launch.launch.function).launch(launch, memory)
