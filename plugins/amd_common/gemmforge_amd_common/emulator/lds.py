"""LDS instructions, and the bank conflicts that they cause."""

import re

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator import lanes
from gemmforge_amd_common.emulator.elements import SUFFIX, lander, stored, width_of
from gemmforge_amd_common.emulator.values import allow, reader
from gemmforge_amd_common.emulator.waves import Array, Step, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction

_NAME = re.compile(rf"ds_(load|store)_(2addr_)?(stride64_)?{SUFFIX}")


def build(instruction: Instruction, chip: Chip) -> Step:
    if step := lanes.build(instruction, chip):
        return step
    match = _NAME.fullmatch(instruction.name)
    if not match:
        raise CheckFailed("unknown instruction")
    loads, double, suffix = match[1] == "load", bool(match[2]), match[4]
    width, address = width_of(suffix), reader(instruction.inputs[0], "u32", chip)
    fields = ("offset0", "offset1") if double else ("offset",)
    allow(instruction, *fields)
    offsets = [instruction.number(field) * (width if double else 1) * (64 if match[3] else 1) for field in fields]
    alignment = width if double or suffix.startswith("tr") else 1

    def places(waves: Waves) -> list[Array]:
        each = [(address(waves) + offset).astype(np.intp) for offset in offsets]
        if alignment > 1 and (each[0] % alignment).any(where=True if waves.active is None else waves.active):
            raise CheckFailed(f"its addresses must be aligned to {alignment} bytes")
        if (conflicts := waves.residents.conflicts) is not None:
            extra = sum(conflict_cycles(chip, one, width, loads, waves.active) for one in each)
            conflicts[waves.at] = conflicts.get(waves.at, 0) + extra
        return each

    def load(waves: Waves) -> None:
        shared, access = waves.residents.shared, waves.access("lds")
        parts = [shared.read(access, one, width, waves.active) for one in places(waves)]
        land(waves, np.concatenate(parts, axis=-1) if double else parts[0])

    def store(waves: Waves) -> None:
        for one, data in zip(places(waves), sources, strict=True):
            waves.residents.shared.write(waves.access("lds"), one, data(waves), waves.active)

    if loads:
        land = lander(instruction.outputs[0], f"b{16 * width}" if double else suffix, chip)
        return load
    sources = [stored(source, suffix) for source in instruction.inputs[1:]]
    return store


def conflict_cycles(chip: Chip, addresses: Array, width: int, loads: bool, active: Array | None) -> int:
    """The cycles, beyond one for each phase, that the waves spend because lanes want different words of one bank.

    Where no measurement gives the phases, they are taken to be as many consecutive lanes as fill the banks.
    """
    wide = chip.family != "cdna4" or (loads and width >= 8)  # gfx950 serves the others from 32 banks
    banks, words = chip.banks if wide else 32, -(-width // 4)
    if loads and width == 16 and chip.wide_phases:
        phases = np.array(
            [[first + lane for lane in phase] for first in range(0, chip.lanes, 32) for phase in chip.wide_phases]
        )
    else:
        phases = np.arange(chip.lanes).reshape(-1, min(banks // (4 if words == 3 else words), chip.lanes))
    wanted = addresses[..., None] // 4 + np.arange(words)
    if active is not None:
        wanted[~active] = -1
    wanted = np.sort(wanted[:, phases].reshape(-1, phases.shape[1] * words), axis=1)
    distinct = np.diff(wanted, axis=1, prepend=-1) > 0
    slots = (np.arange(len(wanted))[:, None] * banks + wanted % banks)[distinct]
    depth = np.bincount(slots, minlength=len(wanted) * banks).reshape(-1, banks).max(axis=1)
    return int((depth - 1).clip(0).sum())
