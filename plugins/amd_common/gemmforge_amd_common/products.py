"""The instructions that an atom stands for: one, on the matrix unit, or a few for each of a lane's sums.

A `Product` is an atom's `details`. It names registers by their word in a lane's fragment or accumulator.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import attrs

from gemmforge.core.layout import ROW, Layout
from gemmforge.core.target import Atom
from gemmforge.core.types import C64, C128, E2M1, E2M3, E3M2, E4M3, E5M2, F32, DType
from gemmforge.machine.program import Register
from gemmforge_amd_common.integers import Integers
from gemmforge_amd_common.isa import HALVES, SIGN

PROMOTED = 128  # DeepSeek's block along k
_ODD_BYTES = {True: 0x09030801, False: 0x0C030C01}  # v_perm_b32 selectors that extend them to 16 bits, by signedness


class Factor(NamedTuple):
    """Consecutive words of a fragment as they are, or what `make` turns any words and `option` into."""

    words: Sequence[int]
    make: Callable[[Integers, list[Register], int], Register] | None = None
    option: int = 0


class Step(NamedTuple):
    total: range
    first: Factor
    second: Factor
    modifiers: str = ""


class Site(NamedTuple):
    """The words of one product, for one step along k."""

    total: range
    first: range
    second: range
    below: int  # from the first factor's words to those of the lane's next row
    conjugate: tuple[bool, bool]
    part: int  # of the burst


@attrs.frozen
class Product:
    """One instruction for each site. A matrix instruction is one site."""

    mnemonic: str
    modifiers: str = ""
    rows: ClassVar[int] = 1  # of a lane's, that a vector site covers

    def at(self, site: Site) -> Iterator[Step]:
        yield Step(site.total, Factor(site.first), Factor(site.second), self.modifiers)

    def sums(self, atom: Atom) -> int:
        """How many of a lane's sums one site has."""
        return self.rows if atom.vector else atom.accumulator.size("register")

    def steps(self, atom: Atom, sum_bits: int, part: int, conjugate: tuple[bool, bool]) -> list[Step]:
        """For one atom of the burst. Those that add to the same sum lie far apart."""
        assert atom.first and atom.second
        down, across = _rows(atom.first), _rows(atom.second)
        widths = [atom.first.size("register") // down * each.bits // 32 for each in atom.types[:2]]
        size, pitch = self.sums(atom) * sum_bits // 32, widths[0] * atom.burst
        sites: list[Site] = []
        for j, i in itertools.product(range(across), range(0, down, self.rows)):
            first, second = (_span(row * pitch + part * each, each) for row, each in zip((i, j), widths, strict=True))
            sites.append(Site(_span(size * len(sites), size), first, second, pitch, conjugate, part))
        return [step for steps in zip(*map(self.at, sites), strict=True) for step in steps]


def _rows(factor: Layout) -> int:
    return math.prod(digit.size for digit in factor.digits("register") if digit.axis == ROW)


def _span(start: int, size: int) -> range:
    return range(start, start + size)


@attrs.frozen
class Scaled(Product):
    """A matrix instruction that takes a register of scales for each factor. A burst's atoms take its bytes in turn."""

    scales: Layout = attrs.field(kw_only=True)  # of one instruction, over rows and blocks of k

    def at(self, site: Site) -> Iterator[Step]:
        high, low = divmod(site.part, 2)
        byte = f"op_sel:[{low},{low},0] op_sel_hi:[{high},{high},0] " * self.mnemonic.startswith("v_mfma")
        yield Step(site.total, Factor(site.first), Factor(site.second), (byte + self.modifiers).strip())


def scaled_forms(
    product: Scaled,
    formats: Callable[[int, int], str],
    factor: Callable[[DType], Layout],
    sums: Layout,
    cycles: int,
    evidence: str,
) -> Iterator[Atom]:
    """The 16×16×128 atom of each pair of formats. It takes twice `cycles` if either has 8 bits."""
    for (a, first), (b, second) in itertools.product(enumerate((E4M3, E5M2, E2M3, E3M2, E2M1)), repeat=2):
        yield Atom(
            f"{product.mnemonic}.{first}_{second}",
            (16, 16, 128),
            (first, second, F32),
            factor(first),
            factor(second),
            sums,
            cycles * (2 if 8 in (first.bits, second.bits) else 1),
            evidence,
            scale_block=32,
            details=attrs.evolve(product, modifiers=formats(a, b)),
        )


def promoting_form(atom: Atom) -> Atom:
    """An 8-bit float atom with a burst of PROMOTED along k, whose sums `promoting` multiplies by f32 scales."""
    product = atom.details or Product(atom.name.partition(".")[0])
    return attrs.evolve(
        atom,
        name=f"{atom.name}.promoting",
        burst=PROMOTED // atom.shape[2],
        scale_block=PROMOTED,
        float_scales=True,
        details=product,
    )


class Complex(Product):
    """Four real products. A site's real parts come before its imaginary ones; the first factor takes every sign."""

    def at(self, site: Site) -> Iterator[Step]:
        whole = (site.total, site.first, site.second)
        total, first, second = ((each[: len(each) // 2], each[len(each) // 2 :]) for each in whole)
        for x, y in itertools.product((0, 1), repeat=2):
            negative = x * y ^ x * site.conjugate[0] ^ y * site.conjugate[1]
            yield Step(total[x ^ y], Factor(first[x], _negated if negative else None), Factor(second[y]))


class PackedSingles(Product):
    """Two rows at once, by one element of an aligned pair."""

    rows = 2

    def at(self, site: Site) -> Iterator[Step]:
        (first,), (second,) = site.first, site.second
        pair = Factor((first, first + site.below), _gathered)
        yield Step(site.total, pair, Factor(_span(second & -2, 2)), _broadcast(second % 2))


class PackedHalves(Product):
    """Two rows at once, by each half of a word in turn."""

    rows = 2

    def at(self, site: Site) -> Iterator[Step]:
        (first,) = site.first
        for half, selector in enumerate(HALVES):
            pair = Factor((first, first + site.below), _permuted, selector)
            yield Step(site.total, pair, Factor(site.second), _broadcast(half))


class Mixed(Product):
    """Each half of a word in turn, into an f32."""

    def at(self, site: Site) -> Iterator[Step]:
        for half in (0, 1):
            modifiers = f"op_sel:[{half},{half},0] op_sel_hi:[1,1,0]"
            yield Step(site.total, Factor(site.first), Factor(site.second), modifiers)


@attrs.frozen
class Extended(Product):
    """Bytes of either sign, as 16-bit integers: the even ones, then the odd ones."""

    signed: tuple[bool, bool] = (True, True)

    def at(self, site: Site) -> Iterator[Step]:
        for make in (_even_bytes, _permuted):
            first, second = (_ODD_BYTES[each] for each in self.signed)
            yield Step(site.total, Factor(site.first, make, first), Factor(site.second, make, second))


@attrs.frozen
class Biased(Product):
    """Unsigned bytes on a unit that takes signed ones: u = (u − 128) + 64 + 64, in three products."""

    unsigned: int = 0  # which factor

    def at(self, site: Site) -> Iterator[Step]:
        for make, option in ((_flipped, 0x80808080), (_constant, 0x40404040), (_constant, 0x40404040)):
            first, second = (
                Factor(words, make, option) if side == self.unsigned else Factor(words)
                for side, words in enumerate((site.first, site.second))
            )
            yield Step(site.total, first, second)


def _broadcast(half: int) -> str:
    return f"op_sel:[0,{half},0] op_sel_hi:[1,{half},1]"


def _gathered(integers: Integers, words: list[Register], _: int) -> Register:
    return integers.code.copy(integers.code.vgpr(len(words)), words)


def _negated(integers: Integers, words: list[Register], _: int) -> Register:
    return _gathered(integers, [*words[:-1], integers.code.vector("v_xor_b32", SIGN, words[-1])], 0)


def _flipped(integers: Integers, words: list[Register], bits: int) -> Register:
    return _gathered(integers, [integers.code.vector("v_xor_b32", bits, word) for word in words], 0)


def _constant(integers: Integers, words: list[Register], bits: int) -> Register:
    code, size = integers.code, len(words)
    return integers.shared((bits, size, "factor"), frozenset(), lambda: code.copy(code.vgpr(size), [bits] * size))


def _permuted(integers: Integers, words: list[Register], selector: int) -> Register:
    return integers.code.vector("v_perm_b32", words[-1], words[0], integers.constant(selector))


def _even_bytes(integers: Integers, words: list[Register], selector: int) -> Register:
    return _permuted(integers, [integers.code.vector("v_lshlrev_b32", 8, words[0])], selector)


def complex_form(atom: Atom) -> Atom:
    """The complex atom that four of an f32 or f64 one make, if that takes one element of each factor from a lane."""
    dtype, mnemonic = C64 if atom.types[2] == F32 else C128, atom.name.partition(".")[0]
    return attrs.evolve(
        atom,
        name=f"{mnemonic}.{dtype}",
        types=(dtype,) * 3,
        cycles=4 * atom.cycles,
        burst=atom.burst // 2,
        details=Complex(mnemonic),
    )
