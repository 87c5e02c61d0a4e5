"""The MFMA and vector atoms of each chip. A name's part after the dot tells apart rows that share an instruction."""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR
from gemmforge.core.target import Atom
from gemmforge.core.types import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64, I8, I32, TF32, U8, DType
from gemmforge_amd_common import vector
from gemmforge_amd_common.products import Biased, Product, Scaled, complex_form, promoting_form, scaled_forms

SIMDS, LANES = 4, 64
_CALCULATOR = "AMD's matrix instruction calculator"
_GUIDE = "CDNA 4 ISA, 7.1.4"


def _mfma(suffix: str, first: DType, second: DType, depth: int, flops: int, evidence: str) -> Iterator[Atom]:
    """The 16×16 form of this depth and the 32×32 one of half of it, where a compute unit does `flops` a cycle."""
    sums = I32 if first.integer else F64 if first == F64 else F32
    for side in (16,) if sums == F64 else (16, 32):
        groups, k = LANES // side, depth * 16 // side
        held, rows = k // groups, 1 if sums == F64 else 4
        run = min(held, first.elements(VECTOR))
        factor = Layout.of(
            lane=[(side, ROW, 1), (groups, COLUMN, run)],
            register=[(run, COLUMN, 1), (held // run, COLUMN, run * groups)],
        )
        accumulator = Layout.of(
            lane=[(side, COLUMN, 1), (groups, ROW, rows)],
            register=[(rows, ROW, 1), (side // groups // rows, ROW, rows * groups)],
        )
        name, shape, types = f"v_mfma_{sums}_{side}x{side}x{k}{suffix}", (side, side, k), (first, second, sums)
        cycles, burst = 2 * side * side * k * SIMDS // flops, first.elements(VECTOR) // run
        yield Atom(name, shape, types, factor, factor, accumulator, cycles, evidence, burst=burst)


def _same(suffix: str, dtype: DType, depth: int, flops: int, evidence: str = _CALCULATOR) -> Iterator[Atom]:
    return _mfma(suffix.format(dtype), dtype, dtype, depth, flops, evidence)


def _bytes(suffix: str, depth: int, flops: int, evidence: str = _CALCULATOR) -> Iterator[Atom]:
    """The unit takes only signed ones. A mix of signs takes three instructions, which still beats the vector unit."""
    small, large = _same(suffix, I8, depth, flops, evidence)
    yield from (small, large)
    for side, (first, second) in enumerate(((U8, I8), (I8, U8))):
        name, product = f"{small.name}.{first}_{second}", Biased(small.name, unsigned=side)
        yield attrs.evolve(small, name=name, types=(first, second, I32), cycles=3 * small.cycles, details=product)


def _eight_bit_floats(e4m3: DType, e5m2: DType, evidence: str) -> Iterator[Atom]:
    """The same instructions mean one flavour on gfx942 and the other on gfx950."""
    for (a, first), (b, second) in itertools.product({"fp8": e4m3, "bf8": e5m2}.items(), repeat=2):
        yield from _mfma(f"_{a}_{b}", first, second, 32, 4096, evidence)


def _wide(suffix: str, double_flops: int, evidence: str, optional: str = "") -> Iterator[Atom]:
    """What every chip has: f32 and f64, the complex forms of those, and the vector unit."""
    for atom in (*_same(suffix, F32, 4, 256, evidence), *_same(suffix, F64, 4, double_flops, evidence)):
        yield from (atom, *[complex_form(atom)] * (atom.shape[0] == 16))
    cycles = LANES // 16  # a SIMD has 16 lanes, for f64 too
    for atom in vector.atoms(LANES, cycles, cycles, cycles, f"v_pk_fma_f32 v_dot2_f32_f16 {optional}"):
        yield attrs.evolve(atom, flushes=atom.name.startswith("v_dot2_f32"))  # in all three guides


def _with_promoting(atom: Atom) -> list[Atom]:
    return [atom, promoting_form(atom)] if atom.shape[0] == 16 else [atom]


def _scaled() -> Iterator[Atom]:
    """A lane has the scale of one block. With 8-bit codes it holds halves of two others. `.x2` is two along k."""

    def factor(dtype: DType) -> Layout:
        if dtype.bits < 8:
            return Layout.of(lane=[(16, ROW, 1), (4, COLUMN, 32)], register=[(32, COLUMN, 1)])
        lanes = [(16, ROW, 1), (2, COLUMN, 16), (2, COLUMN, 32)]
        return Layout.of(lane=lanes, register=[(16, COLUMN, 1), (2, COLUMN, 64)])

    product = Scaled("v_mfma_scale_f32_16x16x128_f8f6f4", scales=Layout.of(lane=[(16, ROW, 1), (4, COLUMN, 1)]))
    sums = Layout.of(lane=[(16, COLUMN, 1), (4, ROW, 4)], register=[(4, ROW, 1)])
    evidence = "CDNA 4 ISA, 7.1.5 and 7.2.1, and Composable Kernel's tests"
    for atom in scaled_forms(product, "cbsz:{} blgp:{}".format, factor, sums, 16, evidence):
        yield from (atom, attrs.evolve(atom, name=f"{atom.name}.x2", burst=2))


def cdna2() -> Iterator[Atom]:
    for dtype, suffix in ((BF16, "{}_1k"), (F16, "{}")):
        yield from (attrs.evolve(atom, flushes=True) for atom in _same(suffix, dtype, 16, 1024))  # CDNA 2 ISA, 7.1
    yield from _bytes("{}", 16, 1024)
    yield from _wide("{}", 256, _CALCULATOR)


def cdna3() -> Iterator[Atom]:
    for dtype in (BF16, F16):
        yield from _same("_{}", dtype, 16, 2048)
    yield from _bytes("_{}", 32, 4096)
    for atom in _eight_bit_floats(E4M3FNUZ, E5M2FNUZ, _CALCULATOR):
        yield from _with_promoting(atom)
    yield from _same("_xf32", TF32, 8, 1024)
    yield from _wide("_{}", 256, _CALCULATOR)


def cdna4() -> Iterator[Atom]:
    for dtype in (BF16, F16):
        yield from _same("_{}", dtype, 32, 4096, _GUIDE)
    yield from _bytes("_{}", 64, 8192, _GUIDE)
    for (a, first), (b, second) in itertools.product(enumerate((E4M3, E5M2)), repeat=2):
        for atom in _mfma("_f8f6f4", first, second, 128, 8192, "CDNA 4 ISA, 7.1.5, and Composable Kernel's tests"):
            formats = " ".join(["cbsz:1"] * a + ["blgp:1"] * b)
            name, product = f"{atom.name}.{first}_{second}", Product(atom.name, formats)
            yield from _with_promoting(attrs.evolve(atom, name=name, details=product))
    yield from _eight_bit_floats(E4M3, E5M2, _GUIDE)
    yield from _scaled()
    yield from _wide("_{}", 128, _GUIDE, "v_dot2_f32_bf16")
