"""What the assembler accepts in silence though the chip does not, and the rules for constants."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.forms import form_of
from gemmforge_amd_common.listing.instruction import Instruction, Unit
from gemmforge_amd_common.listing.operands import Operand
from gemmforge_amd_common.listing.program import Descriptor, Program

_FLOATS = [sign * size for size in (0.5, 1.0, 2.0, 4.0) for sign in (1, -1)] + [0.15915494]
_INLINE = {
    *range(-16, 65),
    *range(2**32 - 16, 2**32),
    *(int.from_bytes(struct.pack(code, each), "little") for each in _FLOATS for code in ("<f", "<d")),
}
_INLINE_16 = {*range(2**16 - 16, 2**16), *(int.from_bytes(struct.pack("<e", each), "little") for each in _FLOATS)}
_FLOAT_ARITHMETIC = re.compile(r"[sv]_(pk_)?(add|sub|subrev|mul|fma|fmac|min|max|cmpx?_(?!class)\w+)_f(16|32|64)")
_WIDE_SCALAR = re.compile(r"s_(mov|and|or|xor|andn2|orn2|cselect|cmp_\w+)_[bu]64")
_LONG_ENCODING = re.compile(r"v_(mul_(lo|hi)_[ui]32$|pk_|cvt_pk|pack|bfm|l?[al]sh[lr]rev_[bi]64|\w+_f64$)")


def declared(descriptor: Descriptor) -> Iterator[str]:
    chip = descriptor.chip
    if descriptor["group_segment_fixed_size"] > chip.lds:
        yield f"{descriptor['group_segment_fixed_size']} bytes of LDS are more than the chip's {chip.lds}"
    if descriptor.vgprs > chip.vgprs or descriptor.agprs > 256 or descriptor["next_free_sgpr"] > chip.sgprs:
        yield "it declares more registers than a wave can have"
    if descriptor["float_denorm_mode_32"] != 3:
        yield "f32 denormals are flushed unless float_denorm_mode_32 is 3"
    enabled = max(descriptor["user_sgpr_count"], descriptor.user_sgprs["preload"].stop) + len(descriptor.id_sgprs)
    if enabled < chip.least_enabled_sgprs:
        yield f"an erratum of {chip.name} needs {chip.least_enabled_sgprs} user and system SGPRs enabled, not {enabled}"


def check(program: Program, descriptor: Descriptor) -> Iterator[tuple[int, str]]:
    for span, _ in program.reached(descriptor.name):
        for at in span:
            for finding in _findings(program.code[at], program.chip):
                yield at, finding
        if span.stop == len(program.code) and program.code[-1].name not in ("s_endpgm", "s_branch"):
            yield span[-1], "execution runs past the last instruction"


@lru_cache(maxsize=1 << 16)
def _findings(instruction: Instruction, chip: Chip) -> tuple[str, ...]:
    match instruction.unit:
        case Unit.CONTROL:
            return tuple(_counts(instruction, chip))
        case Unit.VMEM | Unit.LDS:
            return tuple(_offsets(instruction, chip))
        case Unit.MATRIX:
            return tuple(_matrix(instruction, chip))
    if instruction.pair:
        return (*_dual(instruction, chip), *(each for half in instruction.pair for each in _constants(half, chip)))
    return tuple(_constants(instruction, chip))


def _counts(instruction: Instruction, chip: Chip) -> Iterator[str]:
    if instruction.name == "s_nop" and not 0 <= instruction.inputs[0].value < 16:
        yield "s_nop's field has 4 bits"
    if "SCHED_MODE, 0" in instruction.text and instruction.inputs[0].value:
        yield "this scheduling mode leaves dependences to software, by rules that are not established"
    for counter, count in instruction.waits:
        bits = 4 if chip.cdna and counter != "load" else 5 if counter == "scalar" and chip.generation == 12 else 6
        if count >> bits:
            yield f"the counter has {bits} bits"


def _offsets(instruction: Instruction, chip: Chip) -> Iterator[str]:
    signed = 1 << (23 if chip.generation == 12 else 12)
    space = instruction.name.partition("_")[0]
    allowed = {"buffer": range(chip.buffer_offsets), "ds": range(1 << 16)}.get(space, range(-signed, signed))
    if "swizzle" not in instruction.name and instruction.number("offset") not in allowed:
        yield f"the offset must be from {allowed[0]} to {allowed[-1]}"


def _matrix(instruction: Instruction, chip: Chip) -> Iterator[str]:
    try:
        form_of(instruction, chip)
    except CheckFailed as finding:
        yield str(finding)
    (result,), (a, b, c, *_) = instruction.outputs, instruction.inputs
    if result.bits & c.bits and result.bits != c.bits and result.size > 4:
        yield "C and D must be the same registers or share none"
    if result.bits & (a.bits | b.bits) and (not chip.cdna or result.size > 4):
        yield "D must not overlap A or B"
    if c.kind == "constant" and _is_literal(c, instruction.name):
        yield "a matrix instruction takes no literal"


def _is_literal(source: Operand, name: str) -> bool:
    if isinstance(source.value, float):
        return round(source.value, 8) not in (0, *_FLOATS)
    return source.value not in _INLINE and not ("16" in name and source.value in _INLINE_16)


def _constants(instruction: Instruction, chip: Chip) -> Iterator[str]:
    name, inputs = instruction.name, instruction.inputs
    constants = [source.value for source in inputs if source.kind == "constant"]
    literals = {source.value for source in inputs if _is_literal(source, name)} if constants else set()
    if len(literals) > 1:
        yield "an instruction has room for one literal"
    if chip.family != "cdna5" and any(not -(2**31) <= value < 2**32 for value in literals if isinstance(value, int)):
        yield "a literal has 32 bits"
    if literals and _WIDE_SCALAR.fullmatch(name) and min(literals) < 0 and chip.family != "cdna5":
        yield "a negative literal is not sign-extended to 64 bits"
    if (
        constants
        and _FLOAT_ARITHMETIC.fullmatch(name)
        and any(type(v) is int and v and -16 <= v <= 64 for v in constants)
    ):
        yield "an inline integer in a float instruction is a bit pattern: 1 is not 1.0"
    if instruction.unit is Unit.VALU and "lane" not in name:
        scalars = len({source.first for source in inputs if source.kind == "s"}) + len(literals)
        if scalars > (most := 1 if chip.cdna else 2):
            yield f"it reads {scalars} scalar values, and may read {most}"
        if literals and chip.cdna and _has_long_encoding(instruction):
            yield "a 64-bit encoding takes no literal"


def _has_long_encoding(instruction: Instruction) -> bool:
    name = instruction.name
    three_sources = len(instruction.inputs) > 2 and not re.match(
        r"v_(f?mac|(fma|mad)[am]k|dot\dc|cndmask|addc|subb)", name
    )
    return three_sources or "_e64 " in instruction.text or bool(_LONG_ENCODING.match(name) and "cvt_f" not in name)


def _dual(instruction: Instruction, chip: Chip) -> Iterator[str]:
    """RDNA3 7.6 and CDNA5 7.8: the instruction does not function if its halves compete for a register bank."""
    x, y = instruction.pair
    relaxed = chip.family == "cdna5"
    if x.writes & y.writes or (not relaxed and (x.outputs[0].first ^ y.outputs[0].first) % 2 == 0):
        yield "of a dual issue's results, one must be even and the other odd"
    if chip.generation == 12 and x.name == y.name == "v_mov_b32":
        return  # the second move then uses the third port
    for port, (a, b) in enumerate(zip(x.inputs[:2], y.inputs[:2], strict=False)):
        if (
            a.kind == b.kind == "v"
            and (a.first - b.first) % 4 == 0
            and not (chip.generation == 12 and a.bits == b.bits)
        ):
            yield f"both halves read source {port} from one register bank"
