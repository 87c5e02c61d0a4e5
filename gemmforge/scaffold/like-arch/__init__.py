"""gemmforge's plugin for mychip, a GPU like basechip.

Its target keeps basechip's family, so that family's plugin answers the hooks that are not here: strategies, instruction
selector, register allocator and edge strategies. A hook that you add here is asked first.
"""

from collections.abc import Iterable

from gemmforge.core.kernel import Assembler
from gemmforge.core.target import Target
from gemmforge.device import Device, DeviceFamily
from gemmforge.hookspecs import hookimpl

from .assembler import assembler
from .target import TARGET

GEMMFORGE_API = 0


@hookimpl
def gemmforge_targets() -> Iterable[Target]:
    return [TARGET]


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    return assembler() if target.name == TARGET.name else None


@hookimpl
def gemmforge_devices() -> Iterable[DeviceFamily]:
    """Both names are the emulator, until the first opens a driver instead."""
    return [
        DeviceFamily(TARGET.name, lambda: [f"{TARGET.name}:0"], _open_emulator),
        DeviceFamily("emulator", lambda: [f"emulator:{TARGET.name}"], _open_emulator),
    ]


def _open_emulator(name: str) -> Device:
    from gemmforge.emulation import Renamed

    from .emulator import model

    return Renamed(model(), f"{TARGET.name}:0", TARGET.name)
