"""Calls that need a real target's selector, where `test_features` has the tile IR's interpreter."""

import numpy as np
import pytest

import gemmforge
from gemmforge import Quantized, math, matmul


@pytest.mark.parametrize("keyword", ["dtype", "accumulate"])
def test_a_number_in_inputs_keeps_its_64_bits_where_narrower_operands_are_summed_in_them(keyword):
    ones, more = np.ones((2, 2), np.float32), {keyword: "f64", "out_dtype": "f64", "device": "emulator:gfx942"}
    assert (gemmforge.matmul(ones, ones, epilogue=lambda value, x: value * x, inputs=(0.1,), **more) == 0.2).all()


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_each_half_of_a_gate_has_its_own_row_scales(arch):
    a, w = np.ones((3, 32), np.float16), Quantized("i8", np.ones((4, 32), np.int8), np.float32([1, 2, 3, 5]) / 32)
    assert matmul(a, w.T, gate="halves", out_dtype="f32", device=f"emulator:{arch}").tolist() == [[3, 10]] * 3


def test_an_f64_epilogue_chooses_between_whole_f64_constants():
    a, b = np.ones((1, 1)), np.array([[1.0, -1.0]])
    d = matmul(a, b, epilogue=lambda v: math.where(v > 0, 0.1, 0.3), device="emulator:gfx950")
    assert d.tolist() == [[0.1, 0.3]]


@pytest.mark.parametrize("arch", ["sm90", "gfx950", "gfx1201", "xe2"])
def test_blocks_of_one_matrix_update_another_in_place(arch):
    whole = np.random.default_rng(0).integers(-2, 3, (150, 150)).astype(np.float16)
    expected, left, upper, rest = whole.copy(), whole[19:, :19], whole[:19, 19:], whole[19:, 19:]
    expected[19:, 19:] -= left @ upper
    matmul(left, upper, c=rest, out=rest, alpha=-1, beta=1, device=f"emulator:{arch}")
    assert (whole == expected).all()


@pytest.mark.parametrize("listed", [False, True])
def test_a_result_may_lie_right_between_its_operands(listed):
    a, out, b = np.split(np.ones(2 * 301 * 37 + 301 * 301, np.float16), [301 * 37, -301 * 37])
    arrays = [each.reshape(shape) for each, shape in ((a, (301, 37)), (b, (37, 301)), (out, (301, 301)))]
    a, b, d = ([each] if listed else each for each in arrays)
    matmul(a, b, out=d, device="emulator:gfx950")
    assert (out == 37).all()
