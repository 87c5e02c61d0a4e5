"""An adversarial emulator of AMD GPUs, which runs the final assembly text."""

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.emulation import Emulator, GlobalMemory
from gemmforge_amd_common.emulator.dispatch import Statistics, launch
from gemmforge_amd_common.listing.chips import chip_named

__all__ = ["AmdEmulator", "Statistics", "launch"]


class AmdEmulator(Emulator):
    """The device `emulator:ARCH`. It has few units, so that small problems already give a workgroup several tiles.

    With `profile` set, `statistics` collects what each launch executed, and its LDS bank conflicts.
    """

    def __init__(self, arch: str, units: int = 8, profile: bool = False) -> None:
        super().__init__(chip_named(arch).name, units)
        self.profile = profile
        self.statistics: list[Statistics] = []

    def execute(self, handle: Module, bound: BoundLaunch, memory: GlobalMemory) -> None:
        plan = bound.launch
        grid, block, lds = (bound.grid, 1, 1), (plan.threads, 1, 1), plan.dynamic_shared_bytes
        statistics = launch(
            handle.assembly,
            self.arch,
            plan.function,
            grid,
            block,
            bound.packed(),
            memory,
            dynamic_lds=lds,
            profile=self.profile,
        )
        if self.profile:
            self.statistics.append(statistics)
