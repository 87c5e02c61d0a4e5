"""The systolic unit. How it rounds is not documented; here products are summed in float32."""

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.emulator.threads import Array, Bunch, Step
from gemmforge_intel_xe.emulator.values import STORAGE, narrow
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import FLOATS, PRECISIONS, Instruction


def _values(data: Array, kind: str) -> Array:
    """The elements in these bytes, lowest bits first, as float32."""
    if kind == "bf":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind == "tf32":
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    if kind in STORAGE:
        return data.view(STORAGE[kind]).astype(np.float32)
    bits = PRECISIONS[kind]
    raised = data[..., None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    fields: Array = raised.view("b" if kind[0] == "s" else "B") >> 8 - bits
    return fields.reshape(len(data), -1).astype(np.float32)


def _shared(bunch: Bunch, halves: Array, size: int) -> Array:
    """The src2 of a dpasw: the even thread's registers, then those of the odd one that is fused with it."""
    ids = bunch.ids
    if bunch.world.groups.threads % 2 or len(ids) % 2 or (ids[::2] ^ 1 != ids[1::2]).any():
        raise CheckFailed("the two threads of a fused pair do not reach this dpasw together")
    if size != 2 * halves.shape[1]:
        raise CheckFailed("it is not documented which thread gives the larger part of an uneven dpasw")
    return halves.reshape(len(ids) // 2, -1).repeat(2, axis=0)


def prepare(instruction: Instruction, chip: Chip) -> Step:
    (destination, addend, right, left), spans = instruction.operands, instruction.spans(chip.grf)
    rows, depth, lanes = int(instruction.function), instruction.depth, instruction.lanes
    run = 32 // PRECISIONS[right.type]  # values along k in a dword of src1

    def step(bunch: Bunch) -> None:
        if bunch.enabled(instruction) is not None:
            raise CheckFailed("a DPAS runs with some channels off")
        data = bunch.bytes(left.start, spans[3])
        if instruction.opcode == "dpasw":
            data = _shared(bunch, data, rows * depth * PRECISIONS[left.type] // 8)
        a = _values(data, left.type).reshape(-1, rows, depth // run, run)
        b = _values(bunch.bytes(right.start, spans[2]), right.type).reshape(-1, depth // run, lanes, run)
        sums = (a.reshape(-1, rows, depth) @ b.swapaxes(2, 3).reshape(-1, depth, lanes)).reshape(len(a), -1)
        before = bunch.bytes(addend.start, spans[1])
        if destination.type not in FLOATS:
            sums = sums.astype(np.int32) + (before.view(np.int32) if addend.stored else 0)
        elif addend.stored:
            sums += before.view(np.float32) if addend.type == "f" else _values(before, addend.type)
        if destination.size == 2:
            sums = narrow(sums, destination.type)
        bunch.bytes(destination.start, spans[0])[...] = sums.view(np.uint8)

    return step
