"""The formulas for narrow types, against ml_dtypes and numpy's own arithmetic."""

import numpy as np
import pytest

from gemmforge.core import codes, types
from gemmforge.core.arrays import compute
from gemmforge.core.formula import Formula
from gemmforge.core.types import BF16, E8M0, F16, F32, I32

NARROW = [each for each in types.TYPES if each.bits <= 16 and each != F16]
FLOATS = [each for each in NARROW if not each.integer and each != E8M0]
X, Y = (Formula("lane", (), name, F32) for name in "xy")
WORD = Formula("lane", (), "word", I32)


def run(formula, **leaves):
    return compute(formula, lambda leaf: leaves[leaf.detail])


def values(code, dtype):
    with np.errstate(invalid="ignore"):
        return code.astype(f"u{dtype.size}").view(dtype.numpy).astype(np.float32)


def finite(dtype):
    found = values(np.arange(1 << dtype.bits), dtype)
    return np.unique(found[np.isfinite(found)])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_widens_to_its_value_whatever_lies_above_it(dtype):
    code = np.arange(1 << dtype.bits)
    word = (code | np.random.default_rng(0).integers(0, 1 << 32, code.size) << dtype.bits).astype(np.int32)
    found, expected = run(codes.widened(WORD, dtype), word=word).astype(np.float32), values(code, dtype)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_narrowing_rounds_each_value_each_tie_and_their_neighbours(dtype):
    exact = finite(dtype)
    points = np.concatenate([exact, exact[:-1] / 2 + exact[1:] / 2, [-0.0, 1e-44, 3e38, -3e38, np.inf, -np.inf]])
    x = np.concatenate([np.nextafter(points.astype(np.float32), np.float32(to)) for to in (np.inf, -np.inf)] + [points])
    x = x.astype(np.float32)
    expected = (x if dtype == BF16 else x.clip(*codes.limits(dtype))).astype(dtype.numpy)
    np.testing.assert_array_equal(run(codes.narrowed(X, dtype), x=x), expected.view(f"u{dtype.size}"))
    nans = np.array([0x7F80_0001, 0xFFFF_FFFF], np.uint32).view(np.float32)
    found = values(run(codes.narrowed(X, dtype), x=nans), dtype)
    np.testing.assert_array_equal(found, np.nan if dtype.bits >= 8 else 0)


@pytest.mark.parametrize("dtype", [each for each in NARROW if each.integer], ids=str)
def test_integers_saturate(dtype):
    word = np.array([-(1 << 31), *range(-300, 300), (1 << 31) - 1], np.int32)
    code = run(codes.narrowed(WORD, dtype), word=word)
    assert code.max() < 1 << dtype.bits
    np.testing.assert_array_equal(values(code, dtype), word.clip(finite(dtype)[0], finite(dtype)[-1]))


@pytest.mark.parametrize("dtype", [*FLOATS, F16, types.I8], ids=str)
def test_stochastic_rounding_picks_a_neighbour_without_bias_and_keeps_exact_values(dtype):
    exact = finite(dtype)
    picks = np.unique(np.r_[0, len(exact) // 2 + np.arange(-2, 3), len(exact) * 3 // 4, len(exact) - 2])
    low, high = exact[picks, None].astype(np.float64), exact[picks + 1, None]
    row, column = (Formula("lane", (), name, I32) for name in ("row", "column"))
    formula = codes.dithered(X, dtype, codes.noise(WORD, row, column))
    places = {"word": 5, "row": np.arange(len(picks))[:, None], "column": np.arange(8192)}
    found = run(formula, x=low + (high - low) / 4, **places)
    assert ((found == low) | (found == high)).all()
    np.testing.assert_allclose((found == high).mean(1), 0.25, atol=0.02)
    assert (run(formula, x=low, **places) == low).all()


@pytest.mark.parametrize("error", [-2, 0, 2])
def test_a_quotient_is_correctly_rounded_however_the_reciprocal_errs(error):
    random = np.random.default_rng(0)
    x, y = (random.integers(70 << 23, 180 << 23, 1 << 17).astype(np.int32) for _ in "xy")
    x[:4], y[:4] = np.array([[0, 0, -1, -1], [0, -1, 0, -1]]) + (127 << 23)
    x, y = x.view(np.float32), y.view(np.float32)
    formula = codes.quotient(X, Y).rewrite(lambda node: (node.bits + error).bits if node.op == "rcp" else node)
    np.testing.assert_array_equal(run(formula, x=x, y=y), x / y)
