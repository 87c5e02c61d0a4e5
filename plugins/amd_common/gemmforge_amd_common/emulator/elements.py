"""How the bytes that a lane loads or stores sit in its registers, for every memory space."""

import re
from collections.abc import Callable

import numpy as np

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator.values import TYPES, bytes_of, set_words, u32, writer
from gemmforge_amd_common.emulator.waves import Array, Waves
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.operands import Operand

SUFFIX = r"((?:tr\d+_|d16_|d16_hi_)?[biu]\d+)"


def width_of(suffix: str) -> int:
    return int(re.split("[biu]", suffix)[-1]) // 8


def _need_size(registers: Operand, width: int) -> None:
    if registers.kind != "v" or registers.size != max(width // 4, 1):
        raise CheckFailed(f"{width} bytes take {max(width // 4, 1)} vector registers")


def lander(result: Operand, suffix: str, chip: Chip) -> Callable[[Waves, Array], None]:
    """Puts waves × lanes × bytes in the result."""
    width = width_of(suffix)
    _need_size(result, width)
    if suffix.startswith("tr"):
        return _transposing(result, int(suffix[2:].split("_")[0]), width, chip)
    if width >= 4:
        return lambda waves, data: set_words(waves, result, data.view(u32))
    dtype = TYPES[suffix.split("_")[-1].replace("b", "u")]
    if not suffix.startswith("d16"):
        write = writer(result, "u32", chip)
        return lambda waves, data: write(waves, data.view(dtype)[..., 0])
    write_half = writer(result, "u16", chip, "h" if "hi" in suffix else "l")
    spoil = writer(result._replace(half=""), "u32", chip)

    def land_half(waves: Waves, data: Array) -> None:
        if chip.cdna:  # with ECC on the other half is cleared, and with it off kept
            spoil(waves, np.array(0xFFFFFFFF, u32))
        write_half(waves, data.view(dtype)[..., 0])

    return land_half


def _transposing(result: Operand, bits: int, width: int, chip: Chip) -> Callable[[Waves, Array], None]:
    """Each lane fetches from its own address, then lanes trade elements."""
    count = 8 * width // bits
    lane, element = np.indices((chip.lanes, count))
    if chip.family == "cdna4" and bits in (8, 16):
        source = lane // 16 * 16 + 16 // count * element + lane % 16 // count
    elif chip.family == "cdna5" and bits == 16:
        source = lane // 8 * 8 + element
    elif chip.family == "cdna5" and bits == 8:  # as Triton's addresses imply
        source = lane // 16 * 16 + lane // 8 % 2 * 4 + element // 4 * 8 + element % 4
    else:
        raise CheckFailed(f"the lane map of this transposing load is not established on {chip.name}")
    places = source * count + lane % count

    def land(waves: Waves, data: Array) -> None:
        waves.need_all_lanes()
        set_words(waves, result, data.view(f"u{bits // 8}").reshape(waves.count, -1).take(places, axis=1).view(u32))

    return land


def stored(source: Operand, suffix: str) -> Callable[[Waves], Array]:
    """Gives the waves × lanes × bytes that a store takes from its data registers."""
    width, start = width_of(suffix), 2 * ("hi" in suffix or source.half == "h")
    _need_size(source, width)
    return lambda waves: bytes_of(waves, source)[..., start : start + width]
