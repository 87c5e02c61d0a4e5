"""The rules on an arithmetic instruction's types and regions, which Intel's assembler does not enforce.

They are the ones that Intel's compiler repairs code for (visa/HWConformity.cpp).
"""

from collections.abc import Iterator
from functools import lru_cache

import attrs

from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import FLOATS, Instruction, Operand

_INTEGER = {"not", "and", "or", "xor", "bfn", "shl", "shr", "asr", "rol", "ror", "add3", "addc", "subb", "avg", "dp4a"}
_INTEGER |= {"mach", "macl", "bfrev", "lzd", "fbl", "cbit"}
_FLOAT = {"math", "frc", "rndu", "rndd", "rnde", "rndz"}
_WIDE = {"mov", "add", "shl", "shr", "asr"}  # what takes 64-bit integers
_SIZES = {"bfn": (2, 4), "add3": (2, 4), "rol": (2, 4), "ror": (2, 4), "dp4a": (4,), "addc": (4,), "subb": (4,)}


def _types(instruction: Instruction, destination: Operand, chip: Chip) -> Iterator[str]:
    opcode, sources, operands = instruction.opcode, instruction.sources, instruction.operands
    typed = sources if opcode == "cmp" and not destination.stored else operands
    types, sizes = {each.type for each in typed}, {each.size for each in typed}
    floats = {"f" if kind == "vf" else kind for kind in types & FLOATS}
    if 8 in sizes and not chip.wide:
        yield f"{chip.name} has no 64-bit arithmetic"
    elif types & {"q", "uq"} and opcode not in _WIDE and not (opcode == "mul" and destination.size == 8):
        yield f"there is no 64-bit {opcode}"
    if (opcode in _INTEGER and floats) or (opcode in _FLOAT and types - {"f", "hf", "vf"}):
        yield f"{opcode} does not take these types"
    elif opcode in _SIZES and any(each.size not in _SIZES[opcode] for each in operands if each.file != "imm"):
        yield f"{opcode} does not take operands of this size"
    elif opcode != "mov" and floats and {each.type for each in sources} - FLOATS and {s.type for s in sources} & FLOATS:
        yield "integer and float sources do not mix"
    elif opcode not in ("mov", "cmp") and floats and types - FLOATS:
        yield "only a mov converts between integers and floats"
    elif opcode != "mov" and len(floats) > 1 and floats != {"bf", "f"}:
        yield "only a mov converts between these floats"
    if 8 in sizes and types & {"b", "ub", "hf", "bf"} and opcode == "mov":
        yield "no mov converts between 64 bits and bytes or 16-bit floats"
    if opcode in ("mul", "mad") and not floats and sources[-1].size > 2 and destination.size < 8:
        yield "an integer multiplier's last source has 16 bits at most"
    if opcode == "mul" and destination.type in ("q", "uq") and any(source.size == 8 for source in sources):
        yield "there is no 64-bit mul"
    if opcode in ("addc", "subb") and not (chip.wide or instruction.writes_accumulator):
        yield f"{opcode} needs AccWrEn"
    if len(sources) == 3 and any(source.file == "imm" and source.size != 2 for source in sources):
        yield "with three sources an immediate has 16 bits"
    if len(sources) == 2 and (sources[0].file == "imm" or (sources[1].file == "imm" and sources[1].size == 8)):
        yield "with two sources only the last is an immediate, of 32 bits at most"
    if "bf" in types:
        yield from _bfloat(instruction, chip)


def _bfloat(instruction: Instruction, chip: Chip) -> Iterator[str]:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode not in ("mov", "add", "cmp", "sel", "mul", "mad") or {each.type for each in operands} != {"bf", "f"}:
        yield "bf appears only beside f, in mov, add, cmp, sel, mul and mad"
    elif instruction.lanes > chip.grf // 4:
        yield f"an instruction with bf has {chip.grf // 4} lanes at most"
    elif opcode in ("mul", "mad") and operands[-1].type == "bf":
        yield "a multiplier's last source is never bf"
    elif instruction.lanes > 1 and any(each.type == "bf" and each.stride == 0 for each in instruction.sources):
        yield "bf is never an immediate or a broadcast"


@lru_cache(maxsize=1 << 14)
def _region(operand: Operand, chip: Chip) -> tuple[str, ...]:
    return tuple(_region_faults(operand, chip))


def _region_faults(operand: Operand, chip: Chip) -> Iterator[str]:
    (_, width, _), offsets = operand.region, operand.offsets
    if operand.start % operand.size:
        yield "an operand is not aligned to its type"
    if (max(offsets) + operand.size - 1) // chip.grf - operand.start // chip.grf > 1:
        yield "an operand spans more than two registers"
    elif width > operand.lanes:
        yield "a region is wider than the instruction"
    elif any(offsets[n] // chip.grf != offsets[n + width - 1] // chip.grf for n in range(0, operand.lanes, width)):
        yield "a row of a region crosses into the next register"


def _places(instruction: Instruction, destination: Operand, chip: Chip) -> Iterator[str]:
    """Where the lanes of the destination lie, against those of the sources."""
    sources, step = instruction.sources, destination.region[0] * destination.size
    vectors = [source for source in sources if source.stored and source.stride != 0]
    execution = max(2, *(source.size for source in sources))
    narrow = [each for each in (destination, *vectors) if each.type in ("hf", "bf") and each.stride == 1]
    packed = narrow if any(each.type == "f" for each in instruction.operands) else []
    if destination.type == "bf" and step == 4 and destination.start % chip.grf == 2:
        # fixBFMixedMode lets an unpacked result take either half of each lane's dword.
        destination = attrs.evolve(destination, start=destination.start - 2)
    copy = instruction.opcode == "mov" and destination.size == sources[0].size == 1 and not instruction.saturate
    crowded = step < execution or destination.start % execution > (destination.size == 1)
    if execution > destination.size and crowded and not copy and destination not in packed:
        yield f"the destination's lanes must lie {execution} bytes apart, as the sources' type does"
    if destination.type in FLOATS or destination.size == 8 or any(v.type in FLOATS or v.size == 8 for v in vectors):
        lanes = [each for each in (destination, *vectors) if each not in packed]
        if len({tuple(offset % chip.grf for offset in each.offsets) for each in lanes}) > 1:
            yield "with floats or 64 bits, each lane lies at one offset in the registers of all operands"
        if any(each.start % (chip.grf // 2) for each in packed):
            yield "packed 16-bit floats start at the beginning or the middle of a register"
    elif chip.wide and destination.size < 4 and step < 4:
        # The crossbar brings bytes and words that lie a dword or more apart only to their own place in a half register.
        for source in vectors[:2]:
            if source.size < 4 and source.stride and (apart := source.stride * source.size) > max(step, 2):
                own = source.start % chip.grf // apart == destination.start // step % (chip.grf // apart)
                if not own or apart > 4 * step or (source.size == 2 and apart > 4):
                    yield "this packing of bytes or words needs the source's offset to match the destination's"


@lru_cache(maxsize=1 << 16)
def check(instruction: Instruction, chip: Chip) -> tuple[str, ...]:
    destination = instruction.destination
    if not destination:
        return ()
    found = list(_types(instruction, destination, chip))
    if instruction.lanes > 32 or instruction.channel % instruction.lanes:
        found.append("the first channel is not a multiple of the lanes")
    elif instruction.lanes * max(each.size for each in instruction.operands) > 2 * chip.grf:
        found.append("the lanes of its widest type fill more than two registers")
    if not destination.region[0]:
        found.append("a destination's stride is never 0")
    if any(source.file == "null" for source in instruction.sources):
        found.append("null is not a source")
    for operand in instruction.operands:
        if operand.stored:
            found += _region(operand, chip)
    if instruction.lanes > 1 and destination.stored:
        found += _places(instruction, destination, chip)
    return tuple(found)
