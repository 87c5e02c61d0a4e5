"""The WMMA table. Every form is 16×16; a name's part after the dot tells apart rows that share an instruction."""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import Atom
from gemmforge.core.types import BF16, E4M3, E5M2, F16, F32, I4, I8, I32, U4, U8, DType
from gemmforge_amd_common import vector
from gemmforge_amd_common.products import Scaled, promoting_form, scaled_forms

Types = tuple[DType, DType, DType]

_CALCULATOR = "AMD's matrix instruction calculator"
_SPELLINGS = {I8: "iu8", U8: "iu8", I4: "iu4", U4: "iu4", E4M3: "fp8", E5M2: "bf8"}

_INTERLEAVED_SUMS = Layout.of(lane=[(16, COLUMN, 1), (2, ROW, 1)], register=[(8, ROW, 2)])
_STACKED_SUMS = Layout.of(lane=[(16, COLUMN, 1), (2, ROW, 8)], register=[(8, ROW, 1)])


def _mixes(either: tuple[DType, DType], sums: DType) -> list[Types]:
    return [(a, b, sums) for a, b in itertools.product(either, repeat=2)]


_HALVES = [(BF16, BF16, F32), (F16, F16, F32), (F16, F16, F16), (BF16, BF16, BF16)]
_BYTES, _NIBBLES, _FP8 = _mixes((I8, U8), I32), _mixes((I4, U4), I32), _mixes((E4M3, E5M2), F32)


def _duplicated(depth: int) -> Layout:
    """Both halves of the wave hold all of k."""
    return Layout.of(lane=[(16, ROW, 1), (2, None, 0)], register=[(depth, COLUMN, 1)])


def _alternating(depth: int, run: int) -> Layout:
    """The halves of the wave take turns along k, `run` elements at a time."""
    return Layout.of(
        lane=[(16, ROW, 1), (2, COLUMN, run)], register=[(run, COLUMN, 1), (depth // run // 2, COLUMN, 2 * run)]
    )


def _rows(
    mixes: list[Types], factor: Layout, sums: Layout, cycles: int, evidence: str = _CALCULATOR, burst: int = 1
) -> Iterator[Atom]:
    depth = factor.shape[COLUMN]
    for a, b, total in mixes:
        kind = _SPELLINGS.get(a, a.name)
        second = f".{a}_{b}" if a.integer else f"_{_SPELLINGS[b]}" if a.bits == 8 else ""
        name = f"v_wmma_{total}_16x16x{depth}_{kind}{second}"
        yield Atom(name, (16, 16, depth), (a, b, total), factor, factor, sums, cycles, evidence, burst=burst)


def _chained(atom: Atom) -> Atom:
    """Two in a row along k, on a fragment that one 128-bit read fills."""
    return attrs.evolve(atom, name=f"{atom.name}.x2", burst=2)


def _vector(optional: str) -> Iterator[Atom]:
    """f32 FMAs issue two at a time. The f64 rate is Radeon's, as gfx1250's is not published."""
    return vector.atoms(32, 1, single=0.5, double=32, optional=f"v_dot4_i32_iu8 v_dot8_i32_iu4 {optional}")


def _scaled() -> Iterator[Atom]:
    """A lane of the wave's first half has all four scales of its row."""

    def formats(*numbers: int) -> str:
        names = (("FP8", "BF8", "FP6", "BF6", "FP4")[number] for number in numbers)
        return "matrix_a_fmt:MATRIX_FMT_{} matrix_b_fmt:MATRIX_FMT_{}".format(*names)

    def factor(dtype: DType) -> Layout:
        return _alternating(128, 16 if dtype.bits == 8 else 32)

    product = Scaled("v_wmma_scale_f32_16x16x128_f8f6f4", scales=_duplicated(4))
    return scaled_forms(product, formats, factor, _STACKED_SUMS, 4, "CDNA 5 ISA, 7.12.6")


def rdna3() -> Iterator[Atom]:
    yield from _rows(_HALVES + _BYTES, _duplicated(16), _INTERLEAVED_SUMS, 32)
    yield from _rows(_NIBBLES, _duplicated(16), _INTERLEAVED_SUMS, 16, burst=2)
    yield from _vector("v_dot2_f32_f16 v_dot2_f32_bf16")


def rdna4() -> Iterator[Atom]:
    yield from _rows(_HALVES, _alternating(16, 4), _STACKED_SUMS, 16)
    for atom in _rows(_BYTES + _FP8, _alternating(16, 8), _STACKED_SUMS, 8):
        yield from (_chained(atom), atom, *[promoting_form(atom)] * (atom.types in _FP8))
    yield from _rows(_NIBBLES, _alternating(32, 16), _STACKED_SUMS, 8, burst=2)
    yield from _rows(_NIBBLES, _alternating(16, 8), _STACKED_SUMS, 8, burst=4)
    yield from _vector("v_dot2_f32_f16 v_dot2_f32_bf16")


def gfx1250() -> Iterator[Atom]:
    """Cycles follow from AMD's peak rates. It gives none for integers, whose hazards in LLVM last twice as long."""
    guide = "CDNA 5 ISA, 7.12.2"
    yield from _rows(_HALVES, _alternating(32, 8), _STACKED_SUMS, 8, guide)
    yield from _rows(_BYTES, _alternating(64, 8), _STACKED_SUMS, 16, guide)
    yield from _rows(_FP8, _alternating(64, 8), _STACKED_SUMS, 4, guide)
    yield from map(promoting_form, _rows(_FP8, _alternating(128, 8), _STACKED_SUMS, 8, guide))
    yield from _scaled()
    yield from _vector("v_pk_fma_f32 v_fma_mix_f32 v_fma_mix_f32_bf16")


def signs(atom: Atom) -> str:
    """Integer factors are unsigned unless `neg_lo` marks them (RDNA3 ISA, 7.9)."""
    if not atom.types[0].integer:
        return ""
    first, second = (int(each in (I8, I4)) for each in atom.types[:2])
    return f"neg_lo:[{first},{second},0]"
