"""The instructions that AMD's GPUs share, as a table, and the `Dialect` in which a family spells and limits them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping

import attrs

from gemmforge.machine.program import Counter, File, Instruction, Pipe, Register

SGPR = File("s", 102, 0)
SPECIAL = File("special", 4, 128)
VGPR = File("v", 256, 256)
AGPR = File("a", 256, 512)
SCC, M0, EXEC = 0, 1, 2  # places in SPECIAL

MOVE = "move"  # a copy between vector registers, spelled once their files are known
TO_LDS = "+lds"  # ends the name of a load that has no result in registers; it is printed last
DUAL_FMA = "v_dual_fmac_f32"  # two FMAs, with the operands of one after those of the other
BUFFER_OFFSETS = 1 << 12  # the assembler silently wraps a larger offset
GLOBAL_OFFSETS, LDS_OFFSETS = 1 << 12, 1 << 16
HALVES = (0x05040100, 0x07060302)  # v_perm_b32 selectors: the low halves of two words, and the high ones
SIGN = 1 << 31  # of a float's last word


class Kind(enum.Enum):
    """What an instruction is to the legalizer and the scheduler."""

    SCALAR = enum.auto()
    VECTOR = enum.auto()
    TRANSCENDENTAL = enum.auto()
    SCALAR_LOAD = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()
    TENSOR_LOAD = enum.auto()
    PREFETCH = enum.auto()
    LDS_READ = enum.auto()
    LDS_NARROW_READ = enum.auto()
    LDS_WRITE = enum.auto()
    CONTROL = enum.auto()
    BARRIER = enum.auto()


@attrs.frozen
class Opcode:
    """One row of the table. Results come first among the operands."""

    kind: Kind
    results: int = 1
    short: bool = False  # has a 32-bit encoding, whose first source may be a literal and whose second is a VGPR
    swapped: str | None = None  # the opcode that gives the same with the first two sources exchanged
    reads: tuple[int, ...] = ()  # special registers that it uses without naming them
    writes: tuple[int, ...] = ()


def _rows(names: str, opcode: Opcode, commutes: bool = False) -> dict[str, Opcode]:
    return {name: attrs.evolve(opcode, swapped=name) if commutes else opcode for name in names.split()}


def _each(pattern: str, parts: str) -> str:
    return " ".join(pattern.format(part) for part in parts.split())


_WIDTHS = "dword dwordx2 dwordx4"
_TESTS = "eq_u32 lt_u32 le_u32 gt_u32 ge_u32 lt_i32 le_i32 gt_i32 ge_i32"

OPCODES: Mapping[str, Opcode] = {
    **_rows("s_mov_b32 s_mov_b64 s_mul_i32 s_mul_hi_u32 s_mul_hi_i32", Opcode(Kind.SCALAR)),
    **_rows(
        "s_add_u32 s_sub_u32 s_min_u32 s_max_u32 s_min_i32 s_max_i32 s_lshl_b32 s_lshr_b32 s_ashr_i32 "
        + _each("s_{0}_b32 s_{0}_b64", "and or xor"),
        Opcode(Kind.SCALAR, writes=(SCC,)),
    ),
    **_rows("s_addc_u32 s_subb_u32", Opcode(Kind.SCALAR, reads=(SCC,), writes=(SCC,))),
    **_rows("s_cselect_b32 s_cselect_b64", Opcode(Kind.SCALAR, reads=(SCC,))),
    **_rows(_each("s_cmp_{}", _TESTS + " lg_u32"), Opcode(Kind.SCALAR, 0, writes=(SCC,))),
    **_rows(_each("s_load_{}", _WIDTHS + " dwordx8 dwordx16"), Opcode(Kind.SCALAR_LOAD)),
    **_rows("s_cbranch_scc0 s_cbranch_scc1", Opcode(Kind.CONTROL, 0, reads=(SCC,))),
    **_rows("s_branch s_endpgm", Opcode(Kind.CONTROL, 0)),
    "s_barrier": Opcode(Kind.BARRIER, 0),
    **_rows(f"{MOVE} v_mov_b32 v_readfirstlane_b32 v_cvt_f16_f32 v_cvt_f32_f16", Opcode(Kind.VECTOR, short=True)),
    **_rows(_each("v_cvt_{}", "f32_i32 f32_f64 f64_f32 f64_i32 i32_f32 i32_f64"), Opcode(Kind.VECTOR, short=True)),
    **_rows("v_cvt_f32_fp8 v_cvt_f32_bf8 v_rndne_f32 v_rndne_f64", Opcode(Kind.VECTOR, short=True)),
    **_rows(
        "v_cvt_pk_fp8_f32 v_cvt_pk_bf8_f32 v_med3_f32 v_minimum3_f32 v_maximum3_f32 v_and_or_b32 v_bfi_b32 "
        + _each("v_pk_{}", "add_f32 mul_f32 add_f16 mul_f16 mul_bf16 fma_bf16 ashrrev_i16 min_u16 sub_u16")
        + " "
        + _each("v_cvt_scalef32_pk_bf16_{0} v_cvt_scalef32_pk_f16_{0}", "fp4 fp8 bf8"),
        Opcode(Kind.VECTOR),
    ),
    **_rows(_each("v_cvt_scale_pk8_bf16_{0} v_cvt_scale_pk8_f16_{0}", "fp4 fp8 bf8"), Opcode(Kind.VECTOR)),
    "v_permlanex16_b32": Opcode(Kind.VECTOR),
    **_rows(_each("v_cmp_{0}_f32 v_cmp_{0}_f64 v_cmp_{0}_i32", "lt le eq"), Opcode(Kind.VECTOR)),
    **_rows("v_add_f64 v_mul_f64 v_fma_f64", Opcode(Kind.VECTOR)),
    # These and v_fma_f64 are atoms, which `fragments` writes as they are.
    **_rows(
        f"{DUAL_FMA} v_fmac_f32 v_pk_fma_f32 v_pk_fma_f16 v_fma_mix_f32 v_fma_mix_f32_bf16 "
        + _each("v_dot{}", "2_f32_f16 2_f32_bf16 2_i32_i16 4_i32_i8 4_u32_u8 4_i32_iu8 8_i32_i4 8_u32_u4 8_i32_iu4"),
        Opcode(Kind.VECTOR),
    ),
    **_rows(_each("v_{}_f32", "exp log rcp rsq sqrt"), Opcode(Kind.TRANSCENDENTAL, short=True)),
    **_rows(
        "v_add_u32 v_and_b32 v_or_b32 v_xor_b32 v_mul_u32_u24 v_add_f32 v_mul_f32 "
        + _each("v_min_{0} v_max_{0}", "u32 i32 f32"),
        Opcode(Kind.VECTOR, short=True),
        commutes=True,
    ),
    "v_sub_u32": Opcode(Kind.VECTOR, short=True, swapped="v_subrev_u32"),
    "v_sub_f32": Opcode(Kind.VECTOR, short=True, swapped="v_subrev_f32"),
    **_rows("v_subrev_u32 v_subrev_f32 v_lshlrev_b32 v_lshrrev_b32 v_ashrrev_i32", Opcode(Kind.VECTOR, short=True)),
    **_rows(
        "v_mul_lo_u32 v_mul_hi_u32 v_mul_hi_i32 v_add3_u32 v_lshl_or_b32 v_bfe_u32 v_alignbit_b32 v_perm_b32 "
        "v_cndmask_b32 v_med3_i32 v_fma_f32 v_cvt_pk_bf16_f32 " + _each("v_cmp_{}", _TESTS + " ne_u32 u_f32"),
        Opcode(Kind.VECTOR),
    ),
    **_rows("v_add_co_u32 v_sub_co_u32 v_addc_co_u32 v_subb_co_u32", Opcode(Kind.VECTOR, 2)),
    **_rows(_each("buffer_load_{0} global_load_{0}", "ubyte ushort " + _WIDTHS), Opcode(Kind.LOAD)),
    **_rows(_each("buffer_load_{}" + TO_LDS, _WIDTHS), Opcode(Kind.LOAD, 0, reads=(M0,))),
    **_rows(_each("buffer_store_{0} global_store_{0}", "byte short " + _WIDTHS), Opcode(Kind.STORE, 0)),
    **_rows("global_atomic_add_f32 global_atomic_smax", Opcode(Kind.STORE, 0)),
    "tensor_load_to_lds": Opcode(Kind.TENSOR_LOAD, 0),
    "global_prefetch_b8": Opcode(Kind.PREFETCH, 0),
    **_rows("ds_read_b128 ds_load_tr16_b128", Opcode(Kind.LDS_READ)),
    **_rows(
        "ds_read_b32 ds_read_b64 ds_read_b64_tr_b16 ds_read_b64_tr_b8 ds_load_tr8_b64 ds_bpermute_b32 "
        "ds_read_u8 ds_read_i8 ds_read_u16 ds_swizzle_b32",
        Opcode(Kind.LDS_NARROW_READ),
    ),
    **_rows(_each("ds_write_{}", "b8 b16 b32 b64 b128"), Opcode(Kind.LDS_WRITE, 0)),
}

_INLINE_FLOATS = frozenset(sign | bits for sign in (0, 1 << 31) for bits in (63 << 24, 127 << 23, 1 << 30, 129 << 23))


def signed(constant: int) -> int:
    """A constant's low 32 bits, as two's complement."""
    return (constant + (1 << 31)) % (1 << 32) - (1 << 31)


def is_inline(constant: int) -> bool:
    """Whether 32 bits fit in an operand field: -16 to 64, or the floats ±0.5, ±1, ±2 and ±4 (CDNA 4 ISA, 6.2.1)."""
    return -16 <= signed(constant) <= 64 or constant % (1 << 32) in _INLINE_FLOATS


def kind_of(instruction: Instruction) -> Kind | None:
    """None for a matrix instruction."""
    opcode = OPCODES.get(instruction.name)
    return opcode.kind if opcode else None


def on_matrix_unit(instruction: Instruction) -> bool:
    """A vector atom's instructions set the scheduler's clock too, but are plain VALU ones to the hardware."""
    return instruction.pipe.matrix and instruction.name not in OPCODES


def holds(operand: object, unit: int) -> bool:
    """Whether an allocated operand covers a physical unit."""
    if not isinstance(operand, Register):
        return False
    file, index = operand.place
    return 0 <= unit - file.first_unit - index < operand.size


@attrs.frozen(eq=False)
class Dialect:
    """What differs between families in how the table's instructions are encoded, spelled and waited for."""

    wave_size: int
    scalar_sources: int  # how many SGPRs and literals one vector instruction may read
    long_literals: bool  # whether 64-bit encodings take a literal
    pipes: Mapping[Kind, Pipe]
    wait: Callable[[Mapping[Counter, int]], Instruction]
    buffer_format: int  # the last word of a raw buffer descriptor
    accumulator_files: tuple[File, ...] = (VGPR,)
    spellings: Mapping[str, str] = attrs.Factory(dict)
    buffer_size_shift: int = 0  # low bits of a buffer's size that lie below the descriptor's third word
    no_offset: int | str = 0  # a buffer access's scalar offset, when there is none
    workgroup_id: int | str = 2  # the SGPR that it arrives in, or the name of a special register
    device_scope: str = ""  # the modifier without which an atomic is one only within a compute unit
    zigzag: bool = False  # whether a matrix instruction gains by sharing a factor with the one before
    two_fmas: str = ""  # an instruction that does two f32 FMAs, and is as free as one to issue beside a matrix one

    @property
    def mask_size(self) -> int:
        """The SGPRs that hold one bit for each lane."""
        return self.wave_size // 32

    def text(self, instruction: Instruction) -> str:
        """An allocated instruction in LLVM's syntax."""
        name = instruction.name
        operands = [self._operand(operand) for operand in instruction.operands]
        if name == DUAL_FMA:
            return " :: ".join(f"{name} {', '.join(half)}" for half in (operands[:3], operands[3:]))
        if name == MOVE:
            to, source = (operand.startswith(AGPR.name) for operand in operands)
            name = ("v_mov_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32")[2 * to + source]
        name, _, suffix = self.spellings.get(name, name).partition("+")
        return " ".join(filter(None, (name, ", ".join(operands), instruction.modifiers, suffix)))

    def _operand(self, operand: Register | int | str) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, int):
            return str(signed(operand)) if -16 <= signed(operand) <= 64 else hex(operand % (1 << 32))
        file, index = operand.place
        if file is SPECIAL:
            return ("scc", "m0", "exec" if self.wave_size == 64 else "exec_lo")[index]
        return f"{file.name}{index}" if operand.size == 1 else f"{file.name}[{index}:{index + operand.size - 1}]"
