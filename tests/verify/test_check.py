"""The comparison passes a right product and catches each kind of wrong one, on a device with memory of its own."""

import ctypes
import mmap

import attrs
import numpy as np
import pytest

from gemmforge.core.problem import Problem, Shape
from gemmforge.core.types import BF16, F16, F32
from gemmforge.driver import DriverDevice
from gemmforge.errors import CheckFailed
from gemmforge.verify import Case, Placement, Values, build, check

CASE = Case(Problem(c=F32, bias=BF16), Shape(5, 6, 37), alpha=-1.5, beta=0.25)


class Separate(DriverDevice):
    name, arch, units, load, launch = "separate:0", "none", 1, None, None

    def __init__(self):
        self.blocks, self.copies = {}, []

    def allocate(self, size):
        block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)), np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def release(self, address):
        del self.blocks[address]

    def copy_in(self, address, host, size):
        self.copies.append(size)
        ctypes.memmove(address, host, size)

    def copy_out(self, host, address, size):
        ctypes.memmove(host, address, size)

    def view(self, address, like):
        (base,) = (base for base, block in self.blocks.items() if 0 <= address - base < block.size)
        return np.ndarray(like.shape, like.dtype, self.blocks[base], address - base, like.strides)


def right(a, b, d, finish):
    d[...] = finish(a.astype(np.float32) @ b.astype(np.float32))


def through(kernel):
    def multiply(a, b, *, device, out, alpha, c, beta, bias):
        arrays = (a, b, c, bias, out)
        addresses = [device.upload(array, array is out) for array in arrays]
        a, b, c, bias, d = map(device.view, addresses, arrays)

        def finish(total):
            return alpha * total + (beta * c.astype(np.float32) if beta else 0) + bias.astype(np.float32)

        with np.errstate(invalid="ignore"):
            kernel(a, b, d, finish)
        device.download(addresses[-1], out)
        for address in addresses:
            device.free(address)

    return multiply


def wider(array, axis):
    shape = tuple(size + (index == axis) for index, size in enumerate(array.shape))
    return np.lib.stride_tricks.as_strided(array.view(np.uint16), shape, array.strides).view(array.dtype)


@pytest.mark.parametrize("layout", ["rcr", "crc"])
@pytest.mark.parametrize("placement", Placement)
def test_a_right_product_passes_anywhere(placement, layout):
    device = Separate()
    case = attrs.evolve(CASE, problem=attrs.evolve(CASE.problem, layout=layout), a=placement, b=placement, c=placement)
    if placement not in (Placement.REPEATED, Placement.OVERLAPPING):
        case = attrs.evolve(case, d=placement)
    assert check(case, device, through(right)).error == 0
    assert not device.blocks
    assert sum(device.copies) < 1 << 20


@pytest.mark.parametrize("values", Values)
@pytest.mark.parametrize("out", [BF16, F16, F32])
def test_a_right_product_passes_with_any_values(values, out):
    case = attrs.evolve(CASE, problem=Problem(d=out, c=out, bias=out), c=None, values=values, runs=2)
    error = check(case, Separate(), through(right)).error
    assert 0 < error <= 1 if values is Values.RANDOM else error == 0


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_result_may_overflow_only_where_the_right_one_does():
    case = attrs.evolve(CASE, problem=attrs.evolve(CASE.problem, d=F16), values=Values.RANDOM, alpha=2e4)
    assert 0 < check(case, Separate(), through(right)).error <= 1
    with pytest.raises(CheckFailed, match="inf, not"):
        check(case, Separate(), through(lambda a, b, d, finish: right(a, b, d, lambda total: finish(total) * np.inf)))


def test_placements_are_what_they_say():
    def start_and_pitch(placement):
        view = build(CASE.placed(placement))["a"].view
        return view.ctypes.data % 256, view.strides[0]

    assert start_and_pitch(Placement.PADDED) == (-5 * 80 % 256, 80)
    assert start_and_pitch(Placement.BY_8) == (8, 88)
    assert start_and_pitch(Placement.ODD) == (2, 78)
    assert start_and_pitch(Placement.LAST) == (-5 * 74 % 256, 74)
    assert start_and_pitch(Placement.FAR) == (0, 2**30 + 16)
    assert start_and_pitch(Placement.FARTHER) == (2, 2**31 + 2)


def drops_a_term(a, b, d, finish):
    right(a[:, 1:], b[1:], d, finish)


def masks_one_operand(a, b, d, finish):
    right(wider(a, 1), np.pad(b, ((0, 1), (0, 0))), d, finish)


def multiplies_a_term_twice(a, b, d, finish):
    right(np.hstack([a, a[:, :1]]), np.pad(b, ((0, 1), (0, 0))), d, finish)


def leaves_a_row(a, b, d, finish):
    d[1:] = finish(a.astype(np.float32) @ b.astype(np.float32))[1:]


def writes_padding(a, b, d, finish):
    wider(d, 1)[...] = np.nan
    right(a, b, d, finish)


def truncates(a, b, d, finish):
    d[...] = (finish(a.astype(np.float32) @ b.astype(np.float32)).view(np.uint32) & 0xFFFF0000).view(np.float32)


def swaps_lanes(a, b, d, finish):
    right(a[:, [1, 0, *range(2, 37)]], b, d, finish)


@pytest.mark.parametrize("placement", [Placement.PADDED, Placement.FAR])
@pytest.mark.parametrize(
    ("kernel", "values", "message"),
    [
        (drops_a_term, Values.EXACT, "30 of 30 elements are wrong"),
        (drops_a_term, Values.RANDOM, "are wrong"),
        (masks_one_operand, Values.EXACT, "is nan"),
        (multiplies_a_term_twice, Values.POISONED, "is nan, not -?inf"),
        (leaves_a_row, Values.EXACT, "rows 0-0"),
        (writes_padding, Values.EXACT, "outside the result, at byte 12 "),
        (truncates, Values.EXACT, "wrong"),
        (truncates, Values.RANDOM, "wrong"),
    ],
)
def test_a_wrong_product_is_caught(kernel, values, message, placement):
    with pytest.raises(CheckFailed, match=message):
        check(attrs.evolve(CASE, values=values).placed(placement), Separate(), through(kernel))


def test_a_probe_names_the_element_that_arrived():
    def multiply(a, b, *, device, out, alpha):
        swaps_lanes(a, b, out, lambda total: total)

    with pytest.raises(CheckFailed, match=r"should be A\[0, 0\], and has the value of \[\[0, 1\]\]"):
        check(Case(Problem(), CASE.shape, values=Values.PROBE_A), Separate(), multiply)


def test_unsteady_bits_are_caught():
    noise = iter([0, 1e-6])

    def unsteady(a, b, d, finish):
        right(a, b, d, lambda total: finish(total) + np.float32(next(noise)))

    case = attrs.evolve(CASE, problem=attrs.evolve(CASE.problem, d=F32), values=Values.RANDOM, runs=2)
    with pytest.raises(CheckFailed, match="run 2 differs"):
        check(case, Separate(), through(unsteady))


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1:, 3:9], np.s_[::2, ::3], np.s_[2, 5:6], np.s_[:, 7], np.s_[:0]])
@pytest.mark.parametrize("width", [10, 50_000])
def test_a_mirror_brings_back_the_view_and_nothing_else(index, width):
    device, whole = Separate(), np.arange(4 * width, dtype=np.int32).reshape(4, width)
    view, wanted = whole[index].T, -whole
    wanted[index] = whole[index]
    address = device.upload(view)
    assert address % 256 == view.ctypes.data % 256
    whole *= -1
    device.download(address, view)
    device.free(address)
    assert np.array_equal(whole, wanted) and not device.blocks
