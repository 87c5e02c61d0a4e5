"""The hazards that software must cover, as what each instruction opens and what it is exposed to.

The numbers are LLVM's, and AMD's guides' where those ask for more (CDNA4 4.5 and 7.6, RDNA3 7.9, CDNA5 5.7.2).
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.forms import Form, bits, form_of
from gemmforge_amd_common.listing.instruction import Instruction, Unit
from gemmforge_amd_common.listing.operands import EXEC_BITS, M0, SCALAR_BITS, VCC_BITS, VECTOR_BITS

Opening = tuple[str, int, int]  # the hazard, its registers, and the wait states that close it
Exposure = tuple[str, int]

MATRIX_RESULT = "a matrix result is used"
MATRIX_READ = "an f64 matrix result is read"
MATRIX_STORED = "an f64 matrix result is stored"
MATRIX_FACTOR = "a matrix result is used as A or B"
MATRIX_ADDEND = "a matrix result is used as another's C"
MATRIX_CHAINED = "a two-pass matrix result is used as C"
MATRIX_SOURCE = "a matrix instruction's source is overwritten"
MATRIX_FMA = "an f64 FMA follows an f64 MFMA"
DOT_RESULT = "a dot product's result is used"
DOT_ADDEND = "a dot product's result is accumulated onto by another opcode"
VALU_MATRIX = "an MFMA reads what a VALU instruction wrote"
VALU_LANES = "a DPP or permlane instruction reads what a VALU instruction wrote"
VALU_READLANE = "a readlane reads what a VALU instruction wrote"
SGPR_MEMORY = "a memory instruction reads an SGPR that a VALU instruction wrote"
SGPR_VALU = "a VALU instruction reads an SGPR that another wrote"
SGPR_SELECT = "a lane select or EXEC is used that a VALU instruction wrote"
M0_LOAD = "a load into LDS reads a new M0"
FORWARDED = "the result of a transcendental or a partial write is used"
TRANSCENDENTAL = "a transcendental's result is used"
TRANSCENDENTAL_SOURCE = "a transcendental's source is overwritten"
STORE_DATA = "a wide store's data is overwritten"

_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|tanh)_")
_DPP = re.compile(r"quad_perm|dpp8|row_|wave_")


class Effects(NamedTuple):
    opens: tuple[Opening, ...]
    exposed: tuple[Exposure, ...]
    states: int  # the wait states that it counts for
    closes: str  # a hazard that it ends at once


@lru_cache(maxsize=1 << 16)
def effects(instruction: Instruction, chip: Chip) -> Effects:
    opens: list[Opening] = []
    exposed: list[Exposure] = []
    try:
        for rule in (_cdna if chip.cdna else _wave32)(instruction, chip):
            if rule[1]:
                opens.append(rule) if len(rule) == 3 else exposed.append(rule)
    except CheckFailed:
        pass  # an unknown matrix form, which the encoding checker reports
    name, unit = instruction.name, instruction.unit
    if chip.cdna:
        return Effects(tuple(opens), tuple(exposed), 1 + int(instruction.inputs[0].value) if name == "s_nop" else 1, "")
    drains = chip.transcendental_hazard and (unit in (Unit.VMEM, Unit.LDS) or "va_vdst" in instruction.drained)
    states = int(unit in (Unit.VALU, Unit.MATRIX) or name == "v_nop")
    return Effects(tuple(opens), tuple(exposed), states, TRANSCENDENTAL if drains else "")


def passes(form: Form, chip: Chip) -> int:
    """How many passes of four cycles an MFMA takes."""
    slow = (
        chip.family == "cdna2"
        or form.blocks > 1
        or form.a in ("f32", "f64")
        or 8 in (bits(form.a), bits(form.b)) * form.selects
    )
    return max(form.size // (2 if slow else 4), 2)


def _mfma(instruction: Instruction, chip: Chip) -> Iterator[Opening | Exposure]:
    form, result, (a, b, c, *scales) = form_of(instruction, chip), instruction.writes, instruction.inputs
    count, newest = passes(form, chip), chip.family == "cdna4"
    if form.a == "f64":
        use, addend, source = 11, 17 if newest else 9, 0
        yield MATRIX_STORED, result, 18
        yield MATRIX_FMA, VECTOR_BITS, 2
        yield MATRIX_READ, result, 19 * newest
    elif chip.family == "cdna2":
        use, addend, source = count + 3, count, count - 1
    elif form.a == "f32":
        use, addend, source = count + 2, count, 0
    else:
        use, addend, source = count + 3 + (newest and count > 2), count + 1 + newest, count - 1
    yield MATRIX_RESULT, result, use
    yield MATRIX_ADDEND, result, addend
    yield MATRIX_SOURCE, c.bits & ~result, source
    factors = a.bits | b.bits | sum({each.bits for each in scales})
    yield MATRIX_RESULT, factors
    yield MATRIX_READ, factors
    yield MATRIX_ADDEND, c.bits
    if count == 2 and chip.family != "cdna2":
        yield MATRIX_CHAINED, result, 2
    yield MATRIX_CHAINED, c.bits
    yield VALU_MATRIX, instruction.reads
    yield SGPR_SELECT, EXEC_BITS
    yield STORE_DATA, result


def forwarded(hazard: str, first: Instruction, second: Instruction) -> bool:
    """Whether the second accumulates onto the first's result with the same opcode, which needs no wait."""
    if first.name != second.name:
        return False
    return hazard is DOT_ADDEND or (hazard is MATRIX_ADDEND and first.writes == second.inputs[2].bits)


def _cdna(instruction: Instruction, chip: Chip) -> Iterator[Opening | Exposure]:
    name, unit, reads, writes = instruction.name, instruction.unit, instruction.reads, instruction.writes
    forwards = chip.family != "cdna2"
    if unit is Unit.MATRIX:
        yield from _mfma(instruction, chip)
    elif unit is Unit.SALU:
        yield M0_LOAD, writes & 1 << M0, 1
    elif unit in (Unit.VMEM, Unit.LDS):
        yield MATRIX_STORED, reads
        yield MATRIX_RESULT, reads | writes
        yield MATRIX_SOURCE, writes
        yield DOT_RESULT, reads | writes
        if unit is Unit.VMEM:
            yield SGPR_MEMORY, reads & SCALAR_BITS | EXEC_BITS
            yield M0_LOAD, reads & 1 << M0
            if "_store" in name and (data := instruction.inputs[name.startswith("global")]).size > 2:
                yield STORE_DATA, data.bits, 1 + forwards
    elif unit is Unit.VALU:
        vector, scalar = writes & VECTOR_BITS, writes & SCALAR_BITS
        yield VALU_MATRIX, vector, 2
        yield VALU_LANES, vector, 2
        yield MATRIX_RESULT, reads | writes
        yield MATRIX_READ, reads
        yield MATRIX_SOURCE, vector
        yield STORE_DATA, vector
        yield MATRIX_FMA, writes * (name in ("v_fma_f64", "v_fmac_f64"))
        if name.startswith("v_dot"):
            yield DOT_RESULT, vector, 3
            yield DOT_ADDEND, vector, 3
            yield DOT_RESULT, instruction.inputs[0].bits | instruction.inputs[1].bits
            yield DOT_ADDEND, reads | writes
        else:
            yield DOT_RESULT, reads | writes
        if scalar:
            yield SGPR_MEMORY, scalar, 5
            yield SGPR_SELECT, scalar, 4
            yield VALU_LANES, scalar & EXEC_BITS, 5
            yield SGPR_VALU, scalar, 2 * forwards
        if "permlane" in name or (instruction.modifiers and _DPP.search(instruction.text)):
            yield VALU_LANES, reads | vector | EXEC_BITS
        elif "lane" in name:
            yield VALU_READLANE, reads
            yield SGPR_SELECT, (0 if "first" in name else instruction.inputs[1].bits) | EXEC_BITS * forwards
        elif name.startswith("v_div_fmas"):
            yield SGPR_SELECT, VCC_BITS
        if forwards:
            transcendental = _TRANSCENDENTAL.match(name)
            yield VALU_READLANE, vector, 1
            yield SGPR_VALU, reads & SCALAR_BITS
            partial = (instruction.modifiers and _writes_part(instruction)) or "mixhi" in name
            if transcendental or partial:
                yield FORWARDED, vector, 1
            if not transcendental:
                yield FORWARDED, reads | vector if partial or "mixlo" in name else reads


def _writes_part(instruction: Instruction) -> bool:
    high = instruction.flags("op_sel")[min(len(instruction.inputs), 3)] and not instruction.name.startswith("v_pk")
    return bool(high) or instruction.modifiers.get("dst_sel", "DWORD") != "DWORD"


def _wave32(instruction: Instruction, chip: Chip) -> Iterator[Opening | Exposure]:
    """Here only VALU instructions count as wait states."""
    reads, writes, overlapped = instruction.reads, instruction.writes, chip.family == "cdna5"
    if instruction.unit is Unit.MATRIX:
        form, (a, b, _, *scales) = form_of(instruction, chip), instruction.inputs
        factors = a.bits | b.bits | sum({each.bits for each in scales})
        slow = form.a == "iu8" or 8 in (bits(form.a), bits(form.b)) * form.selects
        states = (8 if slow else 4) if overlapped and form.a != "f32" else 0
        yield MATRIX_FACTOR, writes, states + 1
        yield MATRIX_RESULT, writes, states
        yield MATRIX_SOURCE, factors, states
        yield MATRIX_FACTOR, factors
        yield TRANSCENDENTAL, reads
    elif instruction.unit is Unit.VALU:
        transcendental = _TRANSCENDENTAL.match(instruction.name) and not instruction.name.endswith("f64")
        yield MATRIX_RESULT, reads | writes
        yield MATRIX_SOURCE, writes
        yield VALU_LANES, writes & EXEC_BITS, 1
        yield VALU_LANES, EXEC_BITS * ("permlane" in instruction.name)
        if chip.transcendental_hazard:
            yield TRANSCENDENTAL, writes * bool(transcendental), 6
            yield TRANSCENDENTAL, reads
        elif overlapped and transcendental:
            yield TRANSCENDENTAL, writes, 1
            yield TRANSCENDENTAL_SOURCE, reads & VECTOR_BITS, 1
        elif overlapped:
            yield TRANSCENDENTAL, reads
            yield TRANSCENDENTAL_SOURCE, writes
