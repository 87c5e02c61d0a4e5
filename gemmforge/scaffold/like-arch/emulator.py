"""The emulator. It shares no table with the generator, so that it can catch a wrong one."""

import gemmforge_basechip

from gemmforge.device import Device

from .target import BASE


def model() -> Device:
    name = f"emulator:{BASE.name}"
    families = gemmforge_basechip.gemmforge_devices()
    return next(each.open(name) for each in families if each.prefix == "emulator" and name in each.names())
