"""What `gemmforge.matmul` does with torch tensors, and with other libraries' arrays through DLPack."""

from typing import Any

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
from gemmforge.torch import composed, dispatcher, eager, eager_lists
from gemmforge.torch.dispatcher import C, recorded, transformed, unseen, watched
from gemmforge.torch.foreign import exported, imported, is_reversed
from gemmforge.torch.op import cast, product
from gemmforge.torch.tensors import TorchArrays, constant

_PLAIN = ("a", "b", "c", "d", "bias")
_SIMPLE = frozenset((*Options._fields[:7], "kernel"))


def _foreign(given: dict[str, Any], alpha: float, beta: float, options: Options) -> Any:
    request.require_arrays(given)
    tensors, written = {name: imported(each) for name, each in given.items()}, outputs.written(given, options)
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
            exported(first.new_empty(1, dtype=torch.uint8), each)
    result = exported(computed, like) if first is computed else computed
    for name in foreign:
        if is_reversed(given[name]):
            given[name][...] = exported(tensors[name], given[name])
    return given.get("d", result)


def _product(given: dict[str, Tensor], alpha: float, beta: float, options: Options) -> Any:
    plain = (
        not (options.fused or options.triangle or options.packed or any(options.codes)) and options.out_block is None
    )
    if plain and all(name in _PLAIN for name in given) and not _coded(options.out_dtype):
        return product(given["a"], given["b"], given.get("c"), given.get("bias"), alpha, beta, options, given.get("d"))
    return composed.product(given, alpha, beta, options)


@dispatcher.constant
def _coded(out_dtype: Any) -> bool:
    """Whether such a result is a `Quantized`."""
    if out_dtype is None or type(out_dtype) is torch.dtype:
        return False
    return bool(implied(out_dtype)) or types.dtype(out_dtype).packing > 1


class _Arrays(TorchArrays):
    def view(self, array: Any) -> Any:
        return super().view(imported(array))

    def assign(self, target: Tensor, source: Any) -> None:
        super().assign(target, imported(source))


def arrays(array: Any, device: str | Device | None) -> TorchArrays:
    """For planning without running."""
    if array is None:
        raise RequestError("a and b are arrays, not None")
    return _Arrays.of(imported(array.data if isinstance(array, Quantized) else array), device)


def operand(array: Any) -> Any:
    """A or B as a call without `out` would multiply it: cast, under autocast."""
    return array if array is None or isinstance(array, Quantized) else cast(imported(array))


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
        held: list[Any] = [each for each in (alpha, beta) if isinstance(each, Tensor)]
        if held and (recorded(held) or transformed()):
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
    if not keywords and type(a) is type(b) and c is bias is out is None and hasattr(a, "__dlpack__"):
        return exported(product(imported(a), imported(b), None, None, alpha, beta, DEFAULTS), a)

    def made(number: float, dtype: str) -> Tensor:
        return constant(imported(a.data if isinstance(a, Quantized) else a).device, number, dtype)

    left, right, target, further, options = request.read(a, b, out, keywords, made)
    if options.conjugate is not None and options.kernel is None:  # as a view, of which autograd knows
        names = conjugated(options.conjugate)
        left, right = left.conj() if "a" in names else left, right.conj() if "b" in names else right
        options = options._replace(conjugate=None)
    if unseen(left, right, c, target, bias, *further.values()):
        result = eager.multiply(left, right, c, bias, alpha, beta, options, target, further=further)
        return result if out is None else out
    given = {name: each for name, each in zip(_PLAIN, (left, right, c, target, bias), strict=True) if each is not None}
    given.update(further)
    tensors = all(isinstance(each, Tensor) for each in given.values())
    result = (_product if tensors else _foreign)(given, alpha, beta, options)
    return result if out is None else out


def listed(products: list[dict[str, Any]]) -> list[Any]:
    """Addresses come from the host, so a graph, like autograd, gets one product after another."""
    results = eager_lists.repeat(products)
    return _listed(products) if results is None else results


def _listed(products: list[dict[str, Any]]) -> list[Any]:
    arguments = [each for keywords in products for each in (*keywords.values(), *(keywords.get("inputs") or ()))]
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if tensors and (watched(*tensors) or transformed()):
        if products[0].get("out") is not None:
            raise RequestError("under tracing or a transform, lists of products take no out")
        return [matmul(**each) for each in products]
    library = arrays(products[0]["a"], products[0].get("device"))
    apart = recorded(tensors)
    if apart and products[0].get("out") is not None:
        raise RequestError("out= has no derivative, and an operand requires one: drop out=, or use torch.no_grad()")
    apart = (
        apart
        or C._is_any_autocast_enabled()
        or any(hasattr(x, "__dlpack__") > isinstance(x, Tensor) for x in arguments)
    )
    apart = apart or (library.place.type == "cuda" and torch.cuda.is_current_stream_capturing())
    C._increment_version([each["out"] for each in products if isinstance(each.get("out"), Tensor)])
    results = lists.matmul(library, products, matmul, not apart)
    if apart or products[0].get("out") is not None:
        return results
    return [each.data if isinstance(each, Tensor) else each for each in results]  # no views: each has its own version
