"""Instructions that reach global memory: scalar, global and buffer accesses, and loads straight into LDS."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmforge.emulation import POISON
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator import tensor
from gemmforge_amd_common.emulator.elements import SUFFIX, lander, stored, width_of
from gemmforge_amd_common.emulator.values import allow, i64, reader, u8, u32
from gemmforge_amd_common.emulator.waves import Array, Step, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction
from gemmforge_amd_common.listing.operands import Operand

_NAME = re.compile(rf"(buffer|global)_(load|store)_(lds_|async_to_lds_)?{SUFFIX}")
_ATOMICS: dict[str, tuple[np.ufunc, type]] = {
    "global_atomic_add_f32": (np.add, np.float32),
    **dict.fromkeys(("global_atomic_smax", "global_atomic_max_i32"), (np.maximum, np.int32)),
}


class Reach(NamedTuple):
    """The pieces of memory that an instruction touches: whole accesses, or their dwords if a range check cuts one."""

    addresses: Array  # waves × lanes × pieces
    width: int
    live: Array | None  # None if all are
    cut: Array | None = None  # pieces that straddle the end of a buffer


Locator = Callable[[Waves], Reach]


def build_scalar(instruction: Instruction, chip: Chip) -> Step:
    allow(instruction, "offset")
    if not re.fullmatch(r"s_load_b\d{2,}", instruction.name) or width_of(instruction.name) < 4:
        raise CheckFailed("unknown instruction")
    (result,), (base, offset) = instruction.outputs, instruction.inputs
    pointer, immediate = reader(base, "i64", chip), instruction.number("offset") + int(offset.value)
    variable = reader(offset._replace(value=0), "u32", chip)

    def step(waves: Waves) -> None:
        addresses = (pointer(waves) + variable(waves) + immediate)[:, 0]
        if (addresses % 4).any():
            raise CheckFailed("a scalar load must be aligned to 4 bytes")
        words = waves.residents.owners.load(addresses, 4 * result.size, waves.workgroups, waves.at).view(u32)
        waves.s[result.first : result.first + result.size, :, 0] = words.T

    return step


def build(instruction: Instruction, chip: Chip) -> Step:
    if instruction.name.startswith("tensor"):
        return tensor.build(instruction, chip)
    if re.match(r"(buffer|global)_(wb|inv|gl._inv|prefetch)", instruction.name):
        return lambda waves: None
    if instruction.name in _ATOMICS and not instruction.outputs:
        return _atomic(instruction, chip)
    match = _NAME.fullmatch(instruction.name)
    if not match:
        raise CheckFailed("unknown instruction")
    space, suffix, width, operands = match[1], match[4], width_of(match[4]), list(instruction.inputs)
    allow(instruction, "offset", *(["offen", "lds"] if space == "buffer" else ["scale_offset"]))
    locator = _buffer if space == "buffer" else _global
    if match[2] == "store":
        data = stored(operands.pop(space == "global"), suffix)
        locate = locator(instruction, chip, width, *operands)
        return lambda waves: _store(waves, locate(waves), data)
    if instruction.outputs:
        land, locate = lander(instruction.outputs[0], suffix, chip), locator(instruction, chip, width, *operands)
        return lambda waves: land(waves, _load(waves, locate(waves)))
    target = operands.pop(0 if instruction.counter == "async" else -1)
    return _into_lds(instruction, chip, suffix, target, locator(instruction, chip, width, *operands))


def _atomic(instruction: Instruction, chip: Chip) -> Step:
    """Without the old value. On gfx12 the default scope is one compute unit (RDNA4 ISA, 4.1.1, and LLVM's output)."""
    allow(instruction, "offset", "scale_offset")
    if chip.generation == 12 and instruction.modifiers.get("scope") not in ("SCOPE_DEV", "SCOPE_SYS"):
        raise CheckFailed("an atomic without device scope races with other compute units")
    (vector, source, scalar), (update, dtype) = instruction.inputs, _ATOMICS[instruction.name]
    locate, data = _global(instruction, chip, 4, vector, scalar), stored(source, "b32")

    def step(waves: Waves) -> None:
        reach = locate(waves)
        live = np.ones(reach.addresses.shape, bool) if reach.live is None else reach.live
        addresses = reach.addresses[live]
        values: Array = np.ascontiguousarray(data(waves)).view(dtype)[live]
        if (addresses % 4).any():
            raise CheckFailed("an atomic must be aligned")
        if addresses.size:
            waves.residents.owners.update(addresses, update, values, waves.workgroups[live.nonzero()[0]], waves.at)

    return step


def _global(instruction: Instruction, chip: Chip, width: int, vector: Operand, scalar: Operand) -> Locator:
    based = scalar.kind == "s"
    read, base = reader(vector, "u32" if based else "i64", chip), reader(scalar, "i64", chip)
    offset, scale = instruction.number("offset"), width if "scale_offset" in instruction.modifiers else 1

    def locate(waves: Waves) -> Reach:
        lanes, live = read(waves).astype(i64, copy=False), None if waves.active is None else waves.active[..., None]
        if based and chip.family == "cdna5" and (lanes[..., None] >> 31).any(where=True if live is None else live):
            raise CheckFailed("the guide and LLVM disagree on whether a 32-bit offset is signed")
        return Reach((base(waves) + offset + lanes * scale)[..., None], width, live)

    return locate


@lru_cache(maxsize=256)
def _buffers(descriptors: bytes, chip: Chip) -> tuple[Array, Array]:
    """The base and size that each wave's raw buffer descriptor gives."""
    low, high, third, flags = np.frombuffer(descriptors, u32).reshape(4, -1, 1).astype(i64)
    if chip.family == "cdna5":
        if (flags >> 6).any():
            raise CheckFailed("the descriptor is not that of a raw buffer")
        return low | (high & 0x1FFFFFF) << 32, high >> 25 | third << 7 | flags << 39
    for word in set(flags.ravel().tolist()):
        if not (word >> 15 & 15 and not word >> 23 & 1 if chip.cdna else word >> 12 & 63 and word >> 28 == 3):
            raise CheckFailed(f"{word:#x} is not the last word of a raw buffer's descriptor")
    if np.count_nonzero(high >> 16):
        raise CheckFailed("a raw buffer's descriptor has a 48-bit base and no stride")
    return low | high << 32, third


def _buffer(
    instruction: Instruction, chip: Chip, width: int, vector: Operand, descriptor: Operand, scalar: Operand
) -> Locator:
    if ("offen" in instruction.modifiers) != (vector.kind == "v"):
        raise CheckFailed("a buffer access has a vector offset exactly if it has `offen`")
    read, soffset = reader(vector, "u32", chip), reader(scalar, "u32", chip)
    immediate, words = np.full(chip.lanes, instruction.number("offset")), slice(descriptor.first, descriptor.first + 4)
    piece, shifted = min(width, 4), scalar.kind == "s" or bool(scalar.value)

    def locate(waves: Waves) -> Reach:
        base, size = _buffers(waves.s[words].tobytes(), chip)
        offsets = np.add(read(waves), immediate, out=np.empty(waves.v.shape[1:], i64))
        total = offsets + soffset(waves) if shifted else offsets
        inside, active = total <= size - width, waves.active
        if np.count_nonzero(inside) == inside.size:
            return Reach((base + total)[..., None], width, None if active is None else active[..., None])
        unclear = ~inside if active is None else active & ~inside
        # Out of range by the full sum; but is it, if the sum wraps at 32 bits, or if CDNA leaves soffset out?
        least = total if chip.family == "cdna5" else total & 0xFFFFFFFF
        unclear &= (np.minimum(least, offsets) if chip.cdna and shifted else least) < size
        if not np.count_nonzero(unclear):
            return Reach((base + total)[..., None], width, (inside if active is None else inside & active)[..., None])
        if np.count_nonzero(unclear & ((total != least) | ((total != offsets) & chip.cdna))):
            raise CheckFailed("documents disagree on whether this is in range: its offset wraps, or soffset decides")
        starts, size = total[..., None] + np.arange(0, width, piece), size[..., None]
        live, wanted = starts <= size - piece, True if active is None else active[..., None]
        return Reach(base[..., None] + starts, piece, live & wanted, ~live & (starts < size) & wanted)

    return locate


def _load(waves: Waves, reach: Reach) -> Array:
    load, groups = waves.residents.owners.load, waves.workgroups
    if reach.live is None:
        data = load(reach.addresses, reach.width, groups.reshape(-1, *[1] * (reach.addresses.ndim - 1)), waves.at)
    else:
        data = np.zeros((*reach.addresses.shape, reach.width), u8)
        if np.count_nonzero(reach.live):
            data[reach.live] = load(reach.addresses[reach.live], reach.width, groups[reach.live.nonzero()[0]], waves.at)
        if reach.cut is not None and waves.chip.cdna:
            data[reach.cut] = POISON  # zero by LLVM's reports, and memory's own bytes by the guide's formula
    return data.reshape(*waves.v.shape[1:], -1)


def _store(waves: Waves, reach: Reach, data: Callable[[Waves], Array]) -> None:
    if reach.cut is not None and waves.chip.cdna and reach.cut.any():
        raise CheckFailed("documents disagree on whether a dword that straddles the end of a buffer is stored")
    live = np.ones(reach.addresses.shape, bool) if reach.live is None else reach.live
    rows = live.nonzero()[0]
    if rows.size:
        residents, addresses = waves.residents, reach.addresses[live]
        residents.memory.scatter(addresses, data(waves).reshape(*live.shape, -1)[live])
        group = residents.ids[waves.group[rows]]
        residents.owners.record(addresses, reach.width, group, waves.index[rows], waves.barriers, waves.at)


def _into_lds(instruction: Instruction, chip: Chip, suffix: str, target: Operand, locate: Locator) -> Step:
    """On CDNA a wave's data lands from M0 on, lane after lane; on gfx1250 each lane names its own place."""
    width, base = width_of(suffix), reader(target, "u32", chip)
    places = np.full(chip.lanes, instruction.number("offset"))
    if instruction.counter != "async":
        if width not in chip.lds_load_widths:
            raise CheckFailed(f"{chip.name} cannot load {width} bytes a lane into LDS")
        places += np.arange(chip.lanes) * (16 if width > 4 else 4)

    def step(waves: Waves) -> None:
        reach = locate(waves)
        if (reach.addresses % min(width, 4)).any(where=True if reach.live is None else reach.live):
            raise CheckFailed("no document promises that a load into LDS works from an unaligned address")
        data = _load(waves, reach)
        if width < 4 and chip.cdna:
            data = data.view(f"{suffix[0].replace('b', 'u')}{width}").astype(u32)
        waves.residents.shared.write(waves.access(instruction.counter), base(waves) + places, data, waves.active)

    def step_within_lds(waves: Waves) -> None:
        """A lane that names a place beyond the chip's LDS is dropped (CDNA5 3.3.3), which is how Triton masks."""
        active, within = waves.active, base(waves) + places < chip.lds
        waves.active = within if active is None else within & active
        step(waves)
        waves.active = active

    return step if chip.cdna else step_within_lds
