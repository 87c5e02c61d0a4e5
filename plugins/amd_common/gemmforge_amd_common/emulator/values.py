"""Typed access to operands: each is resolved once, into a function of the waves."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator.waves import Array, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction
from gemmforge_amd_common.listing.operands import Operand

Reader = Callable[[Waves], Any]
Writer = Callable[[Waves, Any], None]

u8, i8, u16, i16, u32, i32, u64, i64 = np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64
f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
TYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(globals()[name])
    for name in ("u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f16", "bf16", "f32", "f64")
}
_CACHE_HINTS = {"glc", "slc", "dlc", "sc0", "sc1", "nt", "nv", "th", "scope"}


def allow(instruction: Instruction, *modifiers: str) -> None:
    """Refuses any other modifier, since ignoring one would compute something else than the chip does."""
    if others := instruction.modifiers.keys() - modifiers - _CACHE_HINTS:
        raise CheckFailed(f"unknown modifier or operand `{min(others)}`")


def float8(kind: str, chip: Chip) -> Any:
    """The meaning of `fp8` or `bf8`, which differs between chips."""
    name = {"fp8": "float8_e4m3fn", "bf8": "float8_e5m2"}[kind]
    return getattr(ml_dtypes, name.removesuffix("fn") + "fnuz" if chip.family == "cdna3" else name)


def constant(value: int | float, kind: str, chip: Chip) -> Any:
    """An integer is a bit pattern, whatever the type; a float is converted to the operand's width."""
    dtype = TYPES[kind]
    if isinstance(value, float):
        return np.array(value, dtype if "f" in kind else f"f{dtype.itemsize}").view(dtype)
    if dtype.itemsize == 8 and not -16 <= value <= 64:
        if kind == "f64" and value < 2**32:
            value <<= 32
        elif kind != "f64" and chip.family != "cdna5" and (value < 0 or (kind == "i64" and value >= 2**31)):
            raise CheckFailed("how a 32-bit literal with its top bit set widens to 64 bits is not established")
    return np.array(value % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)


def reader(source: Operand, kind: str, chip: Chip, high: bool = False) -> Reader:
    """Gives waves × lanes for a VGPR, waves × 1 for an SGPR, and a scalar for a constant. `mask` gives booleans."""
    if kind == "mask":
        return _mask_reader(source, chip)
    read = _plain_reader(source, kind, chip, high or source.half == "h")
    if source.abs or source.neg:
        bits = np.dtype(f"u{TYPES[kind].itemsize}")
        sign = bits.type(1 << (8 * bits.itemsize - 1))
        keep, flip = ~(sign * source.abs), sign * source.neg
        return lambda waves: (read(waves).view(bits) & keep ^ flip).view(TYPES[kind])
    return read


def _plain_reader(source: Operand, kind: str, chip: Chip, high: bool) -> Reader:
    dtype, first = TYPES[kind], source.first
    if source.kind in ("constant", "none"):
        above = source.value >> 16 if isinstance(source.value, int) else 0  # an inline float fills the low half only
        value = constant(above if high else source.value, kind, chip)
        return lambda waves: value
    if source.size != max(dtype.itemsize // 4, 1):
        raise CheckFailed(f"an operand has {source.size} registers for a {kind}")
    if dtype.itemsize == 8:
        low, top = (_word_reader(source.kind, first + half) for half in (0, 1))
        return lambda waves: (top(waves).astype(u64) << 32 | low(waves)).view(dtype)
    word = _word_reader(source.kind, first)
    if dtype.itemsize == 2:
        return lambda waves: word(waves).view(dtype)[:, int(high) :: 2]
    return word if kind == "u32" else lambda waves: word(waves).view(dtype)


@cache
def _word_reader(file: str, number: int) -> Reader:
    return (lambda waves: waves.v[number]) if file == "v" else (lambda waves: waves.s[number])


def _mask_reader(source: Operand, chip: Chip) -> Reader:
    if source.kind != "s":
        lanes = np.array([int(source.value) >> lane & 1 for lane in range(chip.lanes)], bool)
        return lambda waves: lanes
    _need_mask(source, chip)
    return lambda waves: waves.lanes_of(source.first)


def _need_mask(operand: Operand, chip: Chip) -> None:
    if operand.size * 32 != chip.lanes:
        raise CheckFailed(f"a lane mask has {chip.lanes} bits")


@lru_cache(maxsize=1 << 13)
def writer(result: Operand, kind: str, chip: Chip, half: str = "") -> Writer:
    """Writes active lanes only. A 16-bit value goes to its `half`, or with none given clears the high one."""
    first, half = result.first, result.half or half
    if result.kind == "none":
        return lambda waves, value: None
    if kind == "mask":
        _need_mask(result, chip)
        return lambda waves, value: _write_mask(waves, first, value)
    dtype = TYPES[kind]
    if result.size != max(dtype.itemsize // 4, 1):
        raise CheckFailed(f"the result has {result.size} registers for a {kind}")
    store = _write_vector if result.kind == "v" else _write_scalar

    def bits(value: Array) -> Array:
        return value.astype(dtype, copy=False).view(unsigned)

    def write_pair(waves: Waves, value: Array) -> None:
        value = bits(value)
        store(waves, first, value.astype(u32))
        store(waves, first + 1, (value >> 32).astype(u32))

    unsigned = np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize == 8:
        return write_pair
    if dtype.itemsize == 2 and half and result.kind == "v":
        shift, keep = (16, 0xFFFF) if half == "h" else (0, 0xFFFF0000)
        return lambda waves, value: store(waves, first, waves.v[first] & keep | bits(value).astype(u32) << shift)
    if kind == "u32":
        return lambda waves, value: store(waves, first, value)
    return lambda waves, value: store(waves, first, bits(value))


def _write_vector(waves: Waves, number: int, value: Array) -> None:
    if waves.active is None:
        waves.v[number] = value
    else:
        np.copyto(waves.v[number], value, "unsafe", waves.active)


def _write_scalar(waves: Waves, number: int, value: Array) -> None:
    waves.s[number] = value


def _write_mask(waves: Waves, first: int, value: Array) -> None:
    lanes = np.empty(waves.v.shape[1:], bool)
    lanes[:] = value if waves.active is None else value & waves.active
    words = np.packbits(lanes, axis=1, bitorder="little").view(u32)
    waves.s[first : first + words.shape[1], :, 0] = words.T


def bytes_of(waves: Waves, source: Operand) -> Array:
    """A tuple of VGPRs as waves × lanes × bytes."""
    return np.ascontiguousarray(waves.v[source.first : source.first + source.size].transpose(1, 2, 0)).view(u8)


def set_words(waves: Waves, result: Operand, words: Array) -> None:
    """Writes waves × lanes × words to a tuple of VGPRs."""
    registers = waves.v[result.first : result.first + result.size]
    np.copyto(registers, words.transpose(2, 0, 1), where=True if waves.active is None else waves.active)
