"""`prepack`: an operand as kernels read it fastest, so that no call has to copy it."""

import math
from typing import Any

import numpy as np

from gemmforge import registry
from gemmforge.arguments import explained
from gemmforge.core import types
from gemmforge.core.packed import unpack
from gemmforge.core.problem import LINE
from gemmforge.core.scaling import MX_SCALING
from gemmforge.core.types import E4M3, E4M3FNUZ, F32, U8
from gemmforge.errors import RequestError
from gemmforge.quantized.arrays import beside, checked, is_tensor, on_host, sealed, viewed
from gemmforge.quantized.matrix import Quantized


@explained
def prepack(x: Any, operand: str = "b", *, arch: str | None = None, gate: str | None = None, sums: bool = False) -> Any:
    """The same matrix, or stack, with k contiguous and every row starting on a cache line. It works on any chip.

    Args:
        operand: `"b"` for k × n, or `"a"` for m × k. A `Quantized` knows its own k.
        arch: by default that of the tensor's GPU. If it multiplies e4m3 only as fnuz, such codes are converted. If it
            multiplies MX formats, B's scales are kept a second time, in the order in which it reads them.
        gate: as `matmul` will be given it. Interleaved pairs want their scales row by row.
        sums: keeps the sums of integer codes, which products with zero points on the other operand need.
    """
    if operand not in ("a", "b"):
        raise RequestError(f"operand is a or b, not {operand!r}")
    if gate not in (None, "interleaved", "halves"):
        raise RequestError(f"gate is 'interleaved' or 'halves', not {gate!r}")
    if not isinstance(sums, int | np.bool_):
        raise RequestError(f"sums is True or False, not a {type(sums).__name__}")
    if arch is not None:
        registry.target(arch)
    if not isinstance(x, Quantized):
        if checked("x", x).ndim < 2:
            raise RequestError(f"prepack takes a matrix, or a stack of them, and x has shape {tuple(x.shape)}")
        rows, kind = x.swapaxes(-1, -2) if operand == "b" else x, types.dtype(x.dtype)
        if sums and not kind.integer:
            raise RequestError(f"sums are of integer codes, and x is {kind}")
        if not (sums or kind.packing > 1 or (kind == E4M3 and _only_fnuz(_arch(arch, x)))):
            return _lined(rows).swapaxes(-1, -2) if operand == "b" else _lined(rows)
        x = Quantized(kind, rows).replace(transposed=operand == "b")
    arch, scaling = _arch(arch, x.data), x.scaling
    if x.dtype == E4M3 and _only_fnuz(arch):
        x = _as_fnuz(x)
    if sums:
        x = x.replace(sums=_sums(x))
    # A step along k reads one scale of each row. But an MX instruction reads several, and its checkpoints interleave.
    mx = scaling is not None and (scaling.block, scaling.parts) == (MX_SCALING.block, MX_SCALING.parts)
    upright = x.block[0] == 1 and x.block[1] > 1 and not mx and gate != "interleaved"
    worded = mx and operand == "b" and gate != "interleaved" and arch is not None and takes_words(arch, x.dtype)

    def dense(array: Any) -> Any:
        if array is None:
            return None
        turned = array.swapaxes(-1, -2) if upright else array
        turned = turned.contiguous() if is_tensor(array) else np.ascontiguousarray(turned)
        return turned.swapaxes(-1, -2) if upright else turned

    return x.replace(
        data=_lined(x.data, x.dtype.bytes(x.dtype.packing)),
        scale=sealed(dense(x.scale)) if worded else dense(x.scale),
        zero_point=dense(x.zero_point),
        words=beside(in_words(on_host(x.scale)), x.data) if worded else None,
    )


def takes_words(arch: str, codes: types.DType) -> bool:
    """Whether it has an instruction that takes such codes with their MX scales."""
    atoms = registry.target(arch).atoms
    return any(atom.scale_block and not atom.float_scales and codes in atom.types for atom in atoms)


def in_words(scales: np.ndarray) -> np.ndarray:
    """MX scales of rows × blocks, as `core.scaling` describes `b_words`."""
    blocks = scales.shape[-1]
    filled = scales.view(np.uint8).take(np.minimum(np.arange(blocks + -blocks % 4), blocks - 1), -1)
    return np.ascontiguousarray(np.ascontiguousarray(filled).view(np.int32).swapaxes(-1, -2))


def _lined(rows: Any, group: int = 1) -> Any:
    """A copy with rows of whole lines. They are also whole `group`s of bytes, for 6-bit codes."""
    line, (*outer, width) = LINE // rows.itemsize, rows.shape
    pitch = width + -width % (line * group)
    size = math.prod(outer) * pitch
    flat: Any = rows.new_zeros(size + line) if is_tensor(rows) else np.zeros(size + line, rows.dtype.newbyteorder("="))
    start = -(flat.data_ptr() if is_tensor(rows) else flat.ctypes.data) % LINE // rows.itemsize
    copy = flat[start : start + size].reshape(*outer, pitch)[..., :width]
    copy[...] = rows.detach() if is_tensor(rows) else rows
    return copy


def _arch(arch: str | None, array: Any) -> str | None:
    if arch is None and is_tensor(array) and array.is_cuda:
        import torch

        return registry.device(f"{'hip' if torch.version.hip else 'cuda'}:{array.device.index}").arch
    return arch


def _only_fnuz(arch: str | None) -> bool:
    native = {atom.types[0] for atom in registry.target(arch).atoms} if arch else set()
    return E4M3FNUZ in native and E4M3 not in native


def _as_fnuz(x: Quantized) -> Quantized:
    """Each code means half as much there, but for -0 and NaN; so the scales double, unless one would overflow."""
    old = np.ones((*x.data.shape[:-2], 1, 1), F32.numpy) if x.scale is None else on_host(x.scale)
    kind = types.E8M0.numpy if old.dtype == np.uint8 else old.dtype
    with np.errstate(over="ignore"):
        doubled = old.view(kind).astype(np.float64) * 2
        scale = doubled.astype(np.float32).astype(kind)
    if x.zero_point is not None or not np.array_equal(scale.astype(np.float64), doubled, equal_nan=True):
        return x
    table = np.arange(256, dtype=np.uint8)
    table[[0x80, 0x7F, 0xFF]] = 0, 0x80, 0x80
    data = viewed(beside(table[on_host(viewed(x.data, U8))], x.data), E4M3FNUZ)
    block = (0, 0) if x.scale is None else x.block
    return x.replace(dtype=E4M3FNUZ, data=data, scale=beside(scale.view(old.dtype), x.data), block=block)


def _sums(x: Quantized) -> Any:
    if not x.dtype.integer:
        raise RequestError(f"sums are of integer codes, and these are {x.dtype}")
    values = unpack(on_host(x.data), x.dtype, x.k).view(x.dtype.numpy).astype(np.int16)
    if not (x.block[1] and x.k):
        return beside(values.sum(-1, np.int32, keepdims=True)[..., : int(not x.block[1])], x.data)
    return beside(np.add.reduceat(values, np.arange(0, x.k, x.block[1]), -1, np.int32), x.data)
