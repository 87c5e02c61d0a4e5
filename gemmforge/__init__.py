"""gemmforge generates GEMM kernels that are right at any size and have no speed cliff at odd ones."""

import importlib
from typing import TYPE_CHECKING, Any

from gemmforge.errors import CheckFailed, DeviceError, Error, Refusal, RequestError, Unavailable

if TYPE_CHECKING:
    from gemmforge.runtime.api import Kernel, generate, kernel_for, load, matmul, prepare

__all__ = [
    "CheckFailed",
    "DeviceError",
    "Error",
    "Kernel",
    "Refusal",
    "RequestError",
    "Unavailable",
    "generate",
    "kernel_for",
    "load",
    "matmul",
    "prepare",
]


def __getattr__(name: str) -> Any:
    """Imports numpy and the generator at first use, so that the command line starts quickly."""
    if name == "torch":
        return importlib.import_module("gemmforge.torch")
    if name not in __all__:
        raise AttributeError(f"module 'gemmforge' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module("gemmforge.runtime.api"), name))
