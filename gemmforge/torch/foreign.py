"""Other libraries' arrays as tensors, and back, through DLPack.

torch's public forms take several times as long as a product's launch, so on CUDA these call what lies below them.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmforge.errors import RequestError
from gemmforge.torch.tensors import current_stream

_C: Any = torch._C
_CUDA, _LEGACY_STREAM = 2, 1  # as DLPack numbers them


def _stream(index: int) -> int:
    return current_stream(index) or _LEGACY_STREAM


class _Offered:
    """A tensor, for a library to take. One that works on torch's stream has nothing to wait for."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.index = tensor, tensor.get_device() if tensor.is_cuda and not torch.version.hip else None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__() if self.index is None else (_CUDA, self.index)

    def __dlpack__(self, **asked: Any) -> Any:
        if self.index is not None and asked.get("stream") == _stream(self.index) and not self.tensor.requires_grad:
            return _C._to_dlpack(self.tensor)
        # torch exports from its current device only.
        with torch.cuda.device_of(self.tensor):  # type: ignore[no-untyped-call]
            return self.tensor.__dlpack__(**asked)


def imported(array: Any) -> Any:
    """A tensor on the array's memory. DLPack makes torch's current stream wait for the producer's."""
    if array is None or isinstance(array, Tensor):
        return array
    if isinstance(array, np.ndarray):
        raise RequestError("operands are all numpy arrays or none is")
    if not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise RequestError(f"operands are numpy arrays, torch tensors or GPU arrays with DLPack, not {kind}")
    array = array.copy() if is_reversed(array) else array
    kind, index = array.__dlpack_device__()
    if kind == _CUDA and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return _C._from_dlpack(array.__dlpack__(stream=_stream(index)))
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def is_reversed(array: Any) -> bool:
    """Whether it has a negative stride, which a tensor cannot."""
    return bool(min(getattr(array, "strides", None) or (0,)) < 0)


def exported(tensor: Tensor, like: Any) -> Any:
    """An array of `like`'s library on the tensor's memory; that library's stream waits for torch's."""
    if isinstance(like, Tensor):
        return tensor
    standard = hasattr(like, "__array_namespace__")
    library = like.__array_namespace__() if standard else sys.modules[type(like).__module__.partition(".")[0]]
    return library.from_dlpack(_Offered(tensor)) if hasattr(library, "from_dlpack") else tensor
