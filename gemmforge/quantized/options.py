"""Reads the keywords that describe scales."""

import re
from typing import Any

from gemmforge.core import types
from gemmforge.core.scaling import MX_SCALING, WHOLE, Scaling, implied
from gemmforge.core.types import E8M0, F32, U8, DType
from gemmforge.errors import RequestError
from gemmforge.quantized.matrix import Block, block_sides, code_type, mx_block

_NAMED = {"tensor": (WHOLE, WHOLE), "row": (1, WHOLE)}
HUGE = 1 << 31  # no matrix is as large, so such a side of a block is all of it


def computed(
    dtype: Any, block: Block | None, scale: DType = F32, size: tuple[int, int] = (HUGE, HUGE)
) -> Scaling | None:
    """The scales that are computed for codes of this type, if any are. Unsigned codes get zero points too."""
    if implied(dtype):
        mx_block(dtype, block)
        return MX_SCALING
    if block is None:
        return None
    kind, sides = code_type(dtype), block_sides(block, *size)
    if kind.integer and scale == E8M0:
        raise RequestError(f"E8M0 scales are computed for float codes, and not for {kind}")
    return Scaling(sides, scale, U8 if kind.name[0] == "u" else None, "c" if _upright(kind, sides, scale) else "r")


def _upright(codes: DType, block: tuple[int, int], scale: DType) -> bool:
    """Whether such scales are best column-major: where sums are promoted, a step along k reads one of every row."""
    return codes.bits == 8 and block == (1, 128) and scale == F32


def scalings(dtype: Any, scales: Any) -> tuple[Scaling | None, Scaling | None]:
    """For A and B, from their types' names and from one description or two, such as `1x128,128x128`.

    Each is a `Scaling`, None, or text: `none`, `tensor`, `row` or a block, then after colons the type of the scales,
    that of the zero points, and `c` for column-major ones. So `none,1x128:f16:u8` is AWQ's.
    """
    names, given = (_pair(each) for each in (dtype, scales))
    a, b = (_scaling(each) or implied(name) for name, each in zip(names, given, strict=True))
    for name, scaling in zip(names, (a, b), strict=True):
        if scaling and (implied(name) and (scaling.block, scaling.parts) != (MX_SCALING.block, MX_SCALING.parts)):
            raise RequestError(f"{name} has E8M0 scales on blocks of 1x32; for others, name its codes")
        if scaling and types.dtype(name).bits > 8:
            raise RequestError(f"only codes of 8 bits or fewer have scales: say none for {name}, as in none,1x128:f16")
        if scaling:
            code_type(name)
    return a, b


def _pair(given: Any) -> tuple[Any, Any]:
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, tuple | list) else [given]
    if len(parts) not in (1, 2):
        raise RequestError(f"{given!r} is one description, or two for A and B")
    return parts[0], parts[-1]


def _scaling(given: Any) -> Scaling | None:
    if given is None or isinstance(given, Scaling):
        return given
    block, *rest = (part.strip() for part in str(given).lower().split(":"))
    if block in ("", "none") and not rest:
        return None
    upright = rest[-1:] == ["c"]
    kinds = [None if name == "none" else types.dtype(name) for name in rest[: len(rest) - upright]]
    sides = re.fullmatch(r"(\d{1,9})[x×](\d{1,9})", block)
    if not (sides or block in _NAMED) or len(kinds) > 2:
        raise RequestError(f"scales are none, tensor, row or a block, as in 128x128 or 1x128:f16:u8, not {given!r}")
    scale, zero = (*kinds, *(F32, None)[len(kinds) :])
    return Scaling((int(sides[1]), int(sides[2])) if sides else _NAMED[block], scale, zero, "c" if upright else "r")
