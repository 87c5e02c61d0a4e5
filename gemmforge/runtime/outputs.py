"""What a call writes beside plain numbers: codes with their scales, the largest magnitude, and the operands' sums."""

from collections.abc import Collection
from typing import Any

from gemmforge.core.packed import packed_width
from gemmforge.core.problem import LINE
from gemmforge.core.scaling import WHOLE, Scaling
from gemmforge.core.types import E8M0, U8, DType, dtype
from gemmforge.quantized import Quantized
from gemmforge.quantized import options as scale_options
from gemmforge.quantized.arrays import broadcast
from gemmforge.runtime.request import Codes, Options
from gemmforge.runtime.views import View

ARRAYS = frozenset({"d_scale", "d_zero", "seed", "amax", "a_total", "b_total"})
RESULT = ("d", "d_scale", "d_zero")
_BLANK = object.__new__(Quantized)  # `replace` checks nothing, so it is quick, and torch.compile traces it


def written(names: Collection[str], options: Options) -> list[str]:
    """Of the arrays that a caller gives. Scales are written only as part of a `Quantized` out."""
    results = RESULT if options.codes[2] else RESULT[:1]
    return [name for name in (*results, "amax", "a_total", "b_total") if name in names]


def computed(d: DType, options: Options) -> Scaling | None:
    """The scales that `out_dtype` and `out_block` ask for."""
    return scale_options.computed(options.out_dtype if isinstance(options.out_dtype, str) else d, options.out_block)


def fresh(shape: tuple[Any, ...], d: DType, scaling: Scaling | None, packed: bool) -> dict[str, View]:
    """The arrays of a new result, for sizes that may be symbols."""
    stored, row = (U8, (packed_width(shape[-1], d),)) if d.packing > 1 else (d, shape[-1:])
    unit = max(stored.aligned(LINE), d.bytes(d.aligned(LINE)) * (d.packing > 1))
    pitch = tuple((each + unit - 1) // unit * unit for each in row) if packed else row
    found = {"d": View.dense((*shape[:-1], *pitch), stored, "r")._replace(shape=(*shape[:-1], *row))}
    for end, kind in scaling.parts.items() if scaling else ():
        assert scaling
        extents = (*shape[:-2], *scaling.extents(*shape[-2:]))
        found[f"d_{end}"] = View.dense(extents, U8 if kind == E8M0 else kind, scaling.layout)
    return found


def quantized(codes: Codes, data: Any, scale: Any = None, zero: Any = None) -> Quantized:
    block = codes.block
    if block == (WHOLE, WHOLE):  # they may be `out_scale` and `out_zero_point`, which broadcast to the result
        shapes = [(1, 1, *each.shape)[-2:] for each in (scale, zero) if each is not None]
        rows, columns = (any(shape[axis] != 1 for shape in shapes) for axis in (0, 1))
        block, extents = (int(rows), int(columns)), (data.shape[-2] if rows else 1, codes.k if columns else 1)
        scale, zero = (None if x is None else broadcast(x, (*data.shape[:-2], *extents)) for x in (scale, zero))
    fields = {"dtype": dtype(codes.dtype), "block": block, "k": codes.k, "transposed": codes.transposed}
    return _BLANK.replace(data=data, scale=scale, zero_point=zero, order=None, sums=None, **fields)


def arrays(result: Any) -> list[Any]:
    parts = (result.data, result.scale, result.zero_point) if isinstance(result, Quantized) else (result,)
    return [each for each in parts if each is not None]
