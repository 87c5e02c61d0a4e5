"""The matrix instructions that each family has, and what their names and operands say of them."""

import re
from typing import NamedTuple

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.instruction import Instruction

_NAME = re.compile(
    r"v_(?:mfma|wmma)(?:_scale)?_([a-z]+\d+)_(\d+)x\d+x(\d+)(?:_\d+b)?_?([a-z]+\d+|f8f6f4)(?:_([a-z]+8))?(?:_1k)?"
)
_SELECTED = ("fp8", "bf8", "fp6", "bf6", "fp4")  # by cbsz and blgp; WMMA spells them out
_BITS = {"f64": 64, "f32": 32, "xf32": 32, "i32": 32, "f16": 16, "bf16": 16, "fp6": 6, "bf6": 6, "fp4": 4, "iu4": 4}

# The depths of each kind of operand; on CDNA at 16x16, with half of each at 32x32 and a shallow form in many blocks.
_CDNA: dict[str, tuple[int, ...]] = {"f32": (4,), "f64": (4,), "f16": (16,), "bf16": (16,)}
_FP8: dict[str, tuple[int, ...]] = dict.fromkeys(("fp8", "bf8"), (64, 128))
_RDNA: dict[str, tuple[int, ...]] = {"f16": (16,), "bf16": (16,), "iu8": (16,), "iu4": (16,)}
_DEPTHS: dict[str, dict[str, tuple[int, ...]]] = {
    "cdna2": {**_CDNA, "bf16": (8, 16), "i8": (16,)},
    "cdna3": {**_CDNA, "xf32": (8,), "i8": (32,), "fp8": (32,), "bf8": (32,)},
    "cdna4": {**_CDNA, "f16": (16, 32), "bf16": (16, 32), "i8": (32, 64), "fp8": (32,), "bf8": (32,), "f8f6f4": (128,)},
    "rdna3": _RDNA,
    "rdna4": {**_RDNA, "iu4": (16, 32), "fp8": (16,), "bf8": (16,)},
    "cdna5": {"f32": (4,), "f16": (32,), "bf16": (32,), "iu8": (64,), **_FP8, "f8f6f4": (128,)},
}


class Form(NamedTuple):
    """`blocks` products of size × depth by depth × size."""

    size: int
    depth: int
    blocks: int
    a: str
    b: str
    d: str
    selects: bool  # whether modifiers choose the operands' formats


def bits(kind: str) -> int:
    return _BITS.get(kind, 8)


def form_of(instruction: Instruction, chip: Chip) -> Form:
    match = _NAME.fullmatch(instruction.name)
    if not match or chip.cdna != instruction.name.startswith("v_mfma"):
        raise CheckFailed(f"unknown matrix instruction on {chip.name}")
    d, size, depth, a = match[1], int(match[2]), int(match[3]), match[4]
    blocks = instruction.outputs[0].size * 32 * chip.lanes // (size * size * bits(d)) if chip.cdna else 1
    if a == "f64" and size == 4:
        raise CheckFailed("the 4x4 form of f64 has a layout of its own, which is not emulated")
    full_depth = depth * blocks * size // 16
    known = full_depth in _DEPTHS[chip.family].get(a, ()) or (a, full_depth) in chip.more_depths
    if not known and not (blocks > 1 and a in ("i8", "bf16") and depth <= 4):
        raise CheckFailed(f"{chip.name} has no such matrix instruction")
    if a != "f8f6f4":
        return Form(size, depth, blocks, a, match[5] or a, d, False)
    if chip.cdna:
        a, b = (_SELECTED[instruction.number(modifier)] for modifier in ("cbsz", "blgp"))
    else:
        a, b = (instruction.modifiers.get(f"matrix_{each}_fmt", "fp8")[-3:].lower() for each in "ab")
    return Form(size, depth, blocks, a, b, d, True)
