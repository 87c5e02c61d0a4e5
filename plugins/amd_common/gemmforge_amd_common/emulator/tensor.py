"""gfx1250's tensor data mover (CDNA5 10.11), for two-dimensional tiles."""

import numpy as np

from gemmforge.emulation import Access
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator.values import allow, u8
from gemmforge_amd_common.emulator.waves import Step, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction


def build(instruction: Instruction, chip: Chip) -> Step:
    allow(instruction)
    groups = [each for each in instruction.inputs if each.kind == "s"]
    if instruction.name != "tensor_load_to_lds" or [each.size for each in groups] != [4, 8]:
        raise CheckFailed("unknown instruction: only tensor loads with a two-dimensional descriptor are emulated")

    def step(waves: Waves) -> None:
        group, agent, time, seen = waves.access("tensor")
        for wave in range(waves.count):
            words = (waves.s[each.first : each.first + each.size, wave, 0].tobytes() for each in groups)
            row = slice(wave, wave + 1)
            _copy(
                waves,
                Access(group[row], agent[row], time, seen[row]),
                *(int.from_bytes(each, "little") for each in words),
            )

    return step


def _bits(word: int, high: int, low: int) -> int:
    return word >> low & (1 << high - low + 1) - 1


def _copy(waves: Waves, access: Access, first: int, second: int) -> None:
    if _bits(first, 31, 0) == 0:  # a count of 0 is a null tensor
        return
    if _bits(first, 31, 0) != 1 or first >> 121 != 2 << 5:
        raise CheckFailed("a tensor descriptor has count 1, type 2 and no other flag in its first group")
    if _bits(second, 15, 0) or _bits(second, 19, 18) or _bits(second, 159, 144):
        raise CheckFailed("multicast, barrier arrival, iteration and a third dimension are not emulated")
    size = 1 << _bits(second, 17, 16)
    row_bytes, rows = _bits(second, 127, 112) * size, _bits(second, 143, 128) or 1
    held_bytes, held_rows = min(_bits(second, 79, 48) * size, row_bytes), min(_bits(second, 111, 80), rows)
    if not row_bytes:
        return
    tile = np.zeros((rows, row_bytes), u8)
    if held_bytes and held_rows:
        starts = _bits(first, 120, 64) + np.arange(held_rows) * _bits(second, 207, 160) * size
        group = waves.residents.ids[access.group]
        tile[:held_rows, :held_bytes] = waves.residents.owners.load(starts, held_bytes, group, waves.at)
    # The pad fields count dwords, as a power of two from 2 and from 1, the way LLVM's and Triton's descriptors do.
    interval, padding = 8 << _bits(second, 24, 22), 4 * (_bits(second, 31, 25) + 1) * _bits(second, 20, 20)
    if padding and row_bytes % 4:
        raise CheckFailed("a padded tile's rows must be a multiple of 4 bytes")
    offsets = np.arange(0, tile.size, np.gcd.reduce([tile.size, interval if padding else 16, 16]))
    waves.residents.shared.write(access, (_bits(first, 63, 32) + offsets + offsets // interval * padding)[None], tile)
