"""Instructions on several elements of a register: packed and mixed arithmetic, dot products, 8-bit floats."""

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator.arithmetic import OPERATIONS, fused, pack
from gemmforge_amd_common.emulator.values import TYPES, Reader, Writer, allow, f32, f64, float8, reader, u8, u32, writer
from gemmforge_amd_common.emulator.waves import POISON, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction
from gemmforge_amd_common.listing.operands import Operand

Built = tuple[Reader, list[Writer]]


def build(instruction: Instruction, chip: Chip) -> Built | None:
    for pattern, builder in _BUILDERS:
        if match := pattern.fullmatch(instruction.name):
            return builder(instruction, chip, *match.groups())
    return None


def _element(source: Operand, kind: str, chip: Chip, high: int, negate: int) -> Reader:
    source = source._replace(neg=bool(negate))
    if TYPES[kind].itemsize == 2:
        return reader(source, kind, chip, bool(high))
    if source.kind == "constant":  # the documents disagree on a constant's high dword
        return reader(source._replace(value=POISON) if high and source.value else source, kind, chip)
    if source.kind == "s" and chip.family == "cdna5":
        high = 0  # one SGPR serves both elements (CDNA5 7.7.1)
    return reader(source._replace(first=source.first + high, size=1), kind, chip)


def _packed(instruction: Instruction, chip: Chip, stem: str) -> Built:
    allow(instruction, "op_sel", "op_sel_hi", "neg_lo", "neg_hi")
    operation = OPERATIONS.get("v_" + stem.replace("bf16", "f16"))
    if operation is None:
        raise CheckFailed("unknown instruction")
    kinds = [kind.replace("f16", "bf16") if "bf16" in stem else kind for kind in operation.results + operation.sources]
    (result,), kind, function = instruction.outputs, kinds[0], operation.function
    selects = instruction.flags("op_sel"), instruction.flags("op_sel_hi", 1)
    negations = instruction.flags("neg_lo"), instruction.flags("neg_hi")
    if stem == "mov_b32":  # its low result comes from the first source and its high one from the second
        halves = [[_element(instruction.inputs[n], kind, chip, selects[0][n], 0)] for n in (0, 1)]
    else:
        sources = list(enumerate(zip(instruction.inputs, kinds[1:], strict=True)))
        halves = [
            [_element(source, each, chip, select[n], negate[n]) for n, (source, each) in sources]
            for select, negate in zip(selects, negations, strict=True)
        ]

    def both(waves: Waves) -> list[Any]:
        return [function(*[read(waves) for read in half]).astype(TYPES[kind], copy=False) for half in halves]

    if TYPES[kind].itemsize == 2:
        return lambda waves: pack(*both(waves)), [writer(result, "u32", chip)]
    return both, [writer(result._replace(first=result.first + n, size=1), kind, chip) for n in (0, 1)]


def _mixed(instruction: Instruction, chip: Chip, half: str, kind: str, narrow: str | None) -> Built:
    """Each source is an f32 or, by its `op_sel_hi`, the half that its `op_sel` picks."""
    allow(instruction, "op_sel", "op_sel_hi")
    small = "bf16" if narrow or kind == "bf16" else "f16"
    sources = zip(instruction.inputs, instruction.flags("op_sel_hi"), instruction.flags("op_sel"), strict=False)
    readers = [reader(source, small if is_half else "f32", chip, bool(high)) for source, is_half, high in sources]
    write = writer(instruction.outputs[0], kind, chip, half[:1])
    return lambda waves: fused(*(read(waves).astype(f32) for read in readers)).astype(f32), [write]


def _dot(instruction: Instruction, chip: Chip, count: str, total: str, kind: str) -> Built:
    allow(instruction, *["neg_lo"] * kind.startswith("iu"))
    width = 32 // int(count)
    signs = instruction.flags("neg_lo") if kind.startswith("iu") else [kind[0] == "i"] * 2
    words = [reader(instruction.inputs[n], "i32" if signs[n] else "u32", chip) for n in (0, 1)]
    accumulator = reader(instruction.inputs[2], total, chip)
    if any(isinstance(source.value, float) for source in instruction.inputs[:2]):
        raise CheckFailed("which halves an inline float fills in a dot product is not established")

    shifts = np.arange(0, 32, width, dtype=u8)[:, None, None]
    dtype = (TYPES.get(kind) or float8(kind, chip)) if "f" in kind else None

    def elements(word: Any) -> Any:
        parts = word << shifts >> (32 - width)
        return parts.astype(np.int64) if dtype is None else parts.astype(f"u{width // 8}").view(dtype).astype(f64)

    def compute(waves: Waves) -> Any:
        return (elements(words[0](waves)) * elements(words[1](waves))).sum(axis=0) + accumulator(waves)

    return compute, [writer(instruction.outputs[0], total, chip, "l")]


def _from_float8(instruction: Instruction, chip: Chip, pair: str | None, kind: str) -> Built:
    allow(instruction, "src0_sel", *(["op_sel"] if pair else ["byte_sel"]))
    (source,), (result,), dtype = instruction.inputs, instruction.outputs, float8(kind, chip)
    part = instruction.modifiers.get("src0_sel", "DWORD")
    place = int(part[-1]) if part != "DWORD" else instruction.number("byte_sel") + instruction.flags("op_sel")[0]
    shift = 16 if source.half == "h" else place * (16 if pair else 8)
    word = reader(source, "u32", chip)
    if not pair:
        return lambda waves: (word(waves) >> shift).astype(u8).view(dtype), [writer(result, "f32", chip)]
    writers = [writer(result._replace(first=result.first + n, size=1), "f32", chip) for n in (0, 1)]
    return lambda waves: [(word(waves) >> (shift + 8 * n)).astype(u8).view(dtype) for n in (0, 1)], writers


def _scaled_pair(instruction: Instruction, chip: Chip, result: str, kind: str) -> Built:
    """gfx950: two codes, picked by `op_sel`, times the power of two in an f32's exponent, as E8M0 (CDNA4 6.7.1)."""
    allow(instruction, "op_sel")
    word, scale = (reader(source, "u32", chip) for source in instruction.inputs)
    pair = instruction.flags("op_sel")[0] + 2 * instruction.flags("op_sel")[1] * (kind == "fp4")
    write = writer(instruction.outputs[0], "u32", chip)
    return lambda waves: _scaled(word(waves), pair, scale(waves) >> 23, result, kind, chip), [write]


def _scaled_eight(instruction: Instruction, chip: Chip, result: str, kind: str) -> Built:
    """gfx1250: eight codes times an E8M0, whose lane and byte CDNA5 7.6.3 and the opcode's page give differently."""
    allow(instruction)
    (codes, scales), (target,) = instruction.inputs, instruction.outputs
    if target.bits & instruction.reads:
        raise CheckFailed("a scaled conversion's result may not overlap its sources")
    words = [reader(codes._replace(first=codes.first + n, size=1), "u32", chip) for n in range(codes.size)]
    read = reader(scales, "u32", chip)

    def compute(waves: Waves) -> list[Any]:
        scale = np.broadcast_to(read(waves), (waves.count, chip.lanes))
        if (scale != np.tile(scale[:, :16] & 255, 2) * u32(0x01010101)).any():
            raise CheckFailed("which byte of which half-wave scales a conversion is not established")
        pairs = range(4 // codes.size)
        return [_scaled(word(waves), pair, scale, result, kind, chip) for word in words for pair in pairs]

    return compute, [writer(target._replace(first=target.first + n, size=1), "u32", chip) for n in range(4)]


def _scaled(word: Any, pair: int, scale: Any, result: str, kind: str, chip: Chip) -> Any:
    width, dtype = (4, ml_dtypes.float4_e2m1fn) if kind == "fp4" else (8, float8(kind, chip))
    power = scale.astype(u8).view(ml_dtypes.float8_e8m0fnu).astype(f64)
    codes = ((word >> (2 * pair + n) * width & (1 << width) - 1).astype(u8).view(dtype) for n in (0, 1))
    return pack(*((each.astype(f64) * power).astype(TYPES[result]) for each in codes))


def _to_float8(instruction: Instruction, chip: Chip, kind: str) -> Built:
    allow(instruction, "op_sel")
    dtype, readers = float8(kind, chip), [reader(source, "f32", chip) for source in instruction.inputs]

    def compute(waves: Waves) -> Any:
        low, high = (read(waves).astype(dtype).view(u8).astype(u32) for read in readers)
        return low | high << 8

    return compute, [writer(instruction.outputs[0], "u16", chip, "lh"[instruction.flags("op_sel")[2]])]


_BUILDERS: list[tuple[re.Pattern[str], Callable[..., Built]]] = [
    (re.compile(r"v_pk_(\w+)"), _packed),
    (re.compile(r"v_fma_mix(|lo|hi)_(f32|f16|bf16)(_bf16)?"), _mixed),
    (re.compile(r"v_dot(\d)c?_([a-z]+\d+)_([a-z]+\d+)"), _dot),
    (re.compile(r"v_cvt_(pk_)?f32_(fp8|bf8)"), _from_float8),
    (re.compile(r"v_cvt_scalef32_pk_(b?f16)_(fp4|fp8|bf8)"), _scaled_pair),
    (re.compile(r"v_cvt_scale_pk8_(b?f16)_(fp4|fp8|bf8)"), _scaled_eight),
    (re.compile(r"v_cvt_pk_(fp8|bf8)_f32"), _to_float8),
]
