"""What `gemmforge.matmul` does with torch tensors, and with other libraries' arrays through DLPack."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.runtime.options import conjugated, scales
from gemmforge.torch.eager import DEFAULTS, Options
from gemmforge.torch.op import cast, product
from gemmforge.torch.tensors import TorchArrays


def _imported(array: Any) -> Any:
    """A tensor on the array's memory. DLPack makes torch's current stream wait for the producer's."""
    if array is None or isinstance(array, Tensor):
        return array
    if isinstance(array, np.ndarray):
        raise RequestError("operands are all numpy arrays or none is")
    if not hasattr(array, "__dlpack__"):
        kind = type(array).__name__
        raise RequestError(f"operands are numpy arrays, torch tensors or GPU arrays with DLPack, not {kind}")
    return torch.from_dlpack(array.copy() if _reversed(array) else array)  # type: ignore[attr-defined]


def _reversed(array: Any) -> bool:
    """Whether it has a negative stride, which a tensor cannot."""
    return any(stride < 0 for stride in getattr(array, "strides", None) or ())


def _exported(tensor: Tensor, like: Any) -> Any:
    """An array of `like`'s library on the tensor's memory; that library's stream waits for torch's."""
    if isinstance(like, Tensor):
        return tensor
    standard = hasattr(like, "__array_namespace__")
    library = like.__array_namespace__() if standard else sys.modules[type(like).__module__.partition(".")[0]]
    # torch exports from its current device only.
    with torch.cuda.device_of(tensor):  # type: ignore[no-untyped-call]
        return library.from_dlpack(tensor) if hasattr(library, "from_dlpack") else tensor


def _foreign(a: Any, b: Any, c: Any, bias: Any, alpha: float, beta: float, options: Options, out: Any) -> Any:
    if a is None or b is None:
        raise RequestError("a and b are arrays, not None")
    left, right, addend, row, target = map(_imported, (a, b, c, bias, out))
    if out is not target:
        try:
            out[None][:0] = 0  # writes nothing; DLPack itself would let us change an immutable array
        except (TypeError, ValueError):
            raise RequestError(f"out is a {type(out).__name__} that cannot be written to") from None
    computed, like = product(left, right, addend, row, alpha, beta, options, target), a if out is None else out
    for each in (a, b, c, bias):  # another library must not overwrite or reuse an operand that is still being read
        if each is not None and not isinstance(each, (Tensor, type(like))):
            _exported(computed.new_empty(1, dtype=torch.uint8), each)
    result = _exported(computed, like)
    if out is None:
        return result
    if out is not target and _reversed(out):
        out[...] = result
    return out


class _Arrays(TorchArrays):
    def view(self, array: Any) -> Any:
        return super().view(_imported(array))

    def assign(self, target: Tensor, source: Any) -> None:
        super().assign(target, _imported(source))


def arrays(array: Any, device: str | Device | None) -> TorchArrays:
    """For planning without running."""
    if array is None:
        raise RequestError("a and b are arrays, not None")
    return _Arrays.of(_imported(array), device)


def operand(array: Any) -> Any:
    """A or B as a call without `out` would multiply it: cast, under autocast."""
    return None if array is None else cast(_imported(array))


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    out: Any = None,
    dtype: Any = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    conjugate: str | None = None,
    device: str | Device | None = None,
    strategy: Any = None,
    kernel: Any = None,
) -> Any:
    """See `gemmforge.matmul`."""
    if type(alpha) is float and (beta is None or type(beta) is float):
        alpha, beta = scales(alpha, beta, c is not None)
    else:
        if any(isinstance(each, Tensor) and each.requires_grad for each in (alpha, beta)) and torch.is_grad_enabled():
            raise RequestError("alpha and beta are numbers and get no gradient: multiply by a learned scale outside")
        alpha, beta = scales(alpha, beta, c is not None, any("complex" in str(getattr(x, "dtype", "")) for x in (a, b)))
    if conjugate is not None and kernel is None:  # as a view, of which autograd knows
        names = conjugated(conjugate)
        a, b = a.conj() if "a" in names else a, b.conj() if "b" in names else b
        conjugate = None
    usual = out_dtype is None and accumulate is None and device is None and strategy is None and kernel is None
    usual = usual and dtype is None
    options = DEFAULTS if usual else Options(out_dtype, accumulate, device, strategy, dtype, conjugate, kernel)
    tensors = (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (c is None or isinstance(c, Tensor))
        and (bias is None or isinstance(bias, Tensor))
        and (out is None or isinstance(out, Tensor))
    )
    return (product if tensors else _foreign)(a, b, c, bias, alpha, beta, options, out)
