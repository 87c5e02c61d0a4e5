"""Each chip's rates and latencies, and what one instruction costs. docs/amd.md gives every number's source.

Nothing here is shared with the generator, whose schedules this judges.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from attrs import evolve, frozen

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction, Unit

SIMDS = 4  # of a compute unit, or of RDNA's workgroup processor


@frozen(eq=False)
class Timing:
    """Times are in cycles, and sizes in bytes."""

    slot: int  # between two instructions of a wave, or two of one kind on a SIMD
    rates: Mapping[str, int]  # a SIMD's multiply-adds a cycle, by the kind of factor
    window: str  # what may issue in the slots of a matrix instruction; see `Cost`
    vector_delay: int  # from the end of a vector instruction until its result can be read
    scalar_latency: int
    most_waves: int  # on a SIMD
    lds_port: int  # bytes a cycle, each way, between LDS and a pair of SIMDs
    line: int  # of the first cache
    cache: int
    in_flight: float = math.inf  # of the lines that loads are waiting for
    halves: int = 1  # each with its own LDS banks and first cache
    addressing: int = 64  # bytes a cycle through the first cache
    memory_queue: int = 12
    memory_latency: int = 1000
    lds_queue: int = 8  # for a pair of SIMDs
    lds_latency: int = 64
    branch: int = 32  # if it is taken
    barrier: int = 16  # from the last arrival


_CDNA2 = Timing(4, {"f64": 32, "f32": 32, "f16": 128, "i8": 128}, "0I", 0, 4, 8, 64, 64, 16 << 10, 28 << 10)
_CDNA3 = evolve(
    _CDNA2,
    rates={"f64": 32, "f32": 32, "xf32": 128, "f16": 256, "i8": 512, "fp8": 512},
    window="0SI",
    line=128,
    cache=32 << 10,
    in_flight=44 << 10,
)
_RDNA3 = Timing(1, {"f16": 128, "i8": 128, "i4": 256}, "E", 4, 2, 16, 128, 128, 32 << 10, halves=2)
TIMINGS = {
    "cdna2": _CDNA2,
    "cdna3": _CDNA3,
    "cdna4": evolve(
        _CDNA3,
        rates={"f64": 16, "f32": 32, "f16": 512, "i8": 1024, "fp8": 1024, "fp6": 2048, "fp4": 2048},
        lds_port=128,
    ),
    "rdna3": _RDNA3,
    "rdna4": evolve(_RDNA3, rates={"f16": 256, "i8": 512, "fp8": 512, "i4": 1024}),
    "cdna5": evolve(
        _RDNA3,
        rates={"f32": 64, "f16": 1024, "i8": 1024, "fp8": 4096, "fp6": 4096, "fp4": 8192},
        window="0EIIEEIIEEIIEEII",
        halves=1,
        addressing=128,
    ),
}


class Cost(NamedTuple):
    """`window` has a letter for each slot of a matrix instruction, the last of which repeats: beside it may issue
    nothing (0), scalar instructions (S), memory instructions too (E), or vector ones as well (I).
    """

    issue: int  # until the wave's next instruction
    busy: int = 0  # until its matrix or vector unit takes the next one
    latency: int = 0  # until the registers that it writes can be read, unless a counter tells that
    multiply_adds: int = 0
    window: str = ""
    beside: str = "SEI"  # the letters of the slots in which it may issue


_MATRIX = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)(?:_\d+b)?_?(f8f6f4|[a-z]+\d+)")
_KINDS = {"bf16": "f16", "iu8": "i8", "iu4": "i4", "bf8": "fp8", "f4": "fp4"}
_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")
_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|cvt_scale_pk8)_")
_WIDE_PRODUCT = re.compile(r"v_mul_(lo|hi)_[iu]32|v_mad_[iu]64")
_MULTIPLY_ADD = re.compile(r"v_(pk_)?(?:fma|mac_|mad_[fiu](?:16|32))|v_dot(\d)")


@lru_cache(maxsize=1 << 14)
def cost_of(instruction: Instruction, chip: Chip, timing: Timing) -> Cost:
    name, unit, slot = instruction.name, instruction.unit, timing.slot
    if unit is Unit.MATRIX:
        return _matrix(instruction, chip, timing)
    if unit is Unit.VALU:
        slow = _QUARTER_RATE.match(name) or (not chip.cdna and _WIDE_PRODUCT.match(name))
        busy = slot * (32 if "f64" in name and not chip.cdna else 4 if slow else 1)
        found = (_MULTIPLY_ADD.match(each.name) for each in instruction.pair or (instruction,))
        products = sum(int(match[2] or 1 + bool(match[1])) for match in found if match)
        alone = chip.family in ("cdna3", "cdna4") and re.fullmatch(r"v_pk_\w+_f32", name)
        return Cost(slot, busy, busy + timing.vector_delay, products * chip.lanes, beside="" if alone else "I")
    if unit is Unit.LDS:  # the data of a store leaves a word at a time, after the address
        return Cost(slot * (1 + sum(each.size for each in instruction.inputs[1:])), beside="EI")
    if unit is Unit.VMEM:
        return Cost(slot, beside="EI")
    if name == "s_nop":
        return Cost(slot * (int(instruction.inputs[0].value) + 1))
    if name in ("s_delay_alu", "s_set_vgpr_msb"):
        return Cost(slot * (name != "s_delay_alu"), beside="0SEI")
    return Cost(slot, latency=timing.scalar_latency * (unit is Unit.SALU))


def _matrix(instruction: Instruction, chip: Chip, timing: Timing) -> Cost:
    if not (match := _MATRIX.match(instruction.name)):
        raise CheckFailed(f"the cycle model does not know `{instruction.name}`")
    m, n, depth, kind = int(match[1]), int(match[2]), int(match[3]), _KINDS.get(match[4], match[4])
    if selects := kind == "f8f6f4":
        fields = ("cbsz", "blgp") if chip.cdna else ("matrix_a_fmt", "matrix_b_fmt")
        given = (instruction.modifiers.get(field, "0") for field in fields)
        kind = "fp" + max((_FORMATS[int(each)] if each.isdigit() else each)[-1] for each in given)
    if kind not in timing.rates:
        raise CheckFailed(f"the cycle model knows no rate for `{instruction.name}` on {chip.name}")
    blocks = instruction.outputs[0].size * chip.lanes // (m * n * (2 if kind == "f64" else 1)) if chip.cdna else 1
    products = m * n * depth * max(blocks, 1)
    # The forms that a chip keeps from older ones are shallower, and no quicker.
    least = max(m, 8) if chip.cdna else 4 if chip.family == "cdna5" else 8
    busy, window = max(products // timing.rates[kind], least), timing.window
    if kind == "f64" or (kind == "f32" and chip.family != "cdna2"):  # these use the vector unit
        window = "0E"
    elif chip.family == "cdna5" and kind.startswith("fp"):
        window = "0EEIEEII"
    elif selects and kind == "fp8":
        window = "0SEI"
    return Cost(timing.slot, busy, busy, products, window, beside="0SEI")
