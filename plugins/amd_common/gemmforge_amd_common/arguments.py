"""A launch's arguments, as the bytes that a kernel finds at its kernarg pointer."""

import ctypes
from typing import Any

from gemmforge.core.launch import BoundLaunch
from gemmforge_amd_common.codeobject import argument_places

_FLOATS: dict[str, Any] = {"f32": ctypes.c_float, "f64": ctypes.c_double}


def pack(launch: BoundLaunch) -> bytes:
    packed, arguments = b"", launch.launch.arguments
    for argument, value, (offset, size) in zip(arguments, launch.values, argument_places(arguments), strict=True):
        field = _FLOATS.get(argument.kind, ctypes.c_uint64)(value)
        packed = packed.ljust(offset, b"\0") + bytes(field)[:size]
    return packed
