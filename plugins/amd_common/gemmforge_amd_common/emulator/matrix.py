"""MFMA and WMMA. The lane layouts here come from AMD's guides and its matrix instruction calculator.

One rule covers all: a matrix's long axis is dealt out, in runs, to the groups of lanes that are as wide as the matrix.
The forms that select formats follow CDNA5 7.12.6 and, on gfx950, Composable Kernel's tests of the instruction.
Sums are formed in f64 and rounded once; no document gives the hardware's order or inner precision.
"""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator.values import (
    TYPES,
    Reader,
    allow,
    bytes_of,
    constant,
    f64,
    float8,
    i64,
    reader,
    u8,
    u32,
)
from gemmforge_amd_common.emulator.waves import Array, Step, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.forms import Form, bits, form_of
from gemmforge_amd_common.listing.instruction import Instruction
from gemmforge_amd_common.listing.operands import Operand

_NARROW = {"fp4": ml_dtypes.float4_e2m1fn, "fp6": ml_dtypes.float6_e2m3fn, "bf6": ml_dtypes.float6_e3m2fn}
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)  # E8M0


def _deal(index: Array, run: int, groups: int) -> tuple[Array, Array]:
    """The lane group, and the slot within the lane, of each index."""
    return index // run % groups, index % run + run * (index // (run * groups))


def _place(lane: Array, slot: Array, kind: str, chip: Chip) -> Array:
    """Where an element is, in a wave's registers laid end to end; an f64 lies at its low word.

    A 6-bit element may straddle two registers, so there the place is its first bit, with the lanes laid end to end.
    """
    if bits(kind) == 6:
        return np.asarray((lane * (slot.max() + 1) + slot) * 6)
    per_register = max(32 // bits(kind), 1)
    register = slot * 2 if kind == "f64" else slot // per_register
    return np.asarray((register * chip.lanes + lane) * per_register + slot % per_register)


@cache
def factor_places(form: Form, kind: str, chip: Chip) -> Array:
    """blocks × size × depth, for A and for B transposed."""
    block, i, k = np.indices((form.blocks, form.size, form.depth))
    groups = 1 if chip.family == "rdna3" else chip.lanes // (form.size * form.blocks)
    run = form.depth // groups
    if form.selects:
        run = 16 if bits(kind) == 8 else 32
    elif chip.generation == 12:
        run = min(run, (128 if chip.family == "cdna5" and bits(kind) == 16 else 64) // bits(kind))
    group, slot = _deal(k, run, groups)
    return _place(i + form.size * (block + form.blocks * group), slot, kind, chip)


@cache
def sum_places(form: Form, chip: Chip) -> Array:
    """blocks × size × size, for C and D."""
    block, i, j = np.indices((form.blocks, form.size, form.size))
    run = 1 if form.d == "f64" or chip.family == "rdna3" else 4 if chip.cdna else 8
    group, slot = _deal(i + form.size * block, run, chip.lanes // form.size)
    return _place(j + form.size * group, slot * (32 // bits(form.d) if chip.family == "rdna3" else 1), form.d, chip)


@cache
def _values(kind: str, signed: bool, chip: Chip) -> Array:
    """The value of each code of a narrow type."""
    codes = np.arange(1 << bits(kind), dtype=f"u{max(bits(kind) // 8, 1)}")
    if kind[0] == "i":
        return np.where((codes >> (bits(kind) - 1) == 1) & (signed or kind == "i8"), codes - float(codes.size), codes)
    dtype = _NARROW.get(kind) or TYPES.get(kind) or float8(kind, chip)
    values = codes.view(dtype).astype(f64)
    if chip.family == "cdna2":  # it flushes denormal inputs (CDNA2 7.1)
        values[abs(values) < (2.0**-14 if kind == "f16" else 2.0**-126)] = 0
    return values


def _words(waves: Waves, source: Operand) -> Array:
    return waves.v[source.first : source.first + source.size].transpose(1, 0, 2).reshape(waves.count, -1)


def _elements(source: Operand, kind: str, places: Array, chip: Chip, signed: bool = False) -> Reader:
    """Reads a tuple of registers as a matrix of f64 for each wave."""
    size = (places.max() * min(bits(kind), 32) // 32) // chip.lanes + 1 + (kind == "f64")
    size = places.size * 6 // 32 // chip.lanes if bits(kind) == 6 else size
    if source.kind != "v" or source.size != size:
        raise CheckFailed(f"this form takes {size} vector registers for each {kind} matrix")
    if kind == "f64":
        words = np.stack([places, places + chip.lanes], axis=-1)
        return lambda waves: _words(waves, source).take(words, axis=1).view(f64)[..., 0]
    if kind == "xf32":  # the low 13 bits of the mantissa are dropped
        return lambda waves: (_words(waves, source) & 0xFFFFE000).view(np.float32).take(places, axis=1).astype(f64)
    if bits(kind) == 32:
        return lambda waves: _words(waves, source).view(TYPES[kind]).take(places, axis=1).astype(f64)
    values = _values(kind, signed, chip)
    if bits(kind) == 6:

        def read(waves: Waves) -> Array:
            stream = np.unpackbits(bytes_of(waves, source).reshape(waves.count, -1), axis=1, bitorder="little")
            return values.take(stream[:, places[..., None] + np.arange(6)] @ (1 << np.arange(6)))

        return read
    if bits(kind) == 4:
        shifts = (places % 2 * 4).astype(u8)
        return lambda waves: values.take(_words(waves, source).view(u8).take(places // 2, axis=1) >> shifts & 15)
    codes = np.dtype(f"u{bits(kind) // 8}")
    return lambda waves: values.take(_words(waves, source).view(codes).take(places, axis=1))


def _scaled(instruction: Instruction, form: Form, chip: Chip, which: int, read: Reader) -> Reader:
    """An MFMA's scale for row i, block k/32, is a byte of lane i + size × (k/32); a WMMA's is byte k/32 of lane i."""
    source = instruction.inputs[3 + which]
    word, (_, i, k) = reader(source, "u32", chip), np.indices((1, form.size, form.depth))
    if chip.cdna:
        byte = 2 * instruction.flags("op_sel_hi")[which] + instruction.flags("op_sel")[which]
        lanes, shifts = i + form.size * (k // 32), np.array(8 * byte)
    elif source.kind == "v":
        upper = instruction.modifiers.get(f"matrix_{'ab'[which]}_scale", "").endswith("ROW1")
        lanes, shifts = i + 16 * upper, k // 32 * 8
    else:
        raise CheckFailed("only scales in VGPRs are emulated")

    def scaled(waves: Waves) -> Array:
        codes = np.broadcast_to(word(waves), waves.v.shape[1:])[:, lanes] >> shifts & 255
        return np.asarray(read(waves) * _SCALES[codes])

    return scaled


def build(instruction: Instruction, chip: Chip) -> Step:
    form, (result,), (a, b, c, *scales) = form_of(instruction, chip), instruction.outputs, instruction.inputs
    high = chip.family == "rdna3" and bits(form.d) == 16
    allow(
        instruction,
        "matrix_a_reuse",
        "matrix_b_reuse",
        *(["cbsz", "blgp"] if chip.cdna else ["matrix_a_fmt", "matrix_b_fmt"]) * form.selects,
        *(["op_sel", "op_sel_hi"] if chip.cdna or high else ["matrix_a_scale", "matrix_b_scale"])
        * bool(scales or high),
        *["neg_lo"] * form.a.startswith("iu"),
        *["neg"] * (form.a == "f64" and chip.family != "cdna2"),
    )
    signed, negated = instruction.flags("neg_lo"), instruction.flags("neg")
    factors = [
        _elements(source, kind, factor_places(form, kind, chip), chip, bool(signed[which]))
        for which, (source, kind) in enumerate(((a, form.a), (b, form.b)))
    ]
    read_a, read_b = [_scaled(instruction, form, chip, *each) for each in enumerate(factors)] if scales else factors
    places, dtype = sum_places(form, chip) + (high and instruction.flags("op_sel")[2]), TYPES[form.d]
    _elements(result, form.d, places, chip)
    addend = constant(c.value, form.d, chip).astype(f64)
    read_c = (lambda waves: addend) if c.kind == "constant" else _elements(c, form.d, places, chip)
    order, registers = _register_order(places.tobytes()), slice(result.first, result.first + result.size)

    def step(waves: Waves) -> None:
        if not chip.cdna:
            _check_wmma(waves, a, b)
        product = read_a(waves) @ read_b(waves).swapaxes(-1, -2)
        total: Any = (-product if negated[0] != negated[1] else product) + (-1 if negated[2] else 1) * read_c(waves)
        total = (total.astype(i64) if form.d == "i32" else total).astype(dtype).reshape(waves.count, -1).take(order, 1)
        if form.d == "f64":
            words = total.view(u32).reshape(waves.count, -1, chip.lanes, 2).transpose(1, 3, 0, 2)
            waves.v[registers] = words.reshape(-1, waves.count, chip.lanes)
        elif high:
            halves = total.reshape(waves.count, -1, chip.lanes).transpose(1, 0, 2)
            waves.v[registers].view(dtype)[..., places.min() :: 2] = halves
        else:
            waves.v[registers] = total.view(u32).reshape(waves.count, -1, chip.lanes).transpose(1, 0, 2)

    return step


@cache
def _register_order(places: bytes) -> Array:
    return np.frombuffer(places, np.intp).argsort()


def _check_wmma(waves: Waves, *factors: Operand) -> None:
    waves.need_all_lanes()
    if waves.chip.family == "rdna3":
        for factor in factors:
            registers = waves.v[factor.first : factor.first + factor.size]
            if (registers[..., :16] != registers[..., 16:]).any():
                raise CheckFailed("lanes 16 to 31 must repeat lanes 0 to 15 in A and B")
