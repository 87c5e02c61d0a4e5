"""What `gemmforge.matmul` does with torch tensors, and with other libraries' arrays through DLPack."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemmforge.core import types
from gemmforge.core.scaling import implied
from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.quantized import Quantized
from gemmforge.runtime import lists, outputs, request
from gemmforge.runtime.options import conjugated, scales
from gemmforge.runtime.request import DEFAULTS, Options
from gemmforge.torch import composed, fused, op
from gemmforge.torch.op import cast, product
from gemmforge.torch.tensors import TorchArrays, constant

_PLAIN = ("a", "b", "c", "d", "bias")
_SIMPLE = frozenset((*Options._fields[:7], "kernel"))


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


def _foreign(given: dict[str, Any], alpha: float, beta: float, options: Options) -> Any:
    request.require_arrays(given)
    tensors, written = {name: _imported(each) for name, each in given.items()}, outputs.written(given, options)
    foreign = [name for name in written if given[name] is not tensors[name]]
    for name in foreign:
        try:
            given[name][None][:0] = 0  # writes nothing; DLPack itself would let us change an immutable array
        except (TypeError, ValueError):
            kind = type(given[name]).__name__
            raise RequestError(f"{request.shown(name)} is a {kind} that cannot be written to") from None
    computed, like = _product(tensors, alpha, beta, options), given.get("d", given["a"])
    first = outputs.arrays(computed)[0]
    for each in given.values():  # another library must not overwrite or reuse an operand that is still being read
        if not isinstance(each, Tensor) and (first is not computed or not isinstance(each, type(like))):
            _exported(first.new_empty(1, dtype=torch.uint8), each)
    result = _exported(computed, like) if first is computed else computed
    for name in foreign:
        if _reversed(given[name]):
            given[name][...] = _exported(tensors[name], given[name])
    return given.get("d", result)


def _product(given: dict[str, Tensor], alpha: float, beta: float, options: Options) -> Any:
    plain = (
        not (options.fused or options.triangle or options.packed or any(options.codes)) and options.out_block is None
    )
    if plain and all(name in _PLAIN for name in given) and not _coded(options.out_dtype):
        return product(given["a"], given["b"], given.get("c"), given.get("bias"), alpha, beta, options, given.get("d"))
    return composed.product(given, alpha, beta, options)


@fused.constant
def _coded(out_dtype: Any) -> bool:
    """Whether such a result is a `Quantized`."""
    if out_dtype is None or type(out_dtype) is torch.dtype:
        return False
    return bool(implied(out_dtype)) or types.dtype(out_dtype).packing > 1


class _Arrays(TorchArrays):
    def view(self, array: Any) -> Any:
        return super().view(_imported(array))

    def assign(self, target: Tensor, source: Any) -> None:
        super().assign(target, _imported(source))


def arrays(array: Any, device: str | Device | None) -> TorchArrays:
    """For planning without running."""
    if array is None:
        raise RequestError("a and b are arrays, not None")
    return _Arrays.of(_imported(array.data if isinstance(array, Quantized) else array), device)


def operand(array: Any) -> Any:
    """A or B as a call without `out` would multiply it: cast, under autocast."""
    return array if array is None or isinstance(array, Quantized) else cast(_imported(array))


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Any = None,
    out: Any = None,
    **keywords: Any,
) -> Any:
    """See `gemmforge.matmul`."""
    if type(alpha) is float and beta is None:
        beta = 0.0 if c is None else 1.0
    elif type(alpha) is float and type(beta) is float:
        alpha, beta = scales(alpha, beta, c is not None)
    else:
        if any(isinstance(each, Tensor) and each.requires_grad for each in (alpha, beta)) and torch.is_grad_enabled():
            raise RequestError("alpha and beta are numbers and get no gradient: multiply by a learned scale outside")
        alpha, beta = scales(alpha, beta, c is not None, any("complex" in str(getattr(x, "dtype", "")) for x in (a, b)))
    tensors = (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (c is None or isinstance(c, Tensor))
        and (bias is None or isinstance(bias, Tensor))
        and (out is None or isinstance(out, Tensor))
    )
    if tensors and not keywords:
        return product(a, b, c, bias, alpha, beta, DEFAULTS, out)
    if tensors and _SIMPLE.issuperset(keywords) and not _coded(keywords.get("out_dtype")):
        return product(a, b, c, bias, alpha, beta, Options(**keywords), out)

    def made(number: float, dtype: str) -> Tensor:
        return constant(_imported(a.data if isinstance(a, Quantized) else a).device, number, dtype)

    left, right, target, further, options = request.read(a, b, out, keywords, made)
    if options.conjugate is not None and options.kernel is None:  # as a view, of which autograd knows
        names = conjugated(options.conjugate)
        left, right = left.conj() if "a" in names else left, right.conj() if "b" in names else right
        options = options._replace(conjugate=None)
    given = {name: each for name, each in zip(_PLAIN, (left, right, c, target, bias), strict=True) if each is not None}
    given.update(further)
    tensors = all(isinstance(each, Tensor) for each in given.values())
    result = (_product if tensors else _foreign)(given, alpha, beta, options)
    return result if out is None else out


def listed(products: list[dict[str, Any]]) -> list[Any]:
    """Addresses come from the host, so a graph, like autograd, gets one product after another."""
    arguments = [each for keywords in products for each in (*keywords.values(), *(keywords.get("inputs") or ()))]
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if tensors and (op.watched(*tensors) or op.transformed()):
        if products[0].get("out") is not None:
            raise RequestError("under tracing or a transform, lists of products take no out")
        return [matmul(**each) for each in products]
    library = arrays(products[0]["a"], products[0].get("device"))
    apart = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if apart and products[0].get("out") is not None:
        raise RequestError("out= has no derivative, and an operand requires one: drop out=, or use torch.no_grad()")
    apart = (
        apart
        or op.C._is_any_autocast_enabled()
        or any(hasattr(x, "__dlpack__") > isinstance(x, Tensor) for x in arguments)
    )
    apart = apart or (library.place.type == "cuda" and torch.cuda.is_current_stream_capturing())
    op.C._increment_version([each["out"] for each in products if isinstance(each.get("out"), Tensor)])
    return lists.matmul(library, products, matmul, not apart)
