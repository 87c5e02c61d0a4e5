"""Arithmetic instructions."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import attrs
import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.emulator.threads import Array, Bunch, Step
from gemmforge_intel_xe.emulator.values import narrow, reader, stored, widen
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import FLOATS, Instruction, Operand

Function = Callable[..., Any]
_WORD = 0xFFFFFFFF
_DENORMALS = 0x4C0  # in cr0, for half, single and double precision
_COMPARISONS: dict[str, Function] = {"eq": np.equal, "ne": np.not_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"lt": np.less, "le": np.less_equal}
_LOGICAL: dict[str, Function] = {"not": np.invert, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_MATH: dict[str, Function] = {"inv": np.reciprocal, "log": np.log2, "exp": np.exp2, "sqt": np.sqrt}
_MATH["rsqt"] = lambda a: 1 / np.sqrt(a)
_PLAIN: dict[str, Function] = {
    **_LOGICAL,
    "mov": lambda a: a,
    "add": np.add,
    "addc": np.add,
    "subb": np.subtract,
    "mul": np.multiply,
    "add3": lambda a, b, c: a + b + c,
    "mad": lambda a, b, c: a + b * c,
    "avg": lambda a, b: (a + b + 1) >> 1,
    "frc": lambda a: a - np.floor(a),
    "rndu": np.ceil,
    "rndd": np.floor,
    "rnde": np.rint,
    "rndz": np.trunc,
    "lzd": lambda a: 32 - np.frexp(a & _WORD)[1].astype(np.int64),
    "fbl": lambda a: np.frexp(a & -a & _WORD)[1].astype(np.int64) - 1,
    "cbit": lambda a: np.bitwise_count(a & _WORD).astype(np.int64),
    "bfrev": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
}


def _shift(instruction: Instruction) -> Function:
    bits = 8 * instruction.sources[0].size
    limit = 63 if any(each.size == 8 for each in instruction.operands[:2]) else 31
    ones = (1 << max(bits, 32)) - 1

    def rotated(a: Array, count: Array) -> Any:
        a, count = a & (1 << bits) - 1, count % bits
        return a << count | a >> bits - count

    shifts: dict[str, Function] = {
        "shl": lambda a, b: a << (b & limit),
        "asr": lambda a, b: (a << 64 - bits >> 64 - bits) >> (b & limit),
        "shr": lambda a, b: ((a.view(np.uint64) & ones) >> (b & limit).view(np.uint64)).view(np.int64),
        "rol": rotated,
        "ror": lambda a, b: rotated(a, -b),
    }
    return shifts[instruction.opcode]


def _truth_table(table: int, *sources: Array) -> Any:
    def term(row: int) -> Any:
        return reduce(np.bitwise_and, [each if row >> n & 1 else ~each for n, each in enumerate(sources)])

    return reduce(np.bitwise_or, [term(row) for row in range(8) if table >> row & 1], sources[0] & 0)


def _dot(instruction: Instruction, addend: Array, *factors: Array) -> Any:
    kinds = ("b" if source.type == "d" else "B" for source in instruction.sources[1:])
    left, right = (each.astype("I", order="C")[..., None].view(kind) for each, kind in zip(factors, kinds, strict=True))
    return addend + (left.astype(np.int64) * right).sum(axis=-1)


def _function(instruction: Instruction, chip: Chip) -> Function:
    opcode, condition = instruction.opcode, instruction.condition
    if opcode in ("mach", "macl"):
        high = opcode == "mach" and (chip.wide or instruction.writes_accumulator)
        return lambda a, b: a * b >> 32 * high
    if opcode == "sel":
        return np.fmin if condition in ("lt", "le") else np.fmax
    if opcode == "csel":
        return lambda a, b, c: np.where(_COMPARISONS[condition](c, 0), a, b)
    if opcode == "math":
        return _MATH[str(instruction.function)]
    if opcode == "bfn":
        return partial(_truth_table, int(instruction.function))
    if opcode == "dp4a":
        return partial(_dot, instruction)
    return _COMPARISONS[condition] if opcode == "cmp" else _PLAIN.get(opcode) or _shift(instruction)


def _write(bunch: Bunch, operand: Operand, values: Array, enabled: Array | None) -> None:
    if operand.stored:
        target = stored(operand)(bunch)
        np.copyto(target, values, "unsafe", True if enabled is None else enabled)


def _copy(instruction: Instruction, destination: Operand, source: Operand) -> Step:
    """A mov within one type keeps every bit, of a NaN too."""
    kind = {1: "B", 2: "H", 4: "I", 8: "Q"}[source.size]
    target, constant = stored(destination, kind), np.array(source.start if source.file == "imm" else 0, kind)
    read = stored(source, kind) if source.stored else lambda bunch: constant

    def step(bunch: Bunch) -> None:
        enabled = bunch.enabled(instruction)
        np.copyto(target(bunch), read(bunch), where=True if enabled is None else enabled)

    return step


def _rounds_toward_zero(bunch: Bunch) -> bool:
    control = bunch.control
    if control & _DENORMALS != _DENORMALS:
        raise CheckFailed("float arithmetic flushes denormals, until cr0 says otherwise")
    if control & 0x31 not in (0, 0x30):
        raise CheckFailed(f"unknown float mode {control:#x} in cr0")
    return control & 0x30 == 0x30


def _accumulate(bunch: Bunch, opcode: str, accumulator: Operand, values: list[Array], enabled: Array | None) -> None:
    """What the instruction does with acc0 without naming it. Only the low 32 bits of its lanes are kept."""
    a, b = values
    if opcode in ("mach", "macl"):
        wrong = (stored(accumulator)(bunch) - a * (b & 0xFFFF)) & _WORD != 0
        if (wrong if enabled is None else wrong & enabled).any():
            raise CheckFailed("acc0 does not hold the product with the low word of src1")
        _write(bunch, accumulator, a * b, enabled)
    else:
        _write(
            bunch, accumulator, (a & _WORD) + (b & _WORD) >> 32 if opcode == "addc" else a & _WORD < b & _WORD, enabled
        )


def prepare(instruction: Instruction, chip: Chip) -> Step:
    opcode, destination, sources = instruction.opcode, instruction.destination, instruction.sources
    assert destination
    kind, saturate, first = destination.type, instruction.saturate, sources[0]
    modified = saturate or first.negate or first.absolute or instruction.condition or instruction.writes_accumulator
    if opcode == "mov" and first.type == kind and not modified:
        return _copy(instruction, destination, first)
    readers, function = [reader(source, opcode in _LOGICAL) for source in sources], _function(instruction, chip)
    chooses = opcode == "sel" and not instruction.condition
    flags = instruction.condition if opcode not in ("sel", "csel") else ""
    implicit = opcode in ("mach", "macl", "addc", "subb")
    accumulator = instruction.accumulator(chip.grf) if implicit or instruction.writes_accumulator else None
    rounds = kind in FLOATS and opcode not in ("cmp", "sel", "csel")
    wraps = not saturate and not any(each.type in FLOATS for each in instruction.operands)

    if wraps and destination.stored and not (chooses or instruction.condition or accumulator):
        target = stored(destination)

        def integer_step(bunch: Bunch) -> None:
            enabled, result = bunch.enabled(instruction), function(*[read(bunch) for read in readers])
            if enabled is None:
                target(bunch)[...] = result
            else:
                np.copyto(target(bunch), result, "unsafe", enabled)

        return integer_step

    bits = attrs.evolve(destination, type={1: "b", 2: "w", 4: "d", 8: "q"}[destination.size])

    def step(bunch: Bunch) -> None:
        values, enabled = [read(bunch) for read in readers], bunch.enabled(instruction, not chooses)
        result = np.where(bunch.predicate(instruction), *values) if chooses else function(*values)
        if opcode == "cmp":
            _write(bunch, bits, -result.view(np.int8), enabled)
            bunch.set_flags(instruction, result, enabled)
            return
        result = narrow(result, kind, saturate, rounds and _rounds_toward_zero(bunch))
        if accumulator and implicit:
            _accumulate(bunch, opcode, accumulator, values, enabled)
        elif accumulator:
            _write(bunch, accumulator, result, enabled)
        _write(bunch, destination, result, enabled)
        if flags:
            bunch.set_flags(instruction, _COMPARISONS[flags](widen(result, kind), 0), enabled)

    return step
