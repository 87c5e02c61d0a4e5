"""A launch's arguments, as the bytes that a driver is given for each."""

import ctypes
from typing import Any

from gemmforge.core.launch import BoundLaunch

_TYPES: dict[str, Any] = {"i32": ctypes.c_uint32, "f32": ctypes.c_float, "f64": ctypes.c_double}


def pack(launch: BoundLaunch) -> list[bytes]:
    pairs = zip(launch.launch.arguments, launch.values, strict=True)
    return [bytes(_TYPES.get(argument.kind, ctypes.c_uint64)(value)) for argument, value in pairs]
