"""The same calls in steps that torch can differentiate and trace: our product, and then torch's own operations."""

from typing import Any

import torch
from torch import Tensor

from gemmforge.core.epilogue import compose
from gemmforge.core.types import F32
from gemmforge.errors import RequestError
from gemmforge.quantized.matrix import block_sides
from gemmforge.runtime import recording
from gemmforge.runtime.geometry import Geometry
from gemmforge.runtime.request import Options, inputs
from gemmforge.torch import dispatcher, fused, grouped, op
from gemmforge.torch.dispatcher import recorded, transformed, watched
from gemmforge.torch.fused import Tensors

_QUANTIZED = "a product with a Quantized operand has no derivative for a or b: use torch.no_grad(), or dequantize() it"


def product(given: Tensors, alpha: float, beta: float, options: Options) -> Any:
    """One fused kernel, unless a derivative is wanted or a compiler has to see what a function reads."""
    if "d" not in given and (torch.compiler.is_compiling() or dispatcher.C._is_any_autocast_enabled()):
        given = {**given, "a": op.cast(given["a"]), "b": op.cast(given["b"])}
    hidden = options.epilogue is not None and watched(*given.values()) and not fused.spelled_function(given, options)
    derived = recorded(given.values())
    if not (derived or hidden or transformed()):
        return fused.run(given, alpha, beta, options)
    if options.kernel is not None:
        raise RequestError("a saved kernel's epilogue, groups and scales have no derivative: use torch.no_grad()")
    if not watched(*given.values()):
        _check(given, options)
    if floats := _floats(given, options, derived):
        return _in_steps(given, alpha, beta, options, *floats)
    return fused.run(given, alpha, beta, options)


def _differentiable(arrays: list[Tensor], names: str, alpha: float, beta: float, *spelled: Any) -> Any:
    """A graph may hold the fused operator, and be differentiated later."""
    if dispatcher.unseen(*arrays):
        return fused.compute(arrays, names, alpha, beta, *spelled)
    if not dispatcher.derived(arrays):
        return dispatcher.below(fused.operator, arrays, names, alpha, beta, *spelled)
    given, options = dict(zip(names.split(), arrays, strict=True)), fused.read(*spelled)
    floats = _floats(given, options, True)
    if options.epilogue is not None:
        raise RequestError("this function was traced without a derivative: use torch.no_grad(), or trace it with one")
    if any(options.codes) and dispatcher.derived([*_operands(given).values()]):
        raise RequestError(_QUANTIZED)
    return [_in_steps(given, alpha, beta, options, *floats)]


dispatcher.serve(fused.operator, _differentiable, "Autograd")


def _floats(given: Tensors, options: Options, derived: bool) -> Any:
    """The types for `_in_steps`, or None for a call that it cannot make."""
    floats = None if "d" in given else fused.result_types(given, options).floats
    if derived and floats is None:
        what = "out=" if "d" in given else "a quantized or packed result, or a further output,"
        raise RequestError(f"{what} has no derivative, and an operand requires one: drop it, or use torch.no_grad()")
    return floats


def _in_steps(
    given: Tensors, alpha: float, beta: float, options: Options, result: torch.dtype, scale: torch.dtype
) -> Tensor:
    routed, quantized = "offsets" in given, any(options.codes)
    addends = ("c" in given and beta != 0) or "bias" in given
    inside = not (routed or quantized)  # whether the plain operator adds them
    # bf16 has f32's range, so a lone activation may follow the rounding, as it does in torch.
    lone = result is torch.bfloat16 and not options._replace(activation=None).fused
    exact = (options.fused and not lone) or "row_scale" in given or (addends and not inside)
    linear = Options(scale if exact else result, *options[1:7])
    c, bias = given.get("c") if beta != 0 else None, given.get("bias")
    written, row_scale = None, given.get("row_scale")
    if options.gate and c is not None:
        raise RequestError("a gated product has no c: pass it in `inputs`, and add it in the epilogue")
    if routed:
        value, source, group = _routed(given, alpha, linear._replace(codes=options.codes))
        _require(given, "bias", (given["offsets"].shape[0], value.shape[1]), value.shape[1:])
        written = (source >= 0)[:, None]
        if bias is not None and bias.dim() > 1:
            bias = _rows(bias.to(value.dtype), group)  # widened first: its gradient is summed in the indexed type
        row_scale = None if row_scale is None else row_scale[source.clamp(min=0), None]
    elif quantized:
        value = _quantized(given, alpha, linear._replace(codes=options.codes))
        _require(given, "bias", value.shape[-1:] if given["b"].dim() > 1 else (1,))
    else:
        value = op.product(given["a"], given["b"], c, bias, alpha, beta, linear)
        c = bias = None
    value = value if c is None else value + beta * c.to(value.dtype).expand_as(value)
    value = value if bias is None else value + (bias if given["b"].dim() > 1 else bias[0]).to(value.dtype)

    values = [value]
    if options.gate:
        halves = options.gate == "halves"
        values = list(torch.unflatten(value, -1, (2, -1) if halves else (-1, 2)).unbind(-2 if halves else -1))
    if options.triangle:
        everywhere = torch.ones(values[0].shape[-2:], dtype=torch.bool, device=value.device)
        written = everywhere.tril() if options.triangle == "lower" else everywhere.triu()
    for each in (given[name].to(scale) for name in inputs(given)):
        values.append(each[source.clamp(min=0)] if "scatter" in given and each.dim() == 2 and len(each) > 1 else each)
    if written is not None and options.fused:  # a NaN where nothing is written must reach no gradient
        values = [torch.where(written, each, 0) for each in values]
    for each in values[1:]:
        each.expand_as(values[0])  # raises if it would make the result larger
    value = compose(options.activation, options.epilogue, options.clamp, bool(options.gate))(*values)
    if not isinstance(value, Tensor) or value.shape != values[0].shape:
        value = value + torch.zeros_like(values[0])
    if written is not None:
        value = torch.where(written, value, 0)
        value = value if row_scale is None else value * torch.where(written, row_scale, 0)
    return value.to(result)


def _check(given: Tensors, options: Options) -> None:
    """What the fused kernel would refuse is refused here too."""
    Geometry.of(fused.views(given, options), options)
    if options.triangle not in (None, "lower", "upper") or (options.triangle and "offsets" in given):
        raise RequestError(f"triangle is lower or upper, in a product without groups; not {options.triangle!r}")
    if options.out_block is not None:
        block_sides(options.out_block, 1, 1)
    recording.recorded(options, F32, len(inputs(given)))


def _require(given: Tensors, name: str, *shapes: Any) -> None:
    """For sizes that may be symbols, which `_check` cannot take, and on which torch's steps would go on silently."""
    if name in given and not any(tuple(given[name].shape) == tuple(each) for each in shapes):
        raise RequestError(f"{name} has shape {tuple(given[name].shape)}, and needs {tuple(shapes[0])}")


def _operands(given: Tensors) -> Tensors:
    """Of the product itself."""
    return {name: each for name, each in given.items() if name.partition("_")[0] in ("a", "b", "offsets", "gather")}


def _quantized(given: Tensors, alpha: float, options: Options) -> Tensor:
    if recorded((own := _operands(given)).values()):
        raise RequestError(_QUANTIZED)
    return fused.run(own, alpha, 0.0, options)  # type: ignore[no-any-return]


def _rows(matrix: Tensor, numbers: Tensor) -> Tensor:
    """Zeros for a number that is out of range."""
    count = matrix.shape[0]
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, 1))
    return padded[torch.where((numbers >= 0) & (numbers < count), numbers, count)]


def _routed(given: Tensors, alpha: float, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of the result: its product, that product's row or else -1, and its group."""
    a, experts, offsets = given["a"], given["b"], given["offsets"]
    if any(options.codes):
        value = _quantized(given, alpha, options)
    else:
        a = _rows(a, given["gather"].long()) if "gather" in given else a
        value = grouped.product(a, experts, offsets, alpha, options)
    m, groups = value.shape[0], offsets.shape[0]
    _require(given, "scatter", (m,))
    _require(given, "row_scale", (m,))
    ends, rows = grouped.ends_of(offsets, m), torch.arange(m, device=a.device)
    group = torch.searchsorted(ends, rows, right=True)
    source = torch.where(group < groups, rows, -1)
    if "scatter" in given:
        goal = given["scatter"].long()
        goal = torch.where((goal >= 0) & (goal < m) & (source >= 0), goal, m)
        source = rows.new_full((m + 1,), -1).scatter(0, goal, source)[:m]
        value, group = value[source.clamp(min=0)], group[source.clamp(min=0)]
    return value, source, group
