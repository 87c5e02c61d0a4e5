"""Checked calls into the CUDA driver, which is loaded on first use."""

import ctypes
import functools
import importlib
from typing import Any

from gemmforge.errors import DeviceError, Unavailable

_ABI = 12000  # the CUDA version whose signatures `entry_point` asks for
_OLDEST = 13000  # the driver that loads what ptxas 13 writes, whatever its minor version
_LEGACY_STREAM = 1  # stream 0 is the legacy default stream, as it is for torch


@functools.cache
def binding() -> Any:
    """cuda-bindings' driver module, initialized."""
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise Unavailable("CUDA devices need cuda-bindings: pip install 'gemmforge[cuda]'") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise Unavailable("NVIDIA's driver (libcuda) is not installed") from None
    if status:
        raise Unavailable(f"NVIDIA's driver did not start: {status.name}")
    if (version := driver.cuDriverGetVersion()[1]) < _OLDEST:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise Unavailable(f"NVIDIA's driver is for CUDA {found}, and gemmforge needs one for CUDA 13: 580 or later")
    return driver


def failure(what: str, status: int) -> DeviceError:
    driver = binding()
    result = driver.CUresult(status)
    return DeviceError(f"{what} failed with {result.name}: {(driver.cuGetErrorString(result)[1] or b'').decode()}")


def call(name: str, *arguments: Any) -> Any:
    """A driver function's first result, if it has one."""
    status, *results = getattr(binding(), name)(*arguments)
    if status:
        raise failure(name, int(status))
    return results[0] if results else None


@functools.cache
def entry_point(name: str, *parameters: Any, blocks: bool = False) -> Any:
    """A driver function on raw addresses, for memory that we lay out ourselves. It returns its status.

    Only a function that `blocks` gives up the interpreter's lock, which would cost more than the others take.
    """
    address = call("cuGetProcAddress", name.encode(), _ABI, _LEGACY_STREAM)
    if not address:
        raise Unavailable(f"NVIDIA's driver is too old: it has no {name}")
    return (ctypes.CFUNCTYPE if blocks else ctypes.PYFUNCTYPE)(ctypes.c_int, *parameters)(int(address))
