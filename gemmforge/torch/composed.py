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
from gemmforge.torch import fused, op
from gemmforge.torch.fused import Tensors


def product(given: Tensors, alpha: float, beta: float, options: Options) -> Any:
    """One fused kernel, unless a derivative is wanted or a compiler has to see what a function reads."""
    if "d" not in given and (torch.compiler.is_compiling() or op.C._is_any_autocast_enabled()):
        given = {**given, "a": op.cast(given["a"]), "b": op.cast(given["b"])}
    derived = op.transformed() or (torch.is_grad_enabled() and any(each.requires_grad for each in given.values()))
    hidden = options.epilogue is not None and op.watched(*given.values()) and not fused.spelled_function(given, options)
    if not (derived or hidden):
        return fused.run(given, alpha, beta, options)
    if options.kernel is not None:
        raise RequestError("a saved kernel's epilogue, groups and scales have no derivative: use torch.no_grad()")
    if not op.watched(*given.values()):
        _check(given, options)
    floats = fused.result_types(given, options).floats
    if floats is not None and "d" not in given:
        return _in_steps(given, alpha, beta, options, *floats)
    if derived:
        what = "out=" if "d" in given else "a quantized or packed result, or a further output,"
        raise RequestError(f"{what} has no derivative, and an operand requires one: drop it, or use torch.no_grad()")
    return fused.run(given, alpha, beta, options)


def _in_steps(
    given: Tensors, alpha: float, beta: float, options: Options, result: torch.dtype, scale: torch.dtype
) -> Tensor:
    grouped, quantized = "offsets" in given, any(options.codes)
    addends = ("c" in given and beta != 0) or "bias" in given
    inside = not (grouped or quantized)  # whether the plain operator adds them
    # bf16 has f32's range, so a lone activation may follow the rounding, as it does in torch.
    lone = result is torch.bfloat16 and not options._replace(activation=None).fused
    exact = (options.fused and not lone) or "row_scale" in given or (addends and not inside)
    linear = Options(scale if exact else result, *options[1:7])
    c, bias = given.get("c") if beta != 0 else None, given.get("bias")
    written, row_scale = None, given.get("row_scale")
    if options.gate and c is not None:
        raise RequestError("a gated product has no c: pass it in `inputs`, and add it in the epilogue")
    if grouped:
        value, source, group = _routed(given, alpha, linear._replace(codes=options.codes))
        written, bias = (source >= 0)[:, None], bias if bias is None or bias.dim() == 1 else bias[group]
        row_scale = None if row_scale is None else row_scale[source.clamp(min=0), None]
    elif quantized:
        value = _quantized(given, alpha, linear._replace(codes=options.codes))
    else:
        value = op.product(given["a"], given["b"], c, bias, alpha, beta, linear)
        c = bias = None
    value = value if c is None else value + beta * c.to(value.dtype)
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


def _quantized(given: Tensors, alpha: float, options: Options) -> Tensor:
    own = {name: each for name, each in given.items() if name == "offsets" or name.partition("_")[0] in ("a", "b")}
    own |= {"gather": given["gather"]} if "gather" in given else {}
    if op.transformed() or (torch.is_grad_enabled() and any(each.requires_grad for each in own.values())):
        raise RequestError(
            "a product with a Quantized operand has no derivative for a or b: use torch.no_grad(), or dequantize() it"
        )
    return fused.run(own, alpha, 0.0, options)  # type: ignore[no-any-return]


def _ends(offsets: Tensor, m: int) -> Tensor:
    return offsets.long().clamp(0, m).cummax(0).values


def _routed(given: Tensors, alpha: float, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of the result: its product, that product's row or else -1, and its group."""
    a, experts, offsets = given["a"], given["b"], given["offsets"]
    if any(options.codes):
        value = _quantized(given, alpha, options)
    else:
        if "gather" in given:
            rows = given["gather"].long()
            inside = (rows >= 0) & (rows < a.shape[0])
            a = torch.where(inside[:, None], a[torch.where(inside, rows, 0)], 0)
        value = _Grouped.apply(a, experts, offsets, alpha, options)  # type: ignore[no-untyped-call]
    m, groups = value.shape[0], offsets.shape[0]
    ends, rows = _ends(offsets, m), torch.arange(m, device=a.device)
    group = torch.searchsorted(ends, rows, right=True)
    source = torch.where(group < groups, rows, -1)
    if "scatter" in given:
        goal = given["scatter"].long()
        goal = torch.where((goal >= 0) & (goal < m) & (source >= 0), goal, m)
        source = rows.new_full((m + 1,), -1).scatter(0, goal, source)[:m]
        value, group = value[source.clamp(min=0)], group[source.clamp(min=0)]
    return value, source, group.clamp(max=groups - 1)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, options: Options) -> Any:
        return fused.run({"a": a, "b": experts, "offsets": offsets}, alpha, 0.0, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.alpha, ctx.options = inputs[3], op.gradient_options(inputs[4])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, experts, offsets), alpha = ctx.saved_tensors, ctx.alpha.conjugate() if gradient.is_complex() else ctx.alpha
        options, along_a, along_experts = ctx.options, None, None
        gradient = gradient if gradient.is_complex() else gradient.to(op.gradient_type(a.dtype, experts.dtype))
        if ctx.needs_input_grad[0]:
            along_a = _Grouped.apply(gradient, experts.mT.conj(), offsets, alpha, options)  # type: ignore[no-untyped-call]
        if ctx.needs_input_grad[1]:
            along_experts = _by_group(a.conj(), gradient, offsets, alpha, options).to(experts.dtype)
        return along_a, along_experts, None, None, None


def _by_group(left: Tensor, right: Tensor, offsets: Tensor, alpha: float, options: Options) -> Tensor:
    """left.T @ right over each group's rows, without reading the offsets on the host.

    Each group is cut into pieces of the groups' mean size, of which there are at most twice as many as groups. They
    are padded with zeros and multiplied as one batch, and each group's are then added up.
    """
    m, groups = left.shape[0], offsets.shape[0]
    wide = torch.promote_types(right.dtype, torch.float32)
    total = left.new_zeros((groups, left.shape[1], right.shape[1]), dtype=wide)
    if m == 0 or groups == 0:
        return total
    size, ends = (m + groups - 1) // groups, _ends(offsets, m)
    starts = torch.nn.functional.pad(ends[:-1], (1, 0))
    counts = (ends - starts + size - 1) // size
    pieces, after = torch.arange(2 * groups - 1, device=left.device), counts.cumsum(0)
    group = torch.searchsorted(after, pieces, right=True).clamp(max=groups - 1)
    first = starts[group] + (pieces - (after - counts)[group]) * size
    rows = first[:, None] + torch.arange(size, device=left.device)
    inside, rows = (rows < ends[group, None])[..., None], rows.clamp(max=m - 1)
    left, right = torch.where(inside, left[rows], 0), torch.where(inside, right[rows], 0)
    sums = op.product(left.mT, right, None, None, alpha, 0.0, options._replace(out_dtype=wide))
    return total.index_put((group,), sums, accumulate=True)
