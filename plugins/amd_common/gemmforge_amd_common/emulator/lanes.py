"""Instructions that move data between the lanes of a wave."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator.values import Reader, Writer, allow, reader, u32, u64, writer
from gemmforge_amd_common.emulator.waves import Array, Step, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction

# The lane that each lane reads under a DPP control, or -1 for none.
_CONTROLS: dict[str, Callable[[Array, list[int]], Array]] = {
    "quad_perm": lambda lane, n: lane & ~3 | np.array(n)[lane & 3],
    "dpp8": lambda lane, n: lane & ~7 | np.array(n)[lane & 7],
    "row_shl": lambda lane, n: np.where(lane % 16 + n[0] < 16, lane + n[0], -1),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n[0], lane - n[0], -1),
    "row_ror": lambda lane, n: lane & ~15 | (lane - n[0]) & 15,
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n[0],
    "row_share": lambda lane, n: lane & ~15 | n[0],
    "row_newbcast": lambda lane, n: lane & ~15 | n[0],
    "wave_shl": lambda lane, n: np.where(lane < 63, lane + 1, -1),
    "wave_shr": lambda lane, n: lane - 1,
}
DPP = {*_CONTROLS, "row_mask", "bank_mask", "bound_ctrl", "fi"}


def _everywhere(waves: Waves, value: Any) -> Array:
    return np.broadcast_to(value, waves.v.shape[1:])


def _fetch(waves: Waves, value: Array, source: Array, inactive_too: bool = False) -> tuple[Array, Array]:
    """Each lane's copy of its source lane's value, or zero; and whether that lane exists and is active."""
    source = _everywhere(waves, source)
    valid = source >= 0
    if waves.active is not None and not inactive_too:
        valid = valid & np.take_along_axis(waves.active, source, 1)
    fetched = np.take_along_axis(_everywhere(waves, value), source, 1)
    return np.where(valid, fetched, np.zeros((), fetched.dtype)), valid


def shuffled(instruction: Instruction, chip: Chip, read: Reader, writers: list[Writer]) -> tuple[Reader, list[Writer]]:
    """DPP: the first source comes from another lane, and a lane that has none keeps its result register."""
    lane, modifiers = np.arange(chip.lanes), instruction.modifiers
    (control,) = modifiers.keys() & _CONTROLS
    source = _CONTROLS[control](lane, [int(n, 0) for n in re.findall(r"\w+", modifiers[control])])
    enabled = instruction.number("row_mask", 15) >> lane // 16 & instruction.number("bank_mask", 15) >> lane // 4 % 4
    inactive_too, zeros = bool(instruction.number("fi")), "bound_ctrl" in modifiers or control == "dpp8"

    def masked(write: Writer) -> Writer:
        def write_enabled(waves: Waves, value: Any) -> None:
            active, writes = waves.active, (enabled & 1 == 1) & (_fetch(waves, lane, source, inactive_too)[1] | zeros)
            waves.active = writes if active is None else writes & active
            write(waves, value)
            waves.active = active

        return write_enabled

    return lambda waves: _fetch(waves, read(waves), source, inactive_too)[0], [masked(write) for write in writers]


def build(instruction: Instruction, chip: Chip) -> Step | None:
    name, lane = instruction.name, np.arange(chip.lanes)
    if not re.match(r"v_(read|write|perm)(first)?lane|v_mbcnt|ds_(bpermute|swizzle)", name):
        return None
    allow(instruction, *["offset"] * name.startswith("ds_"))
    sources = [reader(source, "u32", chip) for source in instruction.inputs]
    write, first = writer(instruction.outputs[0], "u32", chip), instruction.outputs[0].first

    def gathering(value: Reader, source: Reader, inactive_too: bool = False, columns: int | None = None) -> Step:
        return lambda waves: write(
            waves, _fetch(waves, value(waves), source(waves).astype(np.intp) % chip.lanes, inactive_too)[0][:, :columns]
        )

    def write_lane(waves: Waves) -> None:
        np.copyto(waves.v[first], sources[0](waves), where=lane == sources[1](waves) % chip.lanes)

    def within_rows(waves: Waves) -> Any:
        waves.need_all_lanes()
        selects = sources[2](waves).astype(u64) << 32 | sources[1](waves)
        return (selects >> (lane % 16 * 4).astype(u64) & 15).astype(np.intp) | lane & ~15 ^ 16 * ("x16" in name)

    match name:
        case "v_readfirstlane_b32":
            first_active = lambda waves: lane[0] if waves.active is None else waves.active.argmax(1)[:, None]  # noqa: E731
            return gathering(sources[0], first_active, True, 1)
        case "v_readlane_b32":
            return gathering(sources[0], sources[1], True, 1)
        case "v_writelane_b32":
            return write_lane
        case "v_mbcnt_lo_u32_b32" | "v_mbcnt_hi_u32_b32":
            below = np.array([(1 << n) - 1 >> 32 * ("hi" in name) & 0xFFFFFFFF for n in range(chip.lanes)], u32)
            return lambda waves: write(waves, np.bitwise_count(sources[0](waves) & below) + sources[1](waves))
        case "v_permlane16_b32" | "v_permlanex16_b32":
            return gathering(sources[0], within_rows)
        case "v_permlane16_swap_b32" | "v_permlane32_swap_b32":
            return _swap(instruction, lane & int(name[10:12]) != 0)
        case "ds_bpermute_b32":
            offset = instruction.number("offset")
            return gathering(sources[1], lambda waves: sources[0](waves) + offset >> 2)
        case "ds_swizzle_b32":
            pattern = _swizzle(instruction.modifiers.get("offset", "0"), lane)
            return gathering(sources[0], lambda waves: pattern)
    raise CheckFailed("unknown instruction")


def _swap(instruction: Instruction, upper: Array) -> Step:
    """The first register's upper lanes trade places with the second's lower ones."""

    def step(waves: Waves) -> None:
        waves.need_all_lanes()
        a, b = (waves.v[each.first] for each in instruction.outputs)
        a[:, upper], b[:, ~upper] = b[:, ~upper], a[:, upper]

    return step


def _swizzle(offset: str, lane: Array) -> Array:
    if match := re.fullmatch(r"swizzle\(SWAP, ?(\d+)\)", offset):
        return lane ^ int(match[1])
    if not offset[0].isdigit() or (code := int(offset, 0)) >= 0xC000:
        raise CheckFailed("unknown swizzle")
    if code & 0x8000:
        return lane & ~3 | code >> 2 * (lane & 3) & 3
    return lane & ~31 | (lane & code & 31 | code >> 5 & 31) ^ code >> 10 & 31
