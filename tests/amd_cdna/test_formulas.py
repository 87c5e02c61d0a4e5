"""What AMD's selector does beyond one instruction for each operation, against the formulas' meaning on numpy arrays."""

import functools
import random

import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import ir, lanes, planner
from gemmforge.core.arrays import compute
from gemmforge.core.expr import variable
from gemmforge.core.formula import Formula, apply, choose, constant, integer, narrow, widen
from gemmforge.core.problem import MAX_ADDRESS, Problem
from gemmforge.core.types import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F16, F32, F64, I32
from gemmforge.emulation import GlobalMemory
from gemmforge_amd_common.emulator import AmdEmulator

WORD, ALPHA = Formula("lane", (), "word", I32), Formula("scalar", (), "alpha", F32)
NUMBERS = {f"number{each}": 1000 * each - 7 for each in range(48)}  # more than stay in SGPRs


def argument(name):
    return integer(variable(name, lo=-(1 << 30), hi=1 << 30))


def computed(arch, formulas, words):
    """Each formula of each word, in a pass, and what numpy makes of them. Floats come as their bits."""
    source, result = (variable(name, hi=MAX_ADDRESS, divisor=4) for name in ("source", "result"))

    def work(state):
        with state.after("formulas", len(words) // lanes.PASS_THREADS) as body:
            at = (ir.WORKGROUP * lanes.PASS_THREADS + lanes.thread()) * 4
            body.emit(lanes.Fetch((WORD,), source + at, 4, at < words.nbytes))
            for number, formula in enumerate(formulas):
                lanes.put(body, formula.dtype, result + at + number * words.nbytes, [formula])

    backend, found, memory = registry.backend(arch), np.zeros((len(formulas), len(words)), np.int32), GlobalMemory()
    kernel = planner.build_passes(backend, Problem(), work)
    assert backend.assembler.check(kernel.module) == []
    call = NUMBERS | {
        "alpha": 1.25,
        "source": memory.map(words, "in"),
        "result": memory.map(found, "out", writable=True),
    }
    AmdEmulator(arch).execute(kernel.module, kernel.entries[0].launches[0].bind(call), memory)

    def leaf(node):
        return words if node is WORD else call[str(node.detail)]

    return found, [np.broadcast_to(compute(each, leaf), words.shape) for each in formulas]


def assert_alike(arch, formulas, words):
    for formula, found, expected in zip(formulas, *computed(arch, formulas, words), strict=True):
        np.testing.assert_array_equal(
            found.view(expected.dtype), expected, str([node.name for node in formula.nodes()])
        )


def whole(choose_from, depth):
    if not depth:
        return choose_from([WORD, WORD, argument("number1"), *(constant(each, I32) for each in (3, -16, 65, 1 << 23))])
    x, y, z = (whole(choose_from, depth - 1) for _ in range(3))
    return choose_from(
        [
            lambda: apply(choose_from(["add", "sub", "mul", "min", "max", "and", "xor"]), x, y),
            lambda: x * y + z,
            lambda: x + y + z,
            lambda: x << (y & 31) | z,
            lambda: apply("shr", x, y & 31) & choose_from([1, 0xFF, 0xF0, -1]),
            lambda: choose(choose_from(["lt", "le", "eq"]), real(choose_from, depth - 1), 0.75, y, z),
            lambda: real(choose_from, depth - 1).to(choose_from([F32, F64])).to(I32),
        ]
    )()


def real(choose_from, depth):
    if not depth:
        return choose_from([WORD.to(F32) * 1e-7, ALPHA, *(constant(each, F32) for each in (0.5, -3.0, 1e-44, 7e3))])
    x, y, z = (real(choose_from, depth - 1) for _ in range(3))
    return choose_from(
        [
            lambda: apply(choose_from(["add", "sub", "mul", "min", "max"]), x, y),
            lambda: apply("fma", x, y, z),
            lambda: apply("rint", abs(x)),
            lambda: choose("lt", x.to(F64), 0.1, y.to(F64) * 3, -2.5).to(F32),
            lambda: choose("le", whole(choose_from, depth - 1), 100, x, y),
        ]
    )()


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_constants_and_scalars_fit_in_any_place(arch):
    choose_from = random.Random(arch).choice
    formulas = [make(choose_from, depth) for make in (whole, real) for depth in (0, 1, 1, 1, 2, 3) * 5]
    assert_alike(arch, formulas, np.random.default_rng(0).integers(-(2**31), 2**31, 256, np.int32))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1250"])
def test_arguments_that_are_not_kept_are_loaded_at_their_use(arch):
    formulas = [WORD ^ argument(name) for name in NUMBERS]
    assert_alike(arch, [*formulas, ALPHA], np.arange(512, dtype=np.int32))


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "gfx1250"])
def test_native_8_bit_conversions_saturate_and_give_the_same_bits(arch):
    """On every f32 of eight bits' precision, ties among them, and on its neighbours."""
    own = (E4M3FNUZ, E5M2FNUZ) if arch == "gfx942" else (E4M3, E5M2)
    assert {f"narrow.{each}" for each in own} < registry.target(arch).operations
    values = [(WORD + step).bits for step in (-1, 0, 1)]
    formulas = [narrow(value, each) for each in own for value in values] + [widen(WORD >> 19, each) for each in own]
    assert_alike(arch, formulas, np.arange(1 << 13, dtype=np.int32) << 19)


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1100"])
def test_halves_are_rounded_in_pairs_and_leave_no_other_bits(arch):
    values = [WORD.to(F32) * 1e-6, ALPHA]
    formulas = [lanes.pack(values[:count], each)[0] for each in (BF16, F16) for count in (1, 2)]
    formulas += [widen(apply("shr", WORD, 16), each) for each in (BF16, F16)]
    assert_alike(arch, formulas, np.random.default_rng(1).integers(-(2**31), 2**31, 256, np.int32))


def test_a_long_function_gets_a_tile_whose_code_a_branch_can_cross():
    def long(value):
        return functools.reduce(lambda total, step: gemmforge.math.tanh(total + step), range(24), value)

    a = np.broadcast_to(np.float16(1), (4096, 4096)).copy()
    strategy = gemmforge.kernel_for(a, a.T, epilogue=long, device="emulator:gfx950").strategy
    assert strategy.split != 1 or strategy.tile[0] * strategy.tile[1] <= 128 * 64
    with pytest.raises(gemmforge.Refusal, match="epilogue's code is too long"):
        gemmforge.kernel_for(a, a.T, epilogue=long, device="emulator:gfx950", strategy="tile=256x256x64,split=1")
