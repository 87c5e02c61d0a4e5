"""gemmforge generates GEMM kernels that are right at any size and have no speed cliff at odd ones."""

import importlib
from typing import TYPE_CHECKING, Any

from gemmforge.errors import CheckFailed, DeviceError, Error, Refusal, RequestError, Unavailable

if TYPE_CHECKING:
    from gemmforge import math
    from gemmforge.fusion import fuse
    from gemmforge.quantized import Quantized, prepack, quantize
    from gemmforge.runtime.api import Kernel, generate, grouped_matmul, kernel_for, load, matmul, prepare

__all__ = [
    "CheckFailed",
    "DeviceError",
    "Error",
    "Kernel",
    "Quantized",
    "Refusal",
    "RequestError",
    "Unavailable",
    "fuse",
    "generate",
    "grouped_matmul",
    "kernel_for",
    "load",
    "math",
    "matmul",
    "prepack",
    "prepare",
    "quantize",
]
_HOMES = {"fuse": "fusion"} | dict.fromkeys(("Quantized", "prepack", "quantize"), "quantized")


def __getattr__(name: str) -> Any:
    """Imports numpy and the generator at first use, so that the command line starts quickly."""
    if name in ("math", "torch"):
        return importlib.import_module(f"gemmforge.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'gemmforge' has no attribute {name!r}")
    return globals().setdefault(
        name, getattr(importlib.import_module(f"gemmforge.{_HOMES.get(name, 'runtime.api')}"), name)
    )
