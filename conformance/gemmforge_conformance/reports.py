"""What the suite's and the doctor's reports share."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gemmforge import registry, storage
from gemmforge.device import Device
from gemmforge.errors import RequestError


def describe(device: Device) -> dict[str, Any]:
    """What a report says of a device. `level` is the evidence that a pass on it gives."""
    chip, _, driver = device.identity.rpartition(", ")
    return {
        "name": device.name,
        "arch": device.arch,
        "identity": device.identity,
        "driver": driver if chip else "none",
        "assembler": registry.backend(device.arch).assembler.version,
        "gemmforge": version("gemmforge"),
        "level": "emulated" if device.emulated else "run",
    }


def writable(file: str | os.PathLike[str]) -> Path:
    path = storage.path(file)
    if path.is_dir():
        raise RequestError(f"{file} is a folder; name a file for the report")
    storage.write({path: b""})  # an older report must not pass for that of a run that is killed
    return path
