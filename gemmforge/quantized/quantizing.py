"""`quantize`: the same formulas on the host's arrays, or in a kernel."""

import math
import operator
from typing import Any

import numpy as np

from gemmforge.arguments import explained
from gemmforge.core import codes, types
from gemmforge.core.arrays import compute
from gemmforge.core.formula import Formula
from gemmforge.core.narrow import rounding
from gemmforge.core.narrow.sweep import code
from gemmforge.core.packed import pack
from gemmforge.core.scaling import Scaling, implied
from gemmforge.core.types import BF16, E8M0, F16, F32, I32, U8, DType
from gemmforge.errors import RequestError
from gemmforge.quantized import options
from gemmforge.quantized.arrays import beside, checked, is_tensor, on_host
from gemmforge.quantized.matrix import Block, Quantized, code_type

_CHUNK = 1 << 16  # elements that the host takes at a time, so that a formula's intermediate arrays stay in its cache
_VALUE, _FACTOR = (Formula("lane", (), name, F32) for name in ("value", "factor"))
_ABOVE, _BELOW, _ZERO, _LIMIT, _SEED, _ROW, _COLUMN = (
    Formula("lane", (), name, I32) for name in ("above", "below", "zero", "limit", "seed", "row", "column")
)


@explained
def quantize(
    x: Any, dtype: Any, block: Block | None = None, *, scale_dtype: Any = None, seed: Any = None, device: Any = None
) -> Quantized:
    """The nearest codes to a rows × k matrix of f32, bf16 or f16, or to a stack of them, with a scale for each block.

    A block's largest magnitude gets the largest code. Unsigned codes span its range instead, with a zero point; MX
    formats follow the OCP's rule. A block that holds NaN or an infinity gets the scale NaN.

    Args:
        block: (rows, k), with None for all of either. By default a row, or 1 × 32 for an MX format.
        scale_dtype: by default f32, but the type of `x` for groups of integers, which lets kernels expand them in it.
        seed: an integer, or an array of one i32, to round stochastically.
        device: runs the kernel there. By default a tensor on a GPU is quantized on it, and anything else by the host.
    """
    kind, held = code_type(dtype), types.dtype(checked("x", x).dtype)
    if x.ndim < 2 or held not in (F32, BF16, F16, types.F64):
        raise RequestError(f"x is a matrix of floats, or a stack of them, not {held} of shape {tuple(x.shape)}")
    if held == types.F64:
        x, held = x.float() if is_tensor(x) else x.astype(np.float32), F32
    size = (x.shape[-2], x.shape[-1])
    scaling = options.computed(dtype, block, F32, size) or options.computed(dtype, (1, None))
    assert scaling
    scale = held if kind.integer and scaling.block[1] else scaling.scale
    if (scale := scale if scale_dtype is None else types.dtype(scale_dtype)) != scaling.scale:
        if implied(dtype):
            raise RequestError(f"{dtype} has E8M0 scales; for scales of {scale}, name its codes: {kind}")
        scaling = options.computed(kind, scaling.block, scale or F32)
        assert scaling
    listed = isinstance(seed, np.ndarray) or is_tensor(seed)
    if seed is not None and not (listed and str(seed.dtype).endswith("int32") and math.prod(seed.shape) == 1):
        if listed or not hasattr(seed, "__index__"):
            raise RequestError(f"seed is an integer, or an array of one i32, not {seed!r}")
        seed = (operator.index(seed) + (1 << 31)) % (1 << 32) - (1 << 31)
    if 0 not in x.shape and (device is not None or (is_tensor(x) and x.device.type != "cpu")):
        from gemmforge.runtime.quantizing import run

        return run(x, kind, scaling, seed, device)
    found = by_host(on_host(x), kind, scaling, None if seed is None else on_host(seed).reshape(()))
    data, *parts = (beside(each, x) for each in found)
    return Quantized(kind, data, *parts, shape=tuple(x.shape), block=scaling.block)


def _evaluate(formula: Formula, leaves: dict[Formula, np.ndarray]) -> np.ndarray:
    return compute(formula, leaves.__getitem__)


def by_host(x: np.ndarray, dtype: DType, scaling: Scaling, seed: np.ndarray | None) -> list[np.ndarray]:
    """Codes, scales and any zero points."""
    (*stack, rows, k), count = x.shape, len(scaling.parts)
    matrices, extents = x.reshape(math.prod(stack), rows, k), scaling.extents(rows, k)
    height, width = (side or max(size, 1) for side, size in zip(scaling.block, (rows, k), strict=True))
    flat, step = matrices.reshape(len(matrices) * rows, k), max(_CHUNK // max(k, 1), 1)
    chunks = [slice(start, start + step) for start in range(0, len(flat) * (k > 0), step)]

    reached = np.zeros((count, len(flat), extents[1]), np.int32)
    for chunk in chunks:
        values = {_VALUE: flat[chunk].astype(np.float32)}
        for each, reach in zip(reached, rounding.reaches(_VALUE, scaling), strict=True):
            each[chunk] = np.maximum.reduceat(_evaluate(reach, values), np.arange(0, k, width), axis=1)
    furthest = np.zeros((count, len(matrices), *extents), np.int32)
    if rows:
        banded = reached.reshape(count, len(matrices), rows, extents[1])
        np.maximum(furthest, np.maximum.reduceat(banded, np.arange(0, rows, height), axis=2), out=furthest)
    fit, known = (
        rounding.fit([_ABOVE, _BELOW][:count], scaling, dtype),
        dict(zip((_ABOVE, _BELOW), furthest, strict=False)),
    )
    leaves = {_FACTOR: fit.factor, _ZERO: fit.zero, _LIMIT: fit.limit}
    fitted = {leaf: _evaluate(each, known) for leaf, each in leaves.items() if each is not None}

    random = None if seed is None else codes.noise(_SEED, _ROW, _COLUMN)
    zero, limit = (leaf if leaf in fitted else None for leaf in (_ZERO, _LIMIT))
    formula = code(rounding.rounded(_VALUE, dtype, _FACTOR, zero, random, limit), dtype)
    found, numbers, columns = np.empty(flat.shape, np.uint8), np.arange(len(flat)), np.arange(k, dtype=np.int32)
    for chunk in chunks:
        layer, row = np.divmod(numbers[chunk], rows)
        values = {leaf: each[layer, row // height].repeat(width, axis=1)[:, :k] for leaf, each in fitted.items()}
        values |= {
            _VALUE: flat[chunk].astype(np.float32),
            _ROW: numbers[chunk, None].astype(np.int32),
            _COLUMN: columns,
        }
        found[chunk] = _evaluate(formula, values if seed is None else values | {_SEED: seed.astype(np.int32)})

    assert scaling.scale
    stored = U8 if scaling.scale == E8M0 else scaling.scale
    parts = [_evaluate(fit.scale, known).astype(f"u{stored.size}").view(stored.numpy)]
    parts += [fitted[_ZERO].astype(np.uint8)] if scaling.zero else []
    parts = [each.reshape(*stack, *extents) for each in parts]
    if scaling.layout == "c":
        parts = [np.ascontiguousarray(each.swapaxes(-1, -2)).swapaxes(-1, -2) for each in parts]
    return [pack(found.reshape(x.shape), dtype), *parts]
