"""Turns an ALU instruction into a step: finds its operation, and applies its encoding's modifiers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator import lanes, packed
from gemmforge_amd_common.emulator.arithmetic import LOGIC, OPERATIONS, Operation
from gemmforge_amd_common.emulator.values import TYPES, Reader, Writer, allow, i32, reader, u32, writer
from gemmforge_amd_common.emulator.waves import Step, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction
from gemmforge_amd_common.listing.operands import EXEC, Operand, register

_SIGNED_IMMEDIATE = re.compile(r"s_(movk|addk|mulk|cmpk_\w+)_i32")
_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}
_SDWA = ("dst_sel", "dst_unused", "src0_sel", "src1_sel")


def build(instruction: Instruction, chip: Chip) -> Step:
    if instruction.pair:
        return _dual(instruction, chip)
    if step := lanes.build(instruction, chip):
        return step
    compute, writers = packed.build(instruction, chip) or _plain(instruction, chip)
    if len(writers) == 1:
        (write,) = writers
        return lambda waves: write(waves, compute(waves))

    def write_all(waves: Waves) -> None:
        for write, value in zip(writers, [np.array(value) for value in compute(waves)], strict=True):
            write(waves, value)

    return write_all


def _dual(instruction: Instruction, chip: Chip) -> Step:
    """Both halves read before either writes."""
    (x, (write_x,)), (y, (write_y,)) = (packed.build(half, chip) or _plain(half, chip) for half in instruction.pair)

    def step(waves: Waves) -> None:
        second = np.array(y(waves))
        write_x(waves, x(waves))
        write_y(waves, second)

    return step


def _operation(instruction: Instruction, chip: Chip) -> tuple[Operation, Sequence[Operand], Sequence[Operand]]:
    """What it computes, and its results and sources with the implicit ones spelled out."""
    name, outputs, inputs = instruction.name, instruction.outputs, instruction.inputs
    exec_mask = register("s", EXEC, chip.lanes // 32)
    if match := re.fullmatch(r"s_(\w+)_saveexec_b(\d+)", name):
        logic, kind = LOGIC[match[1]], f"u{match[2]}"
        saving = Operation((kind, kind, "scc"), (kind, kind), lambda a, old: (old, (new := logic(a, old)), new != 0))
        return saving, (*outputs, exec_mask), (*inputs, exec_mask)
    if match := re.fullmatch(r"v_bitop[23]_b(\d+)", name):
        kind, table = f"u{match[1]}", instruction.number("bitop3")
        return Operation((kind,), (kind,) * len(inputs), lambda *values: _truth_table(table, *values)), outputs, inputs
    operation = OPERATIONS.get(name.replace("v_cmpx", "v_cmp"))
    if operation is None:
        raise CheckFailed("unknown instruction")
    function = operation.function
    if name.startswith("v_cmpx"):
        if outputs:
            operation = Operation(("mask", "mask"), operation.sources, lambda a, b: (function(a, b),) * 2)
        outputs = (*outputs, exec_mask)
    elif name in ("v_mad_u64_u32", "v_mad_i64_i32") and len(outputs) == 1:
        outputs = (*outputs, Operand("none"))
    elif _SIGNED_IMMEDIATE.fullmatch(name):
        inputs = tuple(each._replace(value=(int(each.value) & 0xFFFF ^ 0x8000) - 0x8000) for each in inputs)
    return operation, outputs, inputs


def _truth_table(table: int, a: Any, b: Any, c: Any = None) -> Any:
    result = a & 0
    c = result if c is None else c
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _plain(instruction: Instruction, chip: Chip) -> tuple[Reader, list[Writer]]:
    (results, sources, function), outputs, inputs = _operation(instruction, chip)
    narrow = any(kind.endswith("16") for kind in results + sources)
    allow(instruction, "bitop3", "clamp", *_SDWA, *lanes.DPP, *["op_sel"] * narrow)
    if len(inputs) != len(sources) - ("scc" in sources):
        raise CheckFailed(f"{len(inputs)} sources for {instruction.name}")
    high, modifiers = instruction.flags("op_sel"), instruction.modifiers
    readers = [
        _part_reader(source, kind, chip, modifiers[f"src{place}_sel"])
        if f"src{place}_sel" in modifiers
        else reader(source, kind, chip, bool(high[place]))
        for place, (source, kind) in enumerate(zip(inputs, sources, strict=False))
    ]
    if "scc" in sources:
        readers.append(lambda waves: waves.scc)
    # gfx9's two-source 16-bit instructions clear the other half of the result; all others keep it.
    keeps = not chip.cdna or len(inputs) == 3 or instruction.name in ("v_add_i16", "v_sub_i16")
    half = "h" if high[min(len(inputs), 3)] else "l" if keeps else ""
    writers = [writer(result, kind, chip, half) for result, kind in zip(outputs, results, strict=False)]
    if modifiers.get("dst_sel", "DWORD") != "DWORD":
        writers[0] = _part_writer(outputs[0], results[0], chip, modifiers)
    if modifiers.keys() & lanes.DPP:
        readers[0], writers = lanes.shuffled(instruction, chip, readers[0], writers)
    if "clamp" in modifiers:
        function = _clamped(function, instruction.name, results[0])
    if results[-1] == "scc":
        writers.append(_set_scc)
    elif results[-1] == "nonzero":
        writers = [_setting_scc(writers[0])]
    return _applied(function, readers), writers


def _applied(function: Callable[..., Any], readers: list[Reader]) -> Reader:
    """The common lengths are spelled out, since this is the emulator's innermost call."""
    match readers:
        case [a]:
            return lambda waves: function(a(waves))
        case [a, b]:
            return lambda waves: function(a(waves), b(waves))
    return lambda waves: function(*[read(waves) for read in readers])


def _set_scc(waves: Waves, value: Any) -> None:
    waves.scc[:] = value


def _setting_scc(write: Writer) -> Writer:
    def write_both(waves: Waves, value: Any) -> None:
        waves.scc[:] = value != 0
        write(waves, value)

    return write_both


def _clamped(function: Callable[..., Any], name: str, kind: str) -> Callable[..., Any]:
    if kind.startswith("f"):
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    if not re.fullmatch(r"v_(add|sub|subrev)_[iu](16|32)", name):
        raise CheckFailed("unknown modifier `clamp`")
    limits = np.iinfo(TYPES[kind])
    return lambda a, b: function(a.astype(np.int64), b).clip(limits.min, limits.max)


def _part_reader(source: Operand, kind: str, chip: Chip, part: str) -> Reader:
    """SDWA: a byte or word of the source stands for all of it."""
    offset, width = _PARTS[part]
    word, dtype = reader(source._replace(neg=False, abs=False), "i32" if source.sext else "u32", chip), TYPES[kind]

    def read(waves: Waves) -> Any:
        value = (word(waves) << (32 - offset - width) >> (32 - width)).astype(f"u{dtype.itemsize}").view(dtype)
        value = abs(value) if source.abs else value
        return -value if source.neg else value

    return reader(source, kind, chip) if isinstance(source.value, float) else read


def _part_writer(result: Operand, kind: str, chip: Chip, modifiers: dict[str, str]) -> Writer:
    offset, width = _PARTS[modifiers["dst_sel"]]
    write, dtype, unused = writer(result, "u32", chip), TYPES[kind], modifiers.get("dst_unused", "UNUSED_PRESERVE")
    keep = ~u32((1 << width) - 1 << offset) if unused == "UNUSED_PRESERVE" else u32(0)

    def write_part(waves: Waves, value: Any) -> None:
        top = value.astype(dtype).view(f"u{dtype.itemsize}").astype(u32) << (32 - width)
        part = (top.view(i32) if unused == "UNUSED_SEXT" else top) >> (32 - width) << offset
        write(waves, part.view(u32) | waves.v[result.first] & keep)

    return write_part
