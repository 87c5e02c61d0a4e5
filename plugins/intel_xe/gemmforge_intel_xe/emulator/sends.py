"""Messages: block and scattered accesses, fences, the barrier's signal and the end of a thread."""

from functools import partial

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.emulator import surfaces
from gemmforge_intel_xe.emulator.groups import READS, WRITES
from gemmforge_intel_xe.emulator.threads import POISON, Array, Bunch, Step, store, workgroups
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import Instruction
from gemmforge_intel_xe.reader.messages import Message

_LOCAL = 1 << 28  # Intel's compiler sets this bit in local pointers, and the hardware ignores it


def _arguments(bunch: Bunch, addresses: Array, width: int) -> Array:
    offsets = addresses - bunch.world.base
    if offsets.min() < 0 or offsets.max() + width > len(bunch.world.arguments):
        raise CheckFailed("a read is outside the block of arguments")
    data: Array = bunch.world.arguments[offsets[..., None] + np.arange(width)]
    return data


def _access(instruction: Instruction, message: Message, chip: Chip) -> Step:
    (destination, payload, source), token = instruction.operands, instruction.annotation.token
    lanes = 1 if message.transposed else instruction.lanes
    vector, element, slot, width = message.vector, message.element, message.slot, message.vector * message.element
    start, registers = (source.start, message.lengths[2]) if source.stored else (destination.start, message.lengths[0])
    where = payload.start + 8 * (message.operation == "oword")
    # Intel's compiler loads single dwords from any address, and vectors only from aligned ones.
    whole = vector > 1 or message.transposed or message.is_atomic
    alignment = 16 if message.operation == "oword" else element if whole else 1

    def places(bunch: Bunch) -> Array:
        """The data's registers, as threads × lanes × vector."""
        slots = bunch.bytes(start, registers * chip.grf).view(f"u{slot}")
        if message.transposed:
            return slots[:, None, :vector]
        return slots.reshape(len(slots), vector, -1)[:, :, :lanes].swapaxes(1, 2)

    def step(bunch: Bunch) -> None:
        world, enabled = bunch.world, bunch.enabled(instruction)
        if enabled is not None:
            enabled = enabled[:, :lanes]
            if not enabled.any():
                return
        addresses = bunch.bytes(where, lanes * message.address_bytes).view(f"u{message.address_bytes}").astype(np.int64)
        if message.offset[0]:
            addresses += message.offset[0]
        if message.target == "slm":
            addresses &= ~_LOCAL
        used = addresses if enabled is None else addresses[enabled]
        if alignment > 1 and np.bitwise_or.reduce(used, axis=None) % alignment:
            raise CheckFailed(f"an address is not a multiple of {alignment}")
        senders = workgroups(bunch, addresses.shape)[... if enabled is None else enabled]
        if message.is_atomic:
            function, kind = (np.add, "f") if message.operation == "atomic add" else (np.maximum, "i")
            values = places(bunch)[..., 0][... if enabled is None else enabled].ravel().view(kind)
            world.owners.update(used.ravel(), function, values, senders.ravel(), bunch.at)
            return
        if message.operation == "store":
            data = places(bunch).astype(f"u{element}", order="C")
            if message.target == "slm":
                world.groups.memory.write(world.groups.access(bunch.ids, WRITES, token), addresses, data, enabled)
            else:
                store(bunch, addresses, data, enabled)
            return
        if message.target == "slm":
            data = world.groups.memory.read(world.groups.access(bunch.ids, READS, token), addresses, width, enabled)
            data = data if enabled is None else data[enabled]
        elif message.target == "arguments":
            data = _arguments(bunch, used, width)
        else:
            data = world.owners.load(used, width, senders, bunch.at)
        if message.transposed and width < registers * chip.grf:
            rest = bunch.bytes(start + width, registers * chip.grf - width).view(np.uint16)
            rest[slice(None) if enabled is None else enabled[:, 0]] = POISON
        places(bunch)[... if enabled is None else enabled] = data.view(f"u{element}")

    return step


def _senders(bunch: Bunch, instruction: Instruction) -> Array | slice:
    enabled = bunch.enabled(instruction)
    return slice(None) if enabled is None else enabled[:, 0]


def _fence(instruction: Instruction, message: Message, chip: Chip, bunch: Bunch) -> None:
    rows = _senders(bunch, instruction)
    if message.lengths[0]:
        bunch.bytes(instruction.operands[0].start, chip.grf).view(np.uint16)[rows] = POISON
        if message.target == "slm":
            bunch.world.groups.fence(bunch.ids[rows], instruction.annotation.token)


def _signal(instruction: Instruction, barriers: int, bunch: Bunch) -> None:
    rows, groups = _senders(bunch, instruction), bunch.world.groups
    barrier, kind, producers, consumers = bunch.bytes(instruction.sources[0].start + 8, 4)[rows].T
    if ((barrier >= barriers) | (kind > 1) | (producers != groups.threads) | (consumers != groups.threads)).any():
        raise CheckFailed("the header does not name a declared barrier with all of the workgroup's threads")
    groups.signal(bunch.ids[rows], barrier)


def _end(instruction: Instruction, bunch: Bunch) -> None:
    if bunch.enabled(instruction) is not None:
        raise CheckFailed("a thread's last message must not depend on a mask")
    if (bunch.bytes(instruction.sources[0].start, 32) != bunch.world.headers[bunch.ids]).any():
        raise CheckFailed("a thread ends with a copy of the r0 that it was given")
    bunch.world.groups.end(bunch.ids)


def prepare(instruction: Instruction, message: Message, chip: Chip, barriers: int) -> Step | None:
    if message.operation.endswith("2d"):
        return surfaces.prepare(instruction, message, chip)
    if message.operation == "fence":
        return partial(_fence, instruction, message, chip)
    if message.target == "gateway":
        return partial(_end, instruction) if instruction.end else partial(_signal, instruction, barriers)
    return None if message.is_prefetch else _access(instruction, message, chip)
