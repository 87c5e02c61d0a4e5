"""The layouts of quantized checkpoints, turned into the arguments of `Quantized`. Leading dimensions are a stack."""

from typing import Any

import numpy as np

from gemmforge.core.expr import next_power_of_two
from gemmforge.core.packed import pack
from gemmforge.core.types import U4, U8
from gemmforge.errors import RequestError
from gemmforge.quantized.arrays import beside, checked, on_host

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight neighbouring columns in their word (AutoAWQ, packing_utils.py)


def awq(qweight: Any, qzeros: Any, scales: Any, group_size: int | None) -> dict[str, Any]:
    """Words of k × n / 8 and groups × n / 8, and scales of groups × n."""
    words, zeros, scale = _read(qweight, qzeros, scales)
    n = scale.shape[-1]
    if (words.shape[-1] * 8, zeros.shape[-1] * 8) != (n, n):
        raise RequestError(
            f"qweight {words.shape}, qzeros {zeros.shape} and scales {scale.shape} are not AWQ's 4-bit GEMM layout: "
            "k × n/8, groups × n/8 and groups × n"
        )
    codes, zero = (_fields(each, 4, _AWQ_PLACES).swapaxes(-1, -2) for each in (words, zeros))
    k, groups = codes.shape[-1], max(scale.shape[-2], 1)
    group_size = group_size or (None if k % groups else k // groups)  # AutoAWQ makes only whole groups
    return _arguments(qweight, 4, codes, scale, zero, _group(group_size, k, groups))


def gptq(qweight: Any, qzeros: Any, scales: Any, g_idx: Any, group_size: int | None, version: str) -> dict[str, Any]:
    """Words of k × bits / 32 × n and groups × n × bits / 32, scales of groups × n, and each column's group."""
    if version not in ("gptq", "gptq_v2"):
        raise RequestError(f"checkpoint_format is gptq or gptq_v2, not {version!r}")
    words, zeros, scale = _read(qweight, qzeros, scales)
    groups, n = scale.shape[-2:]
    bits = zeros.shape[-1] * 32 / max(n, 1)
    if words.shape[-1] != n or bits not in (2, 4, 8):
        raise RequestError(
            f"qweight {words.shape}, qzeros {zeros.shape} and scales {scale.shape} are not GPTQ's layout for 2, 4 or 8 "
            "bits: k·bits/32 × n, groups × n·bits/32 and groups × n"
        )
    width = int(bits)
    codes, zero = _fields(words.swapaxes(-1, -2), width), _fields(zeros, width).swapaxes(-1, -2)
    # The first format stores each zero point less one, within its field (AutoGPTQ's `pack`).
    zero = zero + np.uint8(version == "gptq") & (1 << width) - 1
    k = codes.shape[-1]
    if g_idx is None or not (index := on_host(checked("g_idx", g_idx))).size:
        return _arguments(qweight, width, codes, scale, zero, _group(group_size, k, groups))
    if index.shape not in ((k,), (*codes.shape[:-2], k)) or index.dtype.kind not in "iu":
        raise RequestError(f"g_idx is {k} integers, one for each input, not {index.dtype} of shape {index.shape}")
    group = _group(group_size or max(int((index == 0).sum(-1).max()), 1), k, groups)
    order = np.argsort(index, kind="stable")
    if (np.take_along_axis(index, order, -1) != np.arange(k) // (group or k)).any():
        raise RequestError(f"g_idx does not put {group or k} inputs into each of {groups} groups")
    if (order == np.arange(k)).all():
        return _arguments(qweight, width, codes, scale, zero, group)
    codes = codes[..., order] if order.ndim == 1 else np.take_along_axis(codes, order[..., None, :], -1)
    return _arguments(qweight, width, codes, scale, zero, group) | {"order": beside(order.astype(np.int32), qweight)}


def gpt_oss(blocks: Any, scales: Any) -> dict[str, Any]:
    shape, expected = tuple(checked("blocks", blocks).shape), (*checked("scales", scales).shape, 16)
    if shape != expected or len(shape) < 3:
        raise RequestError(f"blocks has 16 bytes for each scale, so shape {expected} and not {shape}")
    return {"dtype": "mxfp4", "data": blocks.reshape(*shape[:-2], shape[-2] * 16), "scale": scales}


def _read(qweight: Any, qzeros: Any, scales: Any) -> list[np.ndarray]:
    arrays = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    words, zeros, scale = found = [on_host(checked(*each)) for each in arrays.items()]
    if any(each.dtype not in (np.int32, np.uint32) for each in (words, zeros)):
        raise RequestError(f"qweight and qzeros are int32, not {words.dtype} and {zeros.dtype}; scales come third")
    if min(each.ndim for each in found) < 2 or zeros.shape[:-1] != scale.shape[:-1]:
        raise RequestError(f"qzeros {zeros.shape} and scales {scale.shape} are matrices with a row for each group")
    return found


def _fields(words: np.ndarray, bits: int, places: tuple[int, ...] | None = None) -> np.ndarray:
    """Each word's fields side by side, from the lowest or from these places."""
    fields = np.empty((*words.shape[:-1], words.shape[-1] * 32 // bits), np.uint8)
    for column, place in enumerate(places or range(32 // bits)):
        fields[..., column :: 32 // bits] = words >> place * bits & (1 << bits) - 1
    return fields


def _group(size: int | None, k: int, groups: int) -> int | None:
    """Checkpoints' groups divide k, or are a power of two."""
    if not (size is None or hasattr(size, "__index__")):
        raise RequestError(f"group_size is a whole number, or -1 for one group, not {size!r}")
    if size is None and groups > 1:
        sizes = {each for each in (k // groups, next_power_of_two(-(-k // groups))) if each and -(-k // each) == groups}
        if len(sizes) != 1:
            raise RequestError(f"{groups} groups of {k} inputs do not say how large one is: give group_size")
        (size,) = sizes
    size = None if size == -1 else size
    if (size is not None and size < 1) or (-(-k // size) if size else 1) != groups:
        raise RequestError(f"{k} inputs do not make {groups} groups of {size or k}: give the checkpoint's group_size")
    return size


def _arguments(
    like: Any, bits: int, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray, group: int | None
) -> dict[str, Any]:
    kind = U8 if bits == 8 else U4
    arrays = {"data": pack(codes, kind), "scale": scale, "zero_point": zero.swapaxes(-1, -2)}
    placed = {name: beside(np.array(each, order="C"), like) for name, each in arrays.items()}
    placed |= {name: placed[name].swapaxes(-1, -2) for name in ("scale", "zero_point")}  # kernels read them best so
    return placed | {"dtype": kind, "shape": codes.shape, "block": (1, group)}
