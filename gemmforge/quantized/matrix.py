"""`Quantized`: codes with their scales and zero points."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import numpy as np

from gemmforge.arguments import explained
from gemmforge.core import types
from gemmforge.core.expr import next_power_of_two
from gemmforge.core.packed import pack, packed_width, unpack
from gemmforge.core.scaling import MX_BLOCK, WHOLE, Scaling, implied
from gemmforge.core.types import E8M0, F32, I8, I32, U8, DType
from gemmforge.errors import RequestError
from gemmforge.quantized import checkpoints
from gemmforge.quantized.arrays import beside, broadcast, checked, is_tensor, on_host, untouched, viewed

Block = Sequence[int | None]
_GROUPS = (1, 16, 32, 64, 128)  # sides of a block that stay what they are, even where one covers the matrix
_ARRAYS = ("data", "scale", "zero_point", "order", "sums", "words")


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class Quantized:
    """A rows × k matrix, or a stack of them, whose values are (code - zero_point) × scale. It shares its arrays.

    Args:
        dtype: of the codes, or an MX format, which implies E8M0 scales on blocks of 1 × 32.
        data: codes of that type, or their bytes: 4-bit ones two to a byte with the low half first, 6-bit ones four to
            three bytes likewise, each row in whole such groups.
        scale: one for each block, in an array of any strides: f32, bf16, f16, or E8M0 (which bytes are taken for).
        zero_point: a number, or one for each block: integers, one to an element, or floats.
        shape: (rows, k), after a stack's dimensions if you like. Needed where the last byte of a row is not full.
        block: (rows, k) that share a scale; None for all of either. Needed where the blocks do not divide the matrix.
        order: column j of all the above is column `order[j]` of the matrix.
        sums: of each row's integer codes, or rows × groups of them where scales or zero points vary along k. They
            save a pass when the other operand has integers with zero points.
    """

    dtype: DType
    data: Any
    scale: Any  # of ⌈rows / block[0]⌉ × ⌈k / block[1]⌉, as the zero points are; or None
    zero_point: Any
    order: Any
    sums: Any
    words: Any  # `prepack`'s copy of MX scales, as `core.scaling` describes `b_words`; or None
    block: tuple[int, int]
    k: int
    transposed: bool  # none of the other fields changes with this

    @explained
    def __init__(
        self,
        dtype: Any,
        data: Any,
        scale: Any = None,
        zero_point: Any = None,
        *,
        shape: Sequence[int] | None = None,
        block: Block | None = None,
        order: Any = None,
        sums: Any = None,
    ) -> None:
        kind = code_type(dtype)
        data, k = _codes(kind, checked("data", data), shape)
        stack, rows = tuple(data.shape[:-2]), data.shape[-2]
        scale, zero_point = _array("scale", scale, data), _array("zero_point", zero_point, data, kind)
        if implied(dtype):
            block = mx_block(dtype, block)
            if scale is None or _scale_type(scale) != E8M0 or zero_point is not None:
                raise RequestError(f"{dtype} has scales that are E8M0 bytes, and no zero points")
        scale, zero_point = (_matrix(each, stack, rows) for each in (scale, zero_point))
        sides = _inferred((scale, zero_point), rows, k) if block is None else block_sides(block, rows, k)
        extents = (*stack, *Scaling(sides).extents(rows, k))
        scale = _spread("scale", scale, extents, f"{rows}×{k} in blocks of {sides}", implied(dtype) is None)
        zero_point = _spread("zero_point", zero_point, extents, f"{rows}×{k} in blocks of {sides}", True)
        if sums is not None and not kind.integer:
            raise RequestError(f"sums are of integer codes, and these are {kind}")
        if sums is not None:
            sums = checked("sums", sums)[..., None] if checked("sums", sums).ndim < data.ndim else sums
            sums = _indices("sums", sums, data, (*stack, rows, sums.shape[-1]))
        order = _indices("order", order, data, (*stack, k))
        if order is not None and (np.sort(on_host(order)) != np.arange(k)).any():
            raise RequestError(f"order has each of the {k} columns once")
        self.__attrs_init__(kind, data, scale, zero_point, order, sums, None, sides, k, False)
        _ = self.scaling  # checks the types

    @classmethod
    @explained
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, group_size: int | None = None) -> Self:
        """An AWQ layer in its GEMM layout, as out_features × in_features: the layer is `matmul(x, w.T)`."""
        return cls(**checkpoints.awq(qweight, qzeros, scales, group_size))

    @classmethod
    @explained
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        group_size: int | None = None,
        *,
        checkpoint_format: str = "gptq",
    ) -> Self:
        """A GPTQ layer of 2, 4 or 8 bits, as out_features × in_features. `checkpoint_format` is as in its config."""
        return cls(**checkpoints.gptq(qweight, qzeros, scales, g_idx, group_size, checkpoint_format))

    @classmethod
    @explained
    def from_gpt_oss(cls, blocks: Any, scales: Any) -> Self:
        """gpt-oss's `blocks` (experts × rows × k / 32 × 16 bytes) and `scales`, in place."""
        return cls(**checkpoints.gpt_oss(blocks, scales))

    @property
    def scaling(self) -> Scaling | None:
        """Of the rows × k matrix."""
        if self.scale is None and self.zero_point is None and self.order is None and self.sums is None:
            return None
        scale = None if self.scale is None else _scale_type(self.scale)
        zero = None if self.zero_point is None else types.dtype(self.zero_point.dtype)
        return Scaling(self.block, scale, zero, ordered=self.order is not None, summed=self.sums is not None)

    @property
    def current_words(self) -> Any:
        """`words`, unless the scales may have changed since."""
        return self.words if self.words is not None and untouched(self.scale) else None

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, _ = self.data.shape
        return (*stack, self.k, rows) if self.transposed else (*stack, rows, self.k)

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def T(self) -> Self:
        """With the last two dimensions swapped, in a stack too."""
        return self.replace(transposed=not self.transposed)

    mT = T

    def replace(self, **fields: Any) -> Self:
        """With other values for some fields, unchecked."""
        new = object.__new__(type(self))
        if "scale" in fields and "words" not in fields:
            fields["words"] = None
        for name in (*_ARRAYS, "dtype", "block", "k", "transposed"):
            object.__setattr__(new, name, fields[name] if name in fields else getattr(self, name))
        return new

    def map(self, change: Callable[[Any], Any]) -> Self:
        """With each of its arrays changed, as by `torch.Tensor.cuda`."""
        held = {name: getattr(self, name) for name in _ARRAYS} | {"words": self.current_words}
        return self.replace(**{name: change(each) for name, each in held.items() if each is not None})

    def to(self, device: Any) -> Self:
        """As torch tensors on a device."""
        import torch

        try:
            like = torch.empty(0, device=device)
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:  # the second from a torch without CUDA
            raise RequestError(f"torch cannot put tensors on that device: {error}") from None
        return self.map(lambda each: each.to(like.device) if is_tensor(each) else beside(each, like))

    def __getitem__(self, index: int | slice) -> Self:
        """Part of a stack."""
        if self.ndim < 3 or not (isinstance(index, slice) or hasattr(index, "__index__")):
            raise RequestError("only a stack of Quantized matrices is indexed, and along its first dimension")
        return self.map(operator.itemgetter(index))

    @explained
    def dequantize(self) -> Any:
        """The values in f32, in the library and on the device of the codes. They are computed on the host."""
        values = unpack(on_host(self.data), self.dtype, self.k).view(self.dtype.numpy).astype(np.float32)
        rows, columns = (
            np.arange(size) // (side or max(size, 1)) for size, side in zip(values.shape[-2:], self.block, strict=True)
        )
        with np.errstate(all="ignore"):
            if self.zero_point is not None:
                values -= on_host(self.zero_point).astype(np.float32)[..., rows, :][..., columns]
            if self.scale is not None:
                scale = on_host(self.scale).view(_scale_type(self.scale).numpy)
                values *= scale.astype(np.float32)[..., rows, :][..., columns]
        if self.order is not None:
            values = np.take_along_axis(values, np.argsort(on_host(self.order))[..., None, :], -1)
        return beside(values.swapaxes(-1, -2) if self.transposed else values, self.data)

    __array_ufunc__ = None  # so `array @ self` is refused, as `tensor @ self` is

    def __repr__(self) -> str:
        return f"<Quantized {'×'.join(map(str, self.shape))} {self.dtype}, {self.scaling or 'unscaled'}>"


def code_type(spelling: Any) -> DType:
    kind = types.dtype(spelling)
    if kind.bits > 8 or kind == E8M0:
        raise RequestError(f"codes have 8 bits or fewer, as e4m3, i8, u4 and mxfp4 have; {kind} is no such type")
    return kind


def mx_block(name: str, block: Block | None) -> tuple[int, int]:
    if block is not None and block_sides(block, 2, 64) != MX_BLOCK:
        raise RequestError(f"{name} has blocks of {MX_BLOCK}; for others, name its codes: {types.dtype(name)}")
    return MX_BLOCK


def block_sides(block: Block, rows: int, k: int) -> tuple[int, int]:
    """With WHOLE for a side that only says how large this matrix is, so that all sizes share a kernel."""
    try:
        down, across = (WHOLE if side in (None, -1) else operator.index(side) for side in block)
    except (TypeError, ValueError):
        raise RequestError(f"block is (rows, k), with None for all of either, not {block!r}") from None
    down, across = (
        WHOLE if side >= size > 0 and side not in _GROUPS else side for side, size in ((down, rows), (across, k))
    )
    return Scaling((down, across)).block


def _scale_type(scale: Any) -> DType:
    found = types.dtype(scale.dtype)
    return E8M0 if found == U8 else found


def _codes(kind: DType, data: Any, shape: Sequence[int] | None) -> tuple[Any, int]:
    """Bytes, or 8-bit codes in their own type; and k."""
    held = types.dtype(data.dtype)
    if data.ndim < 2 or held not in (kind, U8, *[I8] * (kind.packing > 1)):
        raise RequestError(f"data is a matrix of {kind} or of bytes, not {held} of shape {tuple(data.shape)}")
    loose = held.packing > 1 and not is_tensor(data)  # ml_dtypes has one element to a byte
    room = data.shape[-1] if loose else kind.elements(data.shape[-1])
    try:
        given = (*data.shape[:-1], room) if shape is None else tuple(map(operator.index, shape))
    except TypeError:
        raise RequestError(f"shape is (rows, k) in whole numbers, not {shape!r}") from None
    fits = len(given) in (2, data.ndim) and given[:-1] == tuple(data.shape[-len(given) : -1]) and given[-1] >= 0
    if not fits or data.shape[-1] != (given[-1] if loose else packed_width(given[-1], kind)):
        raise RequestError(f"data of shape {tuple(data.shape)} does not hold {kind} codes of shape {given}")
    return viewed(pack(data, kind) if loose else data, U8 if kind.packing > 1 else kind), given[-1]


def _array(name: str, given: Any, data: Any, codes: DType | None = None) -> Any:
    """An array beside the data. A number gets the narrowest type that suits the `codes` whose zero point it is."""
    if isinstance(given, int | float | np.generic):
        kind = types.dtype(given.dtype) if isinstance(given, np.generic) and given.itemsize < 8 else F32
        if codes and isinstance(given, int | np.integer) and abs(int(given)) < 1 << 31:
            byte = I8 if codes.name[0] == "i" else U8
            kind = byte if np.iinfo(byte.numpy).min <= given <= np.iinfo(byte.numpy).max else I32
        return beside(np.array(given, kind.numpy), data)
    if given is not None and (is_tensor(checked(name, given)), given.device) != (is_tensor(data), data.device):
        raise RequestError(f"{name} and data are both numpy arrays, or both tensors on one device")
    if codes and given is not None and str(given.dtype).endswith(("int64", "int16")):
        if ((narrower := on_host(given).astype(np.int32)) != on_host(given)).any():
            raise RequestError(f"{name} has a number that does not fit an i32")
        return beside(narrower, data)
    return given


def _matrix(array: Any, stack: tuple[int, ...], rows: int) -> Any:
    """With two dimensions after the stack's: one for each row, or for each matrix, may come without them."""
    if array is None or (array.ndim >= 2 and tuple(array.shape) != (*stack, rows) and tuple(array.shape) != stack):
        return array
    if tuple(array.shape) == stack:
        return array[..., None, None]
    return array.reshape(1, 1) if array.ndim == 0 else array[..., None]


def _inferred(arrays: Sequence[Any], rows: int, k: int) -> tuple[int, int]:
    sides = []
    for axis, size in ((-2, rows), (-1, k)):
        count = max((each.shape[axis] for each in arrays if each is not None), default=1)
        side = size // max(count, 1) or 1
        rounder = next_power_of_two(side)
        if count > 1 and (size % count or (rounder != side and -(-size // rounder) == count)):
            raise RequestError(f"{count} scales for {size} elements do not say how large a block is: give block=")
        sides.append(WHOLE if count == 1 else side)
    return sides[0], sides[1]


def _spread(name: str, array: Any, extents: tuple[int, ...], what: str, one_will_do: bool) -> Any:
    """Broadcast to one for each block."""
    if array is None or tuple(array.shape) == extents:
        return array
    pairs = list(zip(array.shape[::-1], extents[::-1], strict=False))
    if array.ndim > len(extents) or any(
        have != need and (have != 1 or (axis < 2 and not one_will_do)) for axis, (have, need) in enumerate(pairs)
    ):
        raise RequestError(f"{name} has shape {tuple(array.shape)}, and {what} needs {extents}")
    if array.shape[-2:] == (1, 1) and min(extents[-2:]) > 1:  # kernels read along one unit stride
        row = array[..., [0] * extents[-1]]
        return _spread(name, row, extents, what, True)
    return broadcast(array, extents)


def _indices(name: str, array: Any, data: Any, shape: tuple[int, ...]) -> Any:
    if array is None:
        return None
    if "int" not in str(_array(name, checked(name, array), data).dtype) or tuple(array.shape) not in (
        shape,
        shape[-1:],
    ):
        raise RequestError(f"{name} is integers of shape {shape}, not {array.dtype} of shape {tuple(array.shape)}")
    return broadcast(array.int().contiguous() if is_tensor(array) else np.ascontiguousarray(array, np.int32), shape)
