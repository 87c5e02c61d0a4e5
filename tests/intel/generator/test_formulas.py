"""Formulas and lane operations in a pass, against their meaning on numpy arrays and Intel's assembler."""

import random

import numpy as np
import pytest

from gemmforge import registry
from gemmforge.core import lanes, planner
from gemmforge.core.arrays import compute
from gemmforge.core.expr import variable
from gemmforge.core.formula import Formula, apply, choose, constant, integer, narrow, widen
from gemmforge.core.problem import MAX_ADDRESS, Problem
from gemmforge.core.types import BF16, F16, F32, F64, I32
from gemmforge.emulation import GlobalMemory
from gemmforge_intel_xe.emulator import XeEmulator
from gemmforge_intel_xe.reader.zebin import read

ARCHS, COUNT = ("xe-hpg", "xe-hpc", "xe2"), lanes.PASS_THREADS
WORD, ALPHA = Formula("lane", (), "word", I32), Formula("scalar", (), "alpha", F32)
SOURCE, RESULT = (variable(name, hi=MAX_ADDRESS, divisor=16) for name in ("source", "result"))
NUMBERS = {f"number{each}": 1000 * each - 7 for each in range(70)} | {"alpha": 1.25}  # more than one block of them
SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, -2.5, 2**31, -(2**31), 3e9, 1e-40, 65520], "f")
WORDS = np.resize(np.concatenate([SPECIAL, np.random.default_rng(0).normal(0, 9, 150).astype("f")]), COUNT).view("i")
WORDS[200:] = np.random.default_rng(1).integers(-(2**31), 2**31, COUNT - 200)


def run(intel, arch, write, result):
    """`write` finds each lane's own word in WORD."""

    def work(state):
        with state.after("pass", 1) as body:
            body.emit(lanes.Fetch((WORD,), SOURCE + lanes.thread() * 4, 4, lanes.thread() >= 0))
            write(body)

    kernel, memory = planner.build_passes(registry.backend(arch), Problem(), work), GlobalMemory()
    call = NUMBERS | {"source": memory.map(WORDS.copy(), "in"), "result": memory.map(result, "out", writable=True)}
    emulator, (code,) = XeEmulator(arch), (each.code for each in read(kernel.module.binary).values())
    emulator.execute(emulator.load(kernel.module), kernel.entries[0].launches[0].bind(call), memory)
    assert intel.assemble(kernel.module.assembly, arch).ljust(len(code), b"\0") == code
    return result


def assert_alike(intel, arch, formulas, tolerance=0):
    def write(body):
        for number, formula in enumerate(formulas):
            lanes.put(body, formula.dtype, RESULT + (number * COUNT + lanes.thread()) * 8, [formula])

    found = run(intel, arch, write, np.zeros((len(formulas), COUNT, 1), np.int64))
    for formula, own in zip(formulas, found, strict=True):
        expected = compute(formula, lambda node: WORDS if node is WORD else NUMBERS[str(node.detail)])
        message = str([node.name for node in formula.nodes()])
        np.testing.assert_allclose(
            own.view(expected.dtype)[:, 0], np.broadcast_to(expected, COUNT), tolerance, 0, True, message
        )


def argument(name):
    return integer(variable(name, lo=-(1 << 30), hi=1 << 30))


def drawn(draw, dtype, depth, wide):
    """Of operations whose results are defined to the last bit; each leaf is a vector, a scalar or a constant."""

    def of(kind=dtype):
        return drawn(draw, kind, depth - 1, wide)

    if not depth:
        if dtype == I32:
            return draw.choice([WORD, argument("number3"), constant(draw.choice([0, 5, -9, 0x12345678]), I32)])
        return draw.choice([WORD.bits.to(dtype), ALPHA.to(dtype), constant(draw.choice([0, -0.1, 3]), dtype)])
    other = draw.choice([F32, I32, *[F64] * wide])
    ways = [
        lambda: apply(draw.choice(["add", "sub", "mul", "min", "max"]), of(), of()),
        lambda: choose(draw.choice(["lt", "le", "eq"]), of(other), of(other), of(), of()),
        lambda: of(other).to(dtype),
        lambda: abs(of()),
    ]
    if dtype == I32:
        ways.append(lambda: apply(draw.choice(["and", "or", "xor"]), of(), of() & of()))
        ways.append(lambda: apply(draw.choice(["shl", "shr", "sar"]), of(), of() & 31))
        ways.append(lambda: apply("fma", of(), of(), of()))
    if dtype == F32:
        ways += [lambda: apply("rint", of()), lambda: widen(narrow(of(), half := draw.choice([F16, BF16])), half)]
    return draw.choice(ways)()


@pytest.mark.parametrize("arch", ARCHS)
def test_exact_formulas(intel, arch, request):
    wide = arch != "xe-hpg"
    for seed in range(40 if request.config.getoption("--gemmforge-full") else 1):
        draw, types = random.Random(f"{arch} {seed}"), [F32, I32, *[F64] * wide]
        formulas = [drawn(draw, types[each % len(types)], 1 + each % 4 // 2, wide) for each in range(48)]
        assert_alike(intel, arch, [*formulas, *(WORD.bits.to(each).to(I32) for each in types)])


@pytest.mark.parametrize("arch", ARCHS)
def test_math_and_many_arguments(intel, arch):
    formulas = [apply(name, x) for name in ("rcp", "exp2", "log2", "sqrt", "rsqrt") for x in (WORD.bits, ALPHA)]
    total = sum((argument(name) for name in NUMBERS if name != "alpha"), WORD)
    assert_alike(intel, arch, [*formulas, apply("exp2", formulas[6]), ALPHA * ALPHA + 2.0, total.to(F32)], 1e-6)


@pytest.mark.parametrize("arch", ARCHS)
def test_exchanges_and_atomics(intel, arch):
    def write(body):
        own = lanes.thread()
        for mask in range(1, 8):
            lanes.put(body, I32, RESULT + (mask * COUNT + own) * 4, [lanes.exchange(body, WORD, mask)])
        body.emit(lanes.Atomic("max", WORD, RESULT + own % 4 * 4, own >= 100))
        body.emit(lanes.Atomic("add", integer(own).to(F32), RESULT + 16, own < 70))

    found = run(intel, arch, write, np.zeros((8, COUNT), "i"))
    np.testing.assert_array_equal(found[1:], WORDS[np.arange(COUNT) ^ np.arange(1, 8)[:, None]])
    np.testing.assert_array_equal(found[0, :4], WORDS[100:].reshape(-1, 4).max(0))
    assert found[0].view("f")[4] == sum(range(70))
