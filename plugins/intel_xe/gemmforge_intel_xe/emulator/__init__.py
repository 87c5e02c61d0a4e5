"""An adversarial emulator of Intel Xe GPUs, which runs the encoded binary."""

from collections import Counter

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.emulation import Emulator, GlobalMemory
from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.emulator.control import run
from gemmforge_intel_xe.emulator.mutants import mutants
from gemmforge_intel_xe.emulator.payload import Dispatch
from gemmforge_intel_xe.reader.chips import chip_named
from gemmforge_intel_xe.reader.zebin import Kernel, read

__all__ = ["Dispatch", "XeEmulator", "run"]


class XeEmulator(Emulator):
    """The device `emulator:ARCH`. It has few units, so that small problems already give a workgroup several tiles.

    With `profile` set, `executed` collects each launch's kernel and how many threads ran each of its instructions.
    """

    mutants = staticmethod(mutants)  # the conformance suite's own change the text, which this emulator does not run

    def __init__(self, arch: str, units: int = 4, profile: bool = False) -> None:
        super().__init__(chip_named(arch).name, units)
        self.profile = profile
        self.executed: list[tuple[Kernel, Counter[int]]] = []

    def load(self, module: Module) -> dict[str, Kernel]:
        kernels = read(module.binary, module.assembly)
        if others := {kernel.chip.name for kernel in kernels.values()} - {self.arch}:
            raise CheckFailed(f"the zebin is for {others.pop()}, not {self.arch}")
        return kernels

    def execute(self, handle: dict[str, Kernel], bound: BoundLaunch, memory: GlobalMemory) -> None:
        kernel, counts = handle[bound.launch.function], Counter[int]() if self.profile else None
        run(Dispatch(kernel, (bound.grid, 1, 1), (bound.launch.threads, 1, 1), bound.fields()), memory, counts)
        if counts is not None:
            self.executed.append((kernel, counts))
