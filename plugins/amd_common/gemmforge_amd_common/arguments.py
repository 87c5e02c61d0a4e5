"""A launch's arguments, as the bytes that a kernel finds at its kernarg pointer."""

import ctypes
from typing import Any

from gemmforge.core.launch import BoundLaunch

_TYPES: dict[str, Any] = {
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "pointer": ctypes.c_uint64,
    "f32": ctypes.c_float,
    "f64": ctypes.c_double,
}


def pack(launch: BoundLaunch) -> bytes:
    """Each argument is naturally aligned."""
    packed = b""
    for argument, value in zip(launch.launch.arguments, launch.values, strict=True):
        field = bytes(_TYPES[argument.kind](value))
        packed += bytes(-len(packed) % len(field)) + field
    return packed
