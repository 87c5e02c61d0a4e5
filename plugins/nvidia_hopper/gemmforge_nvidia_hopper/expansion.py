"""Codes of 4 and 8 bits on their way from shared memory into the registers of `wgmma`'s first operand.

A lane needs two neighbouring codes of every eight. It takes them from their plain order with `prmt`, and makes a pair
of 16-bit floats of them by putting the codes into the mantissa of a constant, which one exact `fma` takes off again
together with the zero point.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import attrs
import numpy as np

from gemmforge.core import ir
from gemmforge.core.edges import Access
from gemmforge.core.expr import Expr, Integer
from gemmforge.core.layout import ROW
from gemmforge.core.scaling import Scaling, carried
from gemmforge.core.strategy import Route
from gemmforge.core.types import BF16, E2M1, E4M3, E5M2, E8M0, F16, I4, I8, U4, U8, DType
from gemmforge_nvidia_hopper import tma
from gemmforge_nvidia_hopper.ptx import HALVES, Register, Scalar
from gemmforge_nvidia_hopper.scales import Entries
from gemmforge_nvidia_hopper.target import ATOM_ROWS, NARROW, WARP, WARPGROUP, expansion_gain
from gemmforge_nvidia_hopper.vectors import in_bytes

if TYPE_CHECKING:
    from gemmforge_nvidia_hopper.selector import Selector

_OVERHEAD = 1  # instructions for each pair of codes, as ptxas's loops have them: wgmma, its descriptors, and addresses
_AND_XOR = 0xF0 & 0xCC ^ 0xAA  # lop3's truth table
_WITHIN_FOUR = 0x1C03  # shfl's segments
# 48 + 8 × the value of each e2m1 code, as bytes: four in a word, and two words for each sign.
_E2M1 = ((0x3C38_3430, 0x6050_4840), (0x2428_2C30, 0x0010_1820))


class Form(NamedTuple):
    """For the two halves of a word: number × factor + offset is the code, over the target's `expansion_gain`."""

    instructions: float  # that make the word, for the cost model
    offset: tuple[float, float] = (0, 0)
    factor: tuple[float, float] = (1, 1)
    flip: int = 0  # the bits that are XORed into the codes
    high: int = 0  # the byte that is put above each code


# A byte's high code stays at bits 4 to 7. In bf16 those reach the exponent, and are linear only as a subnormal number,
# which no factor makes more than a quarter of the code. They are negated too, so offset - zero point has eight bits.
FORMS = {
    (U4, F16): Form(2.25, (-1024, -64), flip=0x5400_6400),
    (I4, F16): Form(2.25, (-1032, -72), flip=0x5480_6408),
    (U4, BF16): Form(2.25, (143 / 4, 15 / 4), (1 / 4, 2.0**127), 0x80F0_C30F),
    (I4, BF16): Form(2.25, (135 / 4, 7 / 4), (1 / 4, 2.0**127), 0x8070_C307),
    (E2M1, F16): Form(3.75, (-134, -134), (1 / 8, 1 / 8), high=0x64),
    (E2M1, BF16): Form(3.75, (-22, -22), (1 / 8, 1 / 8), high=0x43),
    (U8, F16): Form(2, (-1024, -1024), high=0x64),
    (I8, F16): Form(3, (-1152, -1152), flip=0x0080_0080, high=0x64),
    (U8, BF16): Form(5, (128, 128), flip=0x0080_0080, high=0x43),
    (I8, BF16): Form(5, high=0x43),
    (E4M3, F16): Form(2),
    (E4M3, BF16): Form(5),
    (E5M2, F16): Form(2),
    (E5M2, BF16): Form(5),
}
# A power of two can be the `fma`'s factor, and scale its offset exactly. At this size none overflows or loses a bit.
MXFP4 = Form(3.75, (-22 / 32, -22 / 32), high=0x3F)


def _form(codes: DType, fed: DType, scaling: Scaling | None) -> Form:
    return MXFP4 if scaling and (codes, fed, scaling.scale) == (E2M1, BF16, E8M0) else FORMS[codes, fed]


class Reader:
    """Makes each atom's four words when they are asked for, so that few are alive at a time."""

    def __init__(self, selector: Selector, view: ir.View) -> None:
        assert view.source is not None
        self.selector, self.writer = selector, selector.writer
        self.codes, self.fed = view.operand.matrix.dtype, selector.atom.types[0]
        self.view = attrs.evolve(view, source=in_bytes(view.source), skip=view.skip // self.codes.packing)
        self.layout = selector.dealt(selector.atom.accumulator, ROW)
        self.shifted = isinstance(selector.arrangements[view.operand], tma.Classes)
        self.quad = selector.lane % 4
        scaling = carried(selector.program.problem)[view.operand.axis]
        self.form = _form(self.codes, self.fed, scaling) if self.fed.bits > 8 else Form(0)
        self.gain = expansion_gain(self.codes, self.fed, scaling.scale if scaling else None)
        self.parts = {part: Entries(selector, view, part, self.fed) for part in (scaling.parts if scaling else ())}
        self._make = functools.cache(self.writer.make)  # for what neighbouring words share
        self._loaded: dict[Expr | Register, list[Register]] = {}

    def words(self, top: int, k: int) -> list[Register]:
        """Of the atom at these rows and k."""
        rows, first = self._rows(top), top + self.selector.wave * ATOM_ROWS
        if self.fed.bits == 8:
            return self._whole(first, rows, k)
        expand = self._bytes if self.codes.bits == 8 else self._floats if self.codes == E2M1 else self._nibbles
        pairs = [expand(first, rows[each], each, k) for each in (0, 1)]
        if self.form is MXFP4:
            factors = self._powers(top, k)
            return [self.writer.make("fma.rn.bf16x2", pairs[x][half], *factors[x]) for half in (0, 1) for x in (0, 1)]
        return [self._scaled(pairs[each][half], rows[each], k) for half in (0, 1) for each in (0, 1)]

    def prefetch(self, top: int, ks: range) -> None:
        """Starts the loads of 4-bit codes, which have the least time to spare. ptxas moves none across a wait."""
        for row, k in itertools.product(self._rows(top), ks[::32] if self.codes.bits == 4 and not self.shifted else ()):
            self._packed(row, k)
            if self.form is MXFP4:
                self._powers(top, k)
            for entries in self.parts.values() if self.form is not MXFP4 else ():
                entries(row, k)

    # From shared memory

    def _rows(self, top: int) -> list[Expr]:
        own = (self.layout.coordinates(lane=self.selector.lane, register=each)[ROW] for each in (0, 2))
        return [top + self.selector.wave * ATOM_ROWS + row for row in own]

    def _load(self, opcode: str, address: Expr) -> list[Register]:
        if address not in self._loaded:
            self._loaded[address] = [self.writer.new() for _ in range(4)]
            self.writer.emit(opcode, self._loaded[address], self.writer.address(address))
        return self._loaded[address]

    def _turned(self, top: Integer, k: Integer) -> list[Register]:
        """Of codes contiguous along the rows: lane 8i + j names a k, and word i gets a lane's two rows of two k."""
        address = self.selector.element_address(self.view, top + self.selector.lane // WARP * 16, k)
        return self._load("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", address)

    def _byte(self, row: Expr, column: Expr) -> Register:
        return self.writer.make(
            "ld.shared.u8", self.writer.address(self.selector.element_address(self.view, row, column))
        )

    def _packed(self, row: Expr, k: int) -> tuple[list[Register], Integer]:
        """Of an atom's row of 4-bit codes: two words, and which of their bytes is the lane's own."""
        if self.shifted:
            return [self._byte(row, k // 2 + half + self.quad) for half in (0, 4)], 0
        vector = self._load("ld.shared.v4.b32", self.selector.element_address(self.view, row, k // 32 * 16))
        return vector[k % 32 // 8 :][:2], self.quad

    def _whole(self, top: Integer, rows: list[Expr], k: int) -> list[Register]:
        """For 8-bit atoms, whose words have four neighbours along k."""
        writer, lane = self.writer, self.selector.lane
        if self.view.operand.k_major:
            places = ((row, k + half + self.quad * 4) for half in (0, 16) for row in rows)
            return [self._straddling(self.selector.element_address(self.view, *place)) for place in places]
        # Half the lanes get their two pairs of k the other way round, which keeps each matrix's rows in separate banks.
        words = self._turned(
            top, k + lane // 16 % 2 * 16 + lane // 2 % 4 * 4 + (lane // 8 + lane // 4) % 2 * 2 + lane % 2
        )
        selectors = [writer.integer(0x6420 + 0x1111 * each + self.quad // 2 * (0x2064 - 0x6420)) for each in (0, 1)]
        return [writer.make("prmt.b32", *words[half:][:2], each) for half in (0, 2) for each in selectors]

    def _straddling(self, start: Expr) -> Register:
        writer, slack = self.writer, start % 4
        words = [
            writer.make("ld.shared.b32", writer.address(start - slack + each)) for each in (0, 4)[: 1 + (slack.hi > 0)]
        ]
        return writer.make("shf.r.wrap.b32", *words, writer.integer(slack * 8)) if slack.hi else words[0]

    # To a row's two pairs of numbers

    def _nibbles(self, top: Integer, row: Expr, side: int, k: int) -> list[Register]:
        make, (words, own) = self.writer.make, self._packed(row, k)
        doubled = (make("prmt.b32", word, 0, self.writer.integer(own * 0x1111)) for word in words)
        return [make("lop3.b32", each, 0x00F0_000F, self.form.flip, _AND_XOR) for each in doubled]

    def _floats(self, top: Integer, row: Expr, side: int, k: int) -> list[Register]:
        """e2m1 codes serve as `prmt`'s selectors, where a set sign bit gives 0: one look-up for either sign."""
        make, (words, own) = self.writer.make, self._packed(row, k)
        codes = make("prmt.b32", *words, self.writer.integer(own * 0x11 + 0x40))
        signs = zip(_E2M1, (codes, make("xor.b32", codes, 0x8888)), strict=True)
        lows = make("add.s32", *(make("prmt.b32", self._held(low), high, each) for (low, high), each in signs))
        return [make("prmt.b32", lows, self.form.high, each) for each in ("0x4140", "0x4342")]

    def _held(self, constant: int) -> Scalar:
        """In a way that ptxas cannot see through: it would move a constant into a new register before each use."""
        writer, either = self.writer, self.writer.integer(self.quad % 2 * 4 + 0x3210)
        return writer.values.share(constant, frozenset(), lambda: writer.make("prmt.b32", constant, constant, either))

    def _bytes(self, top: Integer, row: Expr, side: int, k: int) -> list[Register]:
        if self.shifted:
            pairs = ([self._byte(row, k + half + self.quad * 2 + each) for each in (0, 1)] for half in (0, 8))
            return [self._widened(self.writer.make("prmt.b32", *pair, 0x40), 0, 1) for pair in pairs]
        if self.view.operand.k_major:
            addresses = (self.selector.element_address(self.view, row, k + half + self.quad * 2) for half in (0, 8))
            return [self._widened(self.writer.make("ld.shared.u16", self.writer.address(x)), 0, 1) for x in addresses]
        words = self._turned(top, k // 32 * 32 + self.selector.lane % WARP)
        return [self._widened(word, side, side + 2) for word in words[k % 32 // 8 :][:2]]

    def _widened(self, word: Register, low: int, high: int) -> Register:
        """Of two of a word's bytes."""
        writer, make, flip = self.writer, self.writer.make, self.form.flip
        if not self.codes.integer:
            both = make("cvt.u16.u32", word if high == 1 else make("prmt.b32", word, 0, low | high << 4), kind="b16")
            pair = make(f"cvt.rn.f16x2.{self.codes}x2", both)
            if self.fed == F16:
                return pair
            writer.emit("mov.b32", halves := [writer.new("b16"), writer.new("b16")], pair)
            return make("cvt.rn.bf16x2.f32", *(make("cvt.f32.f16", half) for half in halves[::-1]))
        pair = make("prmt.b32", word, self.form.high, 0x4040 | low | high << 8)
        if self.fed == F16:
            return make("xor.b32", pair, flip) if flip else pair
        # bf16 has room for seven bits: (128 + those) - (128 or 256, by the eighth)
        return make(
            "sub.rn.bf16x2", make("and.b32", pair, 0xFF7F_FF7F), make("lop3.b32", pair, 0xFF80_FF80, flip, _AND_XOR)
        )

    # To values

    def _constant(self, pair: tuple[float, float]) -> Register:
        return self._make("mov.b32", int(np.array(pair, np.float32).astype(self.fed.numpy).view(np.int32)[0]))

    def _powers(self, top: int, k: int) -> list[tuple[Register, Register]]:
        """The factor and offset of each row. A row's four lanes each convert the scales of one block in four."""
        make, entries = self._make, self.parts["scale"]
        block = entries.table.grain[1]
        lanes = 1 if self.view.shape[1] % (4 * block) else 4
        first = k // (lanes * block) * lanes * block if lanes > 1 else k
        both = make(
            "prmt.b32", *(entries(row, first + self.quad % lanes * block) for row in self._rows(top)), HALVES[0]
        )
        if lanes > 1:
            both = make("shfl.sync.idx.b32", both, k // block % lanes, _WITHIN_FOUR, "0xffffffff")
        offsets = make("mul.rn.bf16x2", both, self._constant(MXFP4.offset))
        return list(zip(self._doubled(both), self._doubled(offsets), strict=True))

    def _doubled(self, word: Register) -> list[Register]:
        """Each half of it in both halves, which ptxas folds into the instruction that reads them."""
        if word not in self._loaded:
            self.writer.emit("mov.b32", halves := [self.writer.new("b16"), self.writer.new("b16")], word)
            self._loaded[word] = [self.writer.make("mov.b32", [each, each]) for each in halves]
        return self._loaded[word]

    def _scaled(self, word: Register, row: Expr, k: int) -> Register:
        form, make = self.form, self.writer.make
        fma, mul = f"fma.rn.{self.fed}x2", f"mul.rn.{self.fed}x2"
        zero, offset = self.parts.get("zero"), self._constant(form.offset)
        scale = self.parts["scale"](row, k) if "scale" in self.parts else None
        minus = self._constant((-1 / self.gain, -1 / self.gain))
        # A zero point joins the offset where their sum is exact.
        joins = zero and zero.table.dtype.integer and (self.codes, self.fed) != (I4, BF16)
        if zero and joins:
            offset = self._make(fma, zero(row, k), minus, offset)
        if joins or any(form.offset):
            word = make(fma, word, self._constant(form.factor), offset)
        if zero and not joins:
            word = make(fma, zero(row, k), minus, word)
        return make(mul, word, scale) if scale else word


def objection(access: Access) -> str | None:
    if not access.expanding or (access.dtype, access.fed) not in FORMS:
        return "it expands i4, u4, e2m1, i8, u8, e4m3 and e5m2 operands to bf16 or f16"
    if access.route != Route.DIRECT:
        return "the operand must pass through registers"
    if access.strategy.tile[2] % (32 * access.strategy.teams):
        return "it reads 32 of k at a time"
    if access.scaling and access.scaling.block[1] % access.atom.shape[2]:
        return f"its groups along k are multiples of {access.atom.shape[2]}"
    return None


def cycles(access: Access, singly: bool = False) -> float:
    """That expanding a step's tile takes; with `singly`, a byte at a time."""
    form, strategy = _form(access.dtype, access.fed, access.scaling), access.strategy
    pair = form.instructions + any(form.offset) + bool(access.scaling and access.scaling.scale and form is not MXFP4)
    pair += singly * (0.75 if access.dtype.bits == 4 else 2) + _OVERHEAD
    scales = 8 / math.gcd(access.scaling.block[1], strategy.tile[2]) if access.scaling else 0
    issued = math.prod(access.shape) * (pair / 2 + scales) / WARPGROUP
    waves = ("one_wave", "two_waves", "three_waves")[min(strategy.waves[strategy.swap] * strategy.teams, 3) - 1]
    multiplying = math.prod(access.shape) / (ATOM_ROWS * access.atom.shape[2]) * access.atom.cycles
    return issued * NARROW[waves] + multiplying * NARROW["beside"]
