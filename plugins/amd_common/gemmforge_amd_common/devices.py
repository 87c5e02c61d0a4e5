"""The emulators that a family's plugin lists, which are loaded only when one is opened."""

from collections.abc import Sequence

from gemmforge.core.target import Target
from gemmforge.device import Device, DeviceFamily


def emulators(targets: Sequence[Target]) -> DeviceFamily:
    return DeviceFamily("emulator", lambda: [f"emulator:{target.name}" for target in targets], _open)


def _open(name: str) -> Device:
    from gemmforge_amd_common.emulator import AmdEmulator

    return AmdEmulator(name.partition(":")[2])
