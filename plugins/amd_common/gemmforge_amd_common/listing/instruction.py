"""One line of assembly, decoded into what it reads, writes, counts on and waits for."""

import re
from enum import Enum
from functools import cache, lru_cache
from typing import NamedTuple

from attrs import define

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.listing.chips import Chip
from gemmforge_amd_common.listing.operands import EXEC, M0, VCC, Operand, operand, register


class Unit(Enum):
    CONTROL = "control"
    SALU = "SALU"
    SMEM = "SMEM"
    VALU = "VALU"
    MATRIX = "matrix"
    LDS = "LDS"
    VMEM = "VMEM"

    __hash__ = object.__hash__


@define(eq=False)
class Instruction:
    text: str
    name: str  # one spelling for all chips: gfx9's for arithmetic, gfx11's for memory
    unit: Unit
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]  # as written, then the implicit ones, but for EXEC and SCC
    modifiers: dict[str, str]
    reads: int
    writes: int
    counter: str = ""  # "load", "store", "lds", "scalar", "async" or "tensor"
    waits: tuple[tuple[str, int], ...] = ()  # the most operations that each counter may leave in flight
    target: str = ""
    pair: tuple["Instruction", ...] = ()  # the two halves of a dual issue

    @property
    def drained(self) -> set[str]:
        """The fields that an `s_wait_alu` waits to be zero."""
        if self.name != "s_wait_alu":
            return set()
        if not self.inputs:
            return set(re.findall(r"depctr_(\w+)\(0\)", self.text))
        return {field for field, mask in _ALU_FIELDS.items() if not int(self.inputs[0].value) & mask}

    def number(self, modifier: str, default: int = 0) -> int:
        return int(self.modifiers[modifier], 0) if modifier in self.modifiers else default

    def flags(self, modifier: str, default: int = 0) -> list[int]:
        """A modifier such as `op_sel:[1,0]`, padded to four entries."""
        given = [int(flag) for flag in re.findall(r"\d+", self.modifiers.get(modifier, ""))]
        return given + [default] * (4 - len(given))


_TOKEN = re.compile(r"(?:[^\s,\[(]+|\[[^\]]*\]|\([^)]*\))+")
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"_(e32|e64|e64_dpp|dpp|sdwa)$", ""),
        (r"^v_dual_|(?<=^v_)accvgpr_(read|write|mov)(?=_b32)", lambda m: "v_" if m[1] is None else "mov"),
        (r"_nc_(?=[iu]\d)|_num_", "_"),
        (r"_(and|or)_not([01])_", lambda m: f"_{m[1]}n{int(m[2]) + 1}_"),
        (r"_(add|sub)(rev)?_co_ci_", lambda m: f"_{'addc' if m[1] == 'add' else 'subb'}{m[2] or ''}_co_"),
        (r"^(s_(?:add|sub)[cbk]?|v_mad)_co_", r"\1_"),
        (r"^v_dot2acc", "v_dot2c"),
        (r"^v_clz_i32", "v_ffbh"),
        (r"^s_clz_i32_u", "s_flbit_i32_b"),
        (r"^s_ctz_", "s_ff1_"),
        (r"^s_waitcnt_depctr", "s_wait_alu"),
        (r"_dword(?:x(\d+))?$", lambda m: f"_b{32 * int(m[1] or 1)}"),
        (r"_([us]?)(byte|short)(_d16(?:_hi)?)?$", lambda m: _narrow(m[1], m[2], m[3] or "")),
        (r"^ds_(read|write)", lambda m: "ds_load" if m[1] == "read" else "ds_store"),
        (r"^(ds_load|ds_store)2(st64)?", lambda m: f"{m[1]}_2addr{'_stride64' if m[2] else ''}"),
        (r"^(ds_\w+)_([biu]\d+)(_d16(?:_hi)?)$", r"\1\3_\2"),
        (r"^ds_load_b(\d+)_tr_b(\d+)$", r"ds_load_tr\2_b\1"),
        (r"^global_load_tr_b(\d+)$", lambda m: f"global_load_tr{int(m[1]) // 8}_b{m[1]}"),
        (r"(_atomic_(?:add|or|swap))_[ub]32$", r"\1"),
    )
]
_CONTROL = re.compile(
    r"s_(wait|nop|barrier|c?branch|endpgm|setprio|sleep|clause|delay_alu|sendmsg$|set_vgpr_msb|setreg|code_end|trap"
    r"|set_inst_prefetch|set_?pc)|v_nop"
)
_CACHE_CONTROL = re.compile(r"(buffer|global)_(wb|inv|gl._inv|prefetch)")
_TWO_RESULTS = re.compile(r"v_\w+_co_u32|v_div_scale|v_swap|v_permlane\d+_swap")
_ACCUMULATES = re.compile(r"v_(pk_)?f?mac_|v_dot\dc|v_swap|v_permlane\d+_swap|s_(addk|mulk|cmov|bitset|fmac)")
_ALU_FIELDS = {"sa_sdst": 0x1, "va_vcc": 0x2, "va_sdst": 0xE00, "va_vdst": 0xF000}
_COUNTERS = {
    "vmcnt": ("load",),
    "lgkmcnt": ("scalar", "lds"),
    "vscnt": ("store",),
    "loadcnt": ("load",),
    "storecnt": ("store",),
    "dscnt": ("lds",),
    "kmcnt": ("scalar",),
    "asynccnt": ("async",),
    "tensorcnt": ("tensor",),
    "xcnt": ("replay",),
}


def _narrow(sign: str, size: str, half: str) -> str:
    return f"{half}_{ {'u': 'u', 's': 'i', '': 'b'}[sign] }{8 if size == 'byte' else 16}"


class _Shape(NamedTuple):
    name: str
    unit: Unit
    results: int
    accumulates: bool = False


@cache
def _shape(mnemonic: str, chip: Chip) -> _Shape:
    name = mnemonic
    for pattern, spelling in _SPELLINGS:
        name = pattern.sub(spelling, name)
    accumulates = bool(_ACCUMULATES.match(name))
    if _CONTROL.match(name):
        return _Shape(name, Unit.CONTROL, 0)
    if name.startswith(("s_load", "s_buffer_load")):
        return _Shape(name, Unit.SMEM, 1)
    if name.startswith("s_"):
        return _Shape(name, Unit.SALU, int(not name.startswith(("s_cmp", "s_bitcmp"))), accumulates)
    if name.startswith(("v_mfma", "v_wmma")):
        return _Shape(name, Unit.MATRIX, 1)
    if name.startswith("v_cmpx") and not chip.cdna:
        return _Shape(name, Unit.VALU, 0)
    if name.startswith("v_"):
        carries = name in ("v_mad_u64_u32", "v_mad_i64_i32") and "_nc_" not in mnemonic
        return _Shape(name, Unit.VALU, 2 if carries or _TWO_RESULTS.match(name) else 1, accumulates)
    if name.startswith("ds_"):
        return _Shape(name, Unit.LDS, int(bool(re.search("load|permute|swizzle|rtn", name))))
    if name.startswith(("buffer_", "global_", "tensor_")):
        return _Shape(name, Unit.VMEM, int("_load" in name and "_lds" not in name))
    raise CheckFailed("unknown instruction")


@lru_cache(maxsize=1 << 16)
def decode(text: str, chip: Chip, high_bits: int = 0) -> Instruction:
    """`high_bits` is the immediate of the `s_set_vgpr_msb` in force."""
    if "::" in text:
        x, y = (decode(half.strip(), chip, high_bits) for half in text.split("::"))
        outputs, inputs = x.outputs + y.outputs, x.inputs + y.inputs
        reads, writes = x.reads | y.reads, x.writes | y.writes
        return Instruction(text, "v_dual", Unit.VALU, outputs, inputs, {}, reads, writes, pair=(x, y))
    mnemonic, *tokens = _TOKEN.findall(text)
    name, unit, results, accumulates = _shape(mnemonic, chip)
    operands, modifiers = [], {}
    for token in tokens:
        if found := operand(token):
            operands.append(found)
        else:
            key, _, value = token.partition(":")
            modifiers[key] = value
    if unit is Unit.CONTROL:
        reads = register("s", VCC if "vcc" in name else EXEC, chip.lanes // 32).bits if name[-1] == "z" else 0
        target = tokens[0] if "branch" in name else ""
        waits = _waits(name, text, operands, chip) if name.startswith("s_wait") else ()
        return Instruction(text, name, unit, (), tuple(operands), modifiers, reads, 0, waits=waits, target=target)

    implicit, counter = [], ""
    if unit is Unit.VMEM:
        if "lds" in modifiers or name.startswith("global_load_lds"):
            results, implicit = 0, [register("s", M0, 1)]
        elif "atomic" in name and ({"glc", "sc0"} & modifiers.keys() or "RETURN" in modifiers.get("th", "")):
            results = 1
            if name.startswith("buffer"):
                operands.insert(0, operands[0])
        counter = _vector_counter(name, results, chip)
    elif unit is Unit.LDS or unit is Unit.SMEM:
        counter = "lds" if unit is Unit.LDS else "scalar"
    elif name == "v_cndmask_b32" and len(operands) == 3:
        implicit = [register("s", VCC, chip.lanes // 32)]
    if high_bits:
        operands = _extend(operands, name, results, high_bits)
    outputs = tuple(operands[:results])
    inputs = (*operands[results:], *implicit, *(outputs if accumulates else ()))
    reads = writes = 0
    for each in inputs:
        reads |= each.bits
    for each in outputs:
        writes |= each.bits
    if name.startswith("v_cmpx") or "saveexec" in name:
        writes |= register("s", EXEC, chip.lanes // 32).bits
    return Instruction(text, name, unit, outputs, inputs, modifiers, reads, writes, counter)


def _vector_counter(name: str, results: int, chip: Chip) -> str:
    if _CACHE_CONTROL.match(name):
        return {"global_inv": "load", "global_wb": "store"}.get(name, "")
    if name.startswith("tensor"):
        return "tensor"
    if "async" in name:
        return "async"
    return "load" if results or chip.cdna else "store"


def _waits(name: str, text: str, operands: list[Operand], chip: Chip) -> tuple[tuple[str, int], ...]:
    packed = int(operands[-1].value) if operands else 0
    fields = re.findall(r"[a-z]+cnt", name.removeprefix("s_waitcnt"))
    if name != "s_waitcnt":
        counts = dict(zip(fields, (packed >> 8, packed & 0xFF) if len(fields) == 2 else (packed,), strict=False))
    elif not operands:
        counts = {field: int(count, 0) for field, count in re.findall(r"(\w+)\((\w+)\)", text)}
    elif chip.cdna:
        counts = {"vmcnt": packed & 15 | packed >> 14 << 4, "lgkmcnt": packed >> 8 & 15}
    else:
        counts = {"vmcnt": packed >> 10, "lgkmcnt": packed >> 4 & 63}
    return tuple((counter, count) for field, count in counts.items() for counter in _COUNTERS.get(field, ()))


def _extend(operands: list[Operand], name: str, results: int, high_bits: int) -> list[Operand]:
    """Gives each VGPR the high address bits of its position: sources 0 to 2, then the destination (CDNA5 3.3.2.3)."""
    if name.startswith("buffer") or "async" in name:
        results = max(results, 1)
    positions = [3] * results + [0, 1, 2] + [4] * len(operands)
    return [
        register("v", each.first + 256 * ((high_bits & 0xFF) >> 2 * position & 3), each.size)._replace(
            half=each.half, neg=each.neg, abs=each.abs
        )
        if each.kind == "v"
        else each
        for each, position in zip(operands, positions, strict=False)
    ]
