"""The bare product of groups of rows with its derivatives, and the operator `gemmforge::grouped` for it."""

from typing import Any

import torch
from torch import Tensor

from gemmforge.runtime.request import Options
from gemmforge.torch import dispatcher, eager, op


def product(a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, options: Options) -> Any:
    """Only what has to see it gets the operator, which takes no `Device` or `Strategy`."""
    if dispatcher.watched(a, experts, offsets) or dispatcher.transformed() or op.stacked(a):
        return _operator(a, experts, offsets, alpha, *op.texts(options))
    with torch.no_grad():
        result = _multiply(a, experts, offsets, alpha, options)
    return _Derivatives.of(result, a, experts, offsets, alpha, options)


def _multiply(a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, options: Options) -> Any:
    return eager.multiply(a, experts, None, None, alpha, 0.0, options, further={"offsets": offsets})


def _compute(a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, *rest: Any) -> Any:
    return _multiply(a, experts, offsets, alpha, Options(*rest))


def _describe(a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, *rest: Any) -> Tensor:
    return op.describe(a, experts.new_empty(experts.shape[1:]), None, None, alpha, 0.0, *rest)


def _differentiable(a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, *rest: Any) -> Any:
    result = dispatcher.below(_operator, a, experts, offsets, alpha, *rest)
    return _Derivatives.of(result, a, experts, offsets, alpha, Options(*rest))


_operator = dispatcher.define(
    f"grouped(Tensor a, Tensor experts, Tensor offsets, float alpha, {op.OPTIONS}) -> Tensor", _compute, _describe
)
dispatcher.serve(_operator, _differentiable, "Autograd")


class _Derivatives(dispatcher.Derivatives):
    @staticmethod
    def remember(ctx: Any, a: Tensor, experts: Tensor, offsets: Tensor, alpha: float, options: Options) -> None:
        needed, ctx.types = ctx.needs_input_grad, (a.dtype, experts.dtype)
        ctx.save_for_backward(a if needed[1] else None, experts if needed[0] else None, offsets)
        ctx.save_for_forward(a, experts)
        ctx.offsets, ctx.alpha, ctx.options = offsets, alpha, options

    @staticmethod
    def tangent(ctx: Any, a: Tensor, experts: Tensor, along_a: Tensor, along_experts: Tensor, *_: Any) -> Any:
        rest = ctx.offsets, ctx.alpha, ctx.options
        return product(along_a, experts, *rest) + product(a, along_experts, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, experts, offsets), alpha = ctx.saved_tensors, ctx.alpha.conjugate() if gradient.is_complex() else ctx.alpha
        options, along_a, along_experts = op.gradient_options(ctx.options), None, None
        gradient = gradient if gradient.is_complex() else gradient.to(op.gradient_type(*ctx.types))
        if ctx.needs_input_grad[0]:
            along_a = product(gradient, experts.mT.conj(), offsets, alpha, options)
        if ctx.needs_input_grad[1]:
            along_experts = _by_group(a.conj(), gradient, offsets, alpha, options).to(ctx.types[1])
        return along_a, along_experts, None, None, None, None


def ends_of(offsets: Tensor, m: int) -> Tensor:
    return offsets.long().clamp(0, m).cummax(0).values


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
    size, ends = (m + groups - 1) // groups, ends_of(offsets, m)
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
