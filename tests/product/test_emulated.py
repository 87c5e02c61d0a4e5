"""Calls that need a real target's selector, where `test_features` has the tile IR's interpreter."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gemmforge
from gemmforge import Quantized, math, matmul, registry
from gemmforge.emulation.memory import pages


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


def test_blocks_of_a_matrix_that_is_larger_than_memory():
    whole = np.ndarray((256, 1 << 28), np.float32, pages(1 << 38, True))
    whole[:, :16] = 1
    matmul(whole[:, :16], whole[:16, :16], out=whole[:, 16:32], device="emulator:gfx950")
    assert (whole[:, 16:32] == 16).all()


def test_a_thread_releases_its_own_view_of_an_address():
    device, cache, read = copy.copy(registry.device("emulator:gfx950")), np.ones(256), []
    device.execute = lambda handle, launch, memory: read.append(memory.gather(np.array([cache[200:].ctypes.data]), 8))
    address = device.upload(cache[:16])
    with ThreadPoolExecutor(1) as other:
        other.submit(device.upload, cache).result()
        device.free(address)
        device.launch(None, SimpleNamespace(launch=SimpleNamespace(arguments=()), values=()))
        other.submit(device.free, address).result()
    assert read[0].view(float).item() == 1


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", "int8"), ("gfx90a", "float64")])
def test_batch_invariance_with_few_columns(arch, dtype):
    a, b = np.ones((3, 768), dtype), np.ones((768, 8), dtype)
    assert (matmul(a, b, batch_invariant=True, device=f"emulator:{arch}") == 768).all()


@pytest.mark.parametrize(("arch", "dtype"), [("gfx950", "c8"), ("gfx90a", "c16"), ("gfx1201", "c8")])
def test_a_hermitian_update_of_one_triangle(arch, dtype):
    draw = np.random.default_rng(0).integers
    z, c = ((draw(-3, 4, (41, n)) + 1j * draw(-3, 4, (41, n))).astype(dtype) for n in (9, 41))
    wanted = np.where(np.tri(41), (2 - 1j) * z @ z.conj().T + 3j * c, c)
    matmul(z, z.T, c=c, out=c, alpha=2 - 1j, beta=3j, conjugate="b", triangle="lower", device=f"emulator:{arch}")
    assert (c == wanted).all()


@pytest.mark.parametrize("dtype", ["f8", "c8"])
@pytest.mark.parametrize("name", ["a_sums", "b_sums"])
def test_the_sums_of_wide_operands_are_refused(name, dtype):
    ones = np.ones((2, 2), dtype)
    with pytest.raises(gemmforge.RequestError, match=f"{name} is for real operands of up to 32 bits"):
        matmul(ones, ones, device="emulator:gfx942", **{name: np.zeros(2, np.float32)})


def test_batch_invariance_with_few_columns_on_sm90():
    x, w = np.ones((4096, 4099), np.float16), gemmforge.quantize(np.ones((15, 4099), np.float16), "u4", (1, 32))
    few, many = (gemmforge.kernel_for(a, w.T, batch_invariant=True, device="emulator:sm90") for a in (x[:1], x))
    assert few.strategy.atom == many.strategy.atom
    a, b = np.ones((3, 4096), np.int8), np.ones((16, 4096), np.int8)
    d = matmul(a, b.T, gate="halves", out_dtype="f32", batch_invariant=True, device="emulator:sm90")
    assert d.shape == (3, 8) and (d == 4096**2).all()


def test_an_emulator_keeps_a_view_until_it_is_freed():
    device, array = registry.device("emulator:gfx942"), np.ones(4)
    address, alive = device.upload(array), weakref.ref(array)
    del array
    assert alive() is not None
    device.free(address)
    assert alive() is None
