"""The vector unit's FMA, packed FMA and dot instructions as atoms, and the strategies that suit them.

Every atom is 16×16, as the matrix unit's are: the lanes form a grid, and each sums a few rows and columns of its own.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from gemmforge.core.layout import COLUMN, ROW, Layout
from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.remainders import usual_modes
from gemmforge.core.strategy import Route, Strategy, Wishes
from gemmforge.core.target import Atom
from gemmforge.core.types import BF16, F16, F32, F64, I4, I8, I32, U4, U8, DType
from gemmforge_amd_common import products
from gemmforge_amd_common.edges import by_elements, staged_edge
from gemmforge_amd_common.products import Product

_SIDE, _ACROSS = 16, 8  # of an atom, and the lanes along its second factor
_TILES = ((256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (128, 32), (32, 32))
_THREADS = 256
_MOST_SUMS = 128  # registers
COMPACT_RESIDENT = 4  # the compact entry is persistent, since HIP launches fewer than 2³² threads
_ROW = 64  # bytes along k, unless the threads need more to share a tile


def _atom(lanes: int, product: Product, types: tuple[DType, DType, DType], cycles: float, variant: str = "") -> Atom:
    """`cycles` is what one site of the product takes."""
    down, depth = lanes // _ACROSS, max(32 // types[0].bits, 1)
    rows, columns, k = _SIDE // down, _SIDE // _ACROSS, (depth, COLUMN, 1)
    return Atom(
        product.mnemonic + f".{variant}" * bool(variant),
        (_SIDE, _SIDE, depth),
        types,
        Layout.of(lane=[(_ACROSS, None, 0), (down, ROW, rows)], register=[k, (rows, ROW, 1)]),
        Layout.of(lane=[(_ACROSS, ROW, 1), (down, None, 0)], register=[k, (columns, ROW, _ACROSS)]),
        Layout.of(
            lane=[(_ACROSS, COLUMN, 1), (down, ROW, rows)], register=[(rows, ROW, 1), (columns, COLUMN, _ACROSS)]
        ),
        cycles * rows * columns / product.rows,
        "the ISA guide; no data crosses lanes",
        burst=types[0].elements(VECTOR) // depth,
        vector=True,
        details=product,
    )


def atoms(lanes: int, cycles: float, single: float, double: float, optional: str) -> Iterator[Atom]:
    """For a chip on which an instruction takes `cycles`, but an f32 FMA `single` and an f64 one `double`.

    `optional` lists the instructions that it has of those that some chips lack.
    """
    has = optional.split()
    for mnemonic, dtype, own in (("v_fmac_f32", F32, single), ("v_fma_f64", F64, double)):
        yield (real := _atom(lanes, Product(mnemonic), (dtype,) * 3, own))
        yield products.complex_form(real)
    yield _atom(lanes, products.PackedHalves("v_pk_fma_f16"), (F16,) * 3, 2 * cycles)
    if "v_pk_fma_f32" in has:
        yield _atom(lanes, products.PackedSingles("v_pk_fma_f32"), (F32,) * 3, cycles)
    for dtype, dot, mixed in (
        (F16, "v_dot2_f32_f16", "v_fma_mix_f32"),
        (BF16, "v_dot2_f32_bf16", "v_fma_mix_f32_bf16"),
    ):
        if dot in has:
            yield _atom(lanes, Product(dot), (dtype, dtype, F32), cycles)
        elif mixed in has:
            yield _atom(lanes, products.Mixed(mixed), (dtype, dtype, F32), 2 * cycles)
    for first, second in (*itertools.product((I8, U8), repeat=2), *itertools.product((I4, U4), repeat=2)):
        dot, types, signed = f"v_dot{32 // first.bits}", (first, second, I32), (first in (I8, I4), second in (I8, I4))
        if (either := f"{dot}_i32_iu{first.bits}") in has:
            modifiers = "neg_lo:[{:d},{:d},0]".format(*signed) * any(signed)
            yield _atom(lanes, Product(either, modifiers), types, cycles, f"{first}_{second}")
        elif first == second:
            yield _atom(lanes, Product(f"{dot}_{first.name[0]}32_{first}"), types, cycles)
        elif first.bits == 8:
            yield _atom(lanes, products.Extended("v_dot2_i32_i16", "", signed), types, 2 * cycles, f"{first}_{second}")


def strategies(problem: Problem, facts: Facts, atom: Atom, wishes: Wishes) -> Iterator[Strategy]:
    """Small workgroups, one for each tile: several share a compute unit and hide each other's waits."""
    dtype, sum_words = atom.types[0], max(atom.types[2].bits // 32, 1)
    tiles = [(m, n) for m, n in _TILES if m * n * sum_words <= _MOST_SUMS * _THREADS]
    tiles = tiles[-1:] if by_elements(facts, wishes) else tiles
    for m, n in [wishes["tile"][:2]] if "tile" in wishes else tiles:
        waves = [2, 2]
        if atom.lanes * 4 < _THREADS and m * n > 64 * 64:
            waves[n > m or (n == m and wishes["swap"])] = 4  # along the first factor, a lane has twice the rows
        threads = atom.lanes * waves[0] * waves[1]
        depth = dtype.elements(max(_ROW, VECTOR * threads // min(m, n)))
        fields: dict[str, Any] = {
            "tile": (m, n, depth),
            "waves": tuple(waves),
            "atom": atom.name,
            "routes": (Route.STAGED, Route.STAGED),
            "stages": max(1 + facts.ordinary, wishes.get("prefetch", 0)),
            "resident": 0 if facts.ordinary else COMPACT_RESIDENT,
            "group": 4,
            "remainders": usual_modes(facts),
            "edges": tuple(staged_edge(problem, facts, name) for name in "abd"),
            **wishes,
        }
        # The loop carries a step's fragments of the second factor, and a few of the first's, which are larger.
        first = int(wishes["swap"])
        together = 1 if problem.d.size >= 4 else 2  # a lane needs two atoms to store a narrow D widely
        rows = together * _SIDE * fields["waves"][first]
        fields.setdefault("subtile", (0 if fields["tile"][first] % rows else rows, 0)[:: -1 if first else 1])
        fields.setdefault("prefetch", fields["stages"] * facts.ordinary)
        yield Strategy(**fields)
