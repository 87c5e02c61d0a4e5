"""The WMMA table. Every form is 16×16; a name's part after the dot tells apart rows that share an instruction."""

from collections.abc import Iterator

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.target import Atom
from gemmforge.core.types import BF16, F16, F32, DType
from gemmforge_amd_common import vector

_SIDE = 16
_CALCULATOR = "AMD's matrix instruction calculator"

_INTERLEAVED_SUMS = Layout.of(lane=[(16, COLUMN, 1), (2, ROW, 1)], register=[(8, ROW, 2)])
_STACKED_SUMS = Layout.of(lane=[(16, COLUMN, 1), (2, ROW, 8)], register=[(8, ROW, 1)])


def _duplicated(depth: int) -> Layout:
    """Both halves of the wave hold all of k."""
    return Layout.of(lane=[(16, ROW, 1), (2, None, 0)], register=[(depth, COLUMN, 1)])


def _alternating(depth: int, run: int) -> Layout:
    """The halves of the wave take turns along k, `run` elements at a time."""
    return Layout.of(
        lane=[(16, ROW, 1), (2, COLUMN, run)], register=[(run, COLUMN, 1), (depth // run // 2, COLUMN, 2 * run)]
    )


def _wmma(types: tuple[DType, DType, DType], factor: Layout, sums: Layout, cycles: int, evidence: str) -> Atom:
    depth = factor.shape[COLUMN]
    name = f"v_wmma_{types[2]}_16x16x{depth}_{types[0]}"
    return Atom(name, (_SIDE, _SIDE, depth), types, factor, factor, sums, cycles, evidence)


def _vector(optional: str) -> Iterator[Atom]:
    """f32 FMAs issue two at a time. The f64 rate is Radeon's, as gfx1250's is not published."""
    return vector.atoms(32, 1, single=0.5, double=32, optional=f"v_dot4_i32_iu8 v_dot8_i32_iu4 {optional}")


def rdna3() -> Iterator[Atom]:
    for half in (BF16, F16):
        yield _wmma((half, half, F32), _duplicated(16), _INTERLEAVED_SUMS, 32, _CALCULATOR)
    yield from _vector("v_dot2_f32_f16 v_dot2_f32_bf16")


def rdna4() -> Iterator[Atom]:
    for half in (BF16, F16):
        yield _wmma((half, half, F32), _alternating(16, 4), _STACKED_SUMS, 16, _CALCULATOR)
    yield from _vector("v_dot2_f32_f16 v_dot2_f32_bf16")


def gfx1250() -> Iterator[Atom]:
    for half in (BF16, F16):
        yield _wmma((half, half, F32), _alternating(32, 8), _STACKED_SUMS, 8, "CDNA 5 ISA, 7.12.2")
    yield from _vector("v_pk_fma_f32 v_fma_mix_f32 v_fma_mix_f32_bf16")
