"""The device `emulator:sm90`, which runs PTX text adversarially."""

import functools
from collections.abc import Callable

from gemmforge.core.kernel import Module
from gemmforge.core.launch import BoundLaunch
from gemmforge.emulation import Emulator, GlobalMemory

from .interpreter import Function

__all__ = ["EmulatedHopper"]


class EmulatedHopper(Emulator):
    """An H100 with few compute units, so that persistent loops wrap on small problems."""

    def __init__(self, units: int = 4) -> None:
        super().__init__("sm90", units)

    def load(self, module: Module) -> Callable[[str], Function]:
        return functools.cache(functools.partial(Function, module.assembly))

    def execute(self, handle: Callable[[str], Function], launch: BoundLaunch, memory: GlobalMemory, /) -> None:
        handle(launch.launch.function).launch(launch, memory)
