"""The few things that quantized matrices ask of numpy arrays and torch tensors alike."""

import sys
from typing import Any

import numpy as np

from gemmforge.core import types
from gemmforge.core.problem import MAX_SIZE
from gemmforge.core.types import DType
from gemmforge.errors import RequestError

_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def checked(name: str, array: Any) -> Any:
    if not (isinstance(array, np.ndarray) or is_tensor(array)):
        raise RequestError(f"{name} is a numpy array or a torch tensor, not {type(array).__name__}")
    if max(array.shape, default=0) > MAX_SIZE:
        raise RequestError(f"{name} has shape {tuple(array.shape)}, and each size is at most {MAX_SIZE}")
    return array


def viewed(array: Any, dtype: DType) -> Any:
    """The same memory, as another type of the same size."""
    return array.view(getattr(sys.modules["torch"], dtype.numpy_name) if is_tensor(array) else dtype.numpy)


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    if tuple(array.shape) == shape:
        return array
    return np.broadcast_to(array, shape) if isinstance(array, np.ndarray) else array.expand(shape)


def sealed(array: Any) -> Any:
    """A copy for `untouched` to watch."""
    if is_tensor(array):
        with sys.modules["torch"].inference_mode(False):  # whose tensors do not count their changes
            return array.clone().clone()  # and whose first clone counts as changed
    copy = np.array(array)
    copy.flags.writeable = False
    return copy


def untouched(array: Any) -> bool:
    """Whether a `sealed` array is known to hold what it did. numpy refuses changes, and torch counts them."""
    if not is_tensor(array):
        return not array.flags.writeable
    return not (sys.modules["torch"].compiler.is_compiling() or array.is_inference() or array._version)


def on_host(array: Any) -> np.ndarray:
    if not is_tensor(array):
        return np.asarray(array)
    if not array.is_floating_point():
        return np.asarray(array.resolve_neg().cpu().numpy())
    # torch itself converts no type that numpy lacks.
    bits = array.detach().resolve_neg().cpu().view(getattr(sys.modules["torch"], _INTEGERS[array.itemsize]))
    return np.asarray(bits.numpy().view(types.dtype(array.dtype).numpy))


def beside(array: np.ndarray, like: Any) -> Any:
    """The array in the library, and on the device, of another."""
    if not is_tensor(like):
        return array
    bits = sys.modules["torch"].from_numpy(np.require(array, requirements="W").view(_INTEGERS[array.itemsize]))
    return viewed(bits, types.dtype(array.dtype)).to(like.device)
