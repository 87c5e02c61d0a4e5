"""8-bit atoms, promotion and quantized weights on the emulated H100."""

import functools
import random
import re

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge.core.packed import pack
from gemmforge.core.problem import Problem
from gemmforge.core.types import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I4, I8, I32, U4, U8
from gemmforge.errors import CheckFailed, Refusal
from gemmforge.quantized import Quantized
from gemmforge.verify import Case, Placement, Values, check
from gemmforge_nvidia_hopper.emulator import EmulatedHopper
from gemmforge_nvidia_hopper.expansion import FORMS

PADDED, ODD, LAST = Placement.PADDED, Placement.ODD, Placement.LAST
multiply = functools.partial(gemmforge.matmul, device=EmulatedHopper(), out_dtype="f32")


def run(case, strategy):
    assert check(case, EmulatedHopper(), functools.partial(gemmforge.matmul, strategy=strategy)).error == 0


def problem(a, b, d, layout):
    return Problem(a, b, d, accumulate=I32 if a.integer else F32, layout=layout)


@pytest.mark.parametrize(
    ("types", "layout", "placement", "strategy"),
    [
        ((E4M3, E5M2, BF16), "rcr", PADDED, "tile=256x32x128,swap=no,edges=tma/tma/auto"),
        ((U8, I8, I32), "rrr", PADDED, "tile=32x128x128,swap=yes,edges=tma/tma/auto"),
        ((I8, U8, F32), "crc", ODD, "tile=64x32x128,swap=no,edges=transpose/transpose/shift"),
        ((E5M2, E4M3, F16), "rcr", ODD, "tile=16x128x128,swap=yes,edges=realign/shift/shift,split=2"),
        ((I8, I8, I32), "rcc", ODD, "tile=128x16x128,swap=no,edges=shift/interleave/shift"),
    ],
)
def test_8_bit_operands(types, layout, placement, strategy):
    values = Values.EXTREME if types[0].integer else Values.POISONED
    run(Case(problem(*types, layout), (139, 41, 299), values=values).placed(placement), f"{strategy},cluster=1x1")


def test_fp8_sums_are_promoted():
    """After the first 128 of k, every term would be lost beside the sum in wgmma's own accumulator."""
    a = np.full((8, 512), 2.0**-5, E4M3.numpy)
    a[:, :128] = 8
    np.testing.assert_array_equal(multiply(a, a.T, strategy="split=1,stream=no"), 128 * 64 + 384 / 1024)


@pytest.mark.parametrize("codes", ["u4", "i4"])
def test_the_largest_scales_stay_finite(codes):
    weight = Quantized(codes, np.full((64, 32), 0x11, np.uint8), np.full((64, 2), 2.0**127, BF16.numpy), block=(1, 32))
    a = np.full((8, 64), 2.0**-100, BF16.numpy)
    np.testing.assert_array_equal(multiply(a, weight.T, strategy="scales=plain/operand/plain"), 2.0**33)


def placed(array, chance, order="r", step=1):
    """Among bytes that are NaN, with rows that start at any multiple of `step` bytes."""
    array, step = array.swapaxes(-1, -2) if order == "c" else array, max(step, array.itemsize)
    pitch = (array.shape[-1] * array.itemsize // step + chance.randint(1, 3)) * step
    distance = pitch * array.shape[-2] + step
    memory = np.full(distance * (len(array) if array.ndim > 2 else 1) + 64, 0xFF, np.uint8)
    start = -memory.ctypes.data % 16 + step * chance.randrange(3)
    view = np.ndarray(array.shape, array.dtype, memory, start, (distance, pitch, array.itemsize)[-array.ndim :])
    view[...] = array
    return view.swapaxes(-1, -2) if order == "c" else view


def quantized(codes, shape, block, scale, zero=None, order="r", seed=0, every=False, step=16, layout="r"):
    """Few enough bits for sums to be exact; or else `every` finite code, with zero points and scales of any bits."""
    numbers, chance = np.random.default_rng(seed), random.Random(seed)
    table = np.arange(1 << codes.bits, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        values = table.view(codes.numpy).astype(np.float32)
        table = table[np.isfinite(values) if every else (abs(values) <= 8) & (values % 1 == 0)]
    data = placed(pack(numbers.choice(table, shape), codes), chance, layout, step)
    extents = (*shape[:-2], *(-(-size // (side or size)) for size, side in zip(shape[-2:], block, strict=True)))
    scales = 2.0 ** numbers.integers(-1, 2, extents) * (numbers.normal(size=extents) if every and scale != E8M0 else 1)
    zeros = numbers.integers(0, 256 if every else 4, extents) - 128 * (every and zero == I8)
    zeros = numbers.normal(8, 3, extents) if every and zero and not zero.integer else zeros
    parts = (dtype and placed(x.astype(dtype.numpy), chance, order) for x, dtype in ((scales, scale), (zeros, zero)))
    return Quantized(codes, data, *parts, shape=shape, block=[side or None for side in block])


def small(dtype, shape, seed=0):
    return placed(np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype.numpy), random.Random(seed), step=16)


def values(matrix):
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix.astype(np.float32)


def exact(a, b, strategy, **keywords):
    np.testing.assert_array_equal(multiply(a, b, strategy=strategy, **keywords), values(a) @ values(b))


@pytest.mark.parametrize(("codes", "fed"), FORMS, ids=str)
def test_each_weight_is_its_value_rounded_once(codes, fed):
    zero = (I8 if codes in (I4, I8) else U8) if codes.integer else None
    scale = fed if codes.integer else None if fed == F16 else E8M0 if codes == E2M1 else fed
    weights = quantized(codes, (40, 64), (1, 32), scale, zero, every=True)
    got = multiply(np.eye(64, dtype=fed.numpy), weights.T, strategy="tile=64x64x64,edges=auto/expand/auto,split=1")
    np.testing.assert_array_equal(got, weights.dequantize().T.astype(fed.numpy).astype(np.float32))


def test_the_extreme_e8m0_scales_and_their_nan():
    weights = Quantized("mxfp4", np.full((3, 16), 0x33, np.uint8), np.array([[0], [255], [254]], np.uint8))
    got = multiply(np.eye(1, 32, dtype=BF16.numpy), weights.T, strategy="edges=auto/expand/auto")
    np.testing.assert_array_equal(got, [[1.5 * 2.0**-127, np.nan, 1.5 * 2.0**127]])


@pytest.mark.parametrize(
    ("weights", "strategy"),
    [
        ({"codes": U4, "block": (1, 128), "scale": BF16, "zero": U8, "order": "c"}, "tile=8x128x256,split=2"),
        ({"codes": E2M1, "block": (1, 32), "scale": E8M0}, "tile=16x256x256,split=1,lookahead=0/2"),
        ({"codes": I4, "block": (1, 48), "scale": BF16, "zero": BF16}, "tile=8x192x128,stream=yes"),
        ({"codes": I8, "block": (1, 0), "scale": F32, "zero": I8, "layout": "c"}, "tile=8x128x128,split=1"),
        ({"codes": E4M3, "block": (128, 128), "scale": F32}, "tile=8x192x128,split=1"),
    ],
)
def test_weights_with_ragged_ends(weights, strategy):
    exact(small(BF16, (5, 555)), quantized(shape=(261, 555), **weights).T, f"{strategy},edges=auto/expand/auto")


@pytest.mark.parametrize(
    "parts",
    [
        "split=3",
        *(pytest.param(each, marks=pytest.mark.full) for each in ("split=1,cluster=2x1", "stream=yes", "teams=2")),
    ],
)
def test_spans_of_scales_go_round_their_ring(parts):
    """Parts of K start inside a span, and a workgroup's spans outnumber the ring's laps."""
    weights = quantized(U4, (130, 1700), (1, 16), BF16, U8)
    exact(small(BF16, (3, 1700)), weights.T, f"tile=16x64x128,scales=plain/operand/plain,{parts}")


@pytest.mark.parametrize(("codes", "scale"), [(U4, BF16), (E2M1, E8M0), (E4M3, BF16)], ids=str)
def test_unaligned_weights_are_not_copied(codes, scale):
    weights = quantized(codes, (133, 301), (1, 32), scale, step=1)
    exact(small(BF16, (3, 301)), weights.T, "tile=8x128x128,edges=auto/shift/auto,split=1,scales=plain/operand/plain")


@pytest.mark.parametrize("strategy", ["tile=256x96x128,swap=no,cluster=2x1", "tile=16x128x128,swap=yes,split=2"])
def test_block_scales_on_both_fp8_operands(strategy):
    a = quantized(E4M3, (21, 300), (1, 128), F32, order="c")
    exact(a, quantized(E4M3, (270, 300), (128, 128), F32, seed=1).T, f"{strategy},scales=promotion/promotion/auto")


def test_gated_experts_have_scales_of_their_own():
    x, experts, ends = small(BF16, (20, 96)), quantized(E2M1, (3, 2 * 71, 96), (1, 32), E8M0), np.int32([9, 9, 20])
    keywords = {"gate": "halves", "activation": "relu", "strategy": "tile=16x256x128,edges=auto/expand/auto,split=1"}
    got = gemmforge.grouped_matmul(x, experts.T, ends, **keywords, **multiply.keywords)
    products = [rows @ each for rows, each in zip(np.split(values(x), ends[:-1]), values(experts.T), strict=True)]
    gate, up = np.split(np.concatenate(products), 2, axis=1)
    np.testing.assert_array_equal(got, np.maximum(gate, 0) * up)


@pytest.mark.parametrize("rows", [1, pytest.param(16, marks=pytest.mark.full)])
def test_gathered_rows_bring_their_scales(rows):
    x, experts = quantized(E4M3, (20, 256), (rows, 128), F32, order="c"), quantized(E4M3, (1, 8, 256), (128, 128), F32)
    order = np.int32([19, 3, 3, 17, 0])
    got = gemmforge.grouped_matmul(x, experts.T, np.int32([5]), gather=order, **multiply.keywords)
    np.testing.assert_array_equal(got, values(x)[order] @ values(experts.T)[0])


def test_scales_that_are_not_handed_to_the_barrier_are_caught():
    class Careless(EmulatedHopper):
        def load(self, module):
            text = re.sub(r"cp.async.mbarrier.arrive.noinc(\S+)", r"mbarrier.arrive\1 _,", module.assembly)
            return super().load(attrs.evolve(module, assembly=text))

    careless = Careless()
    careless.name += "-careless"  # loaded kernels are remembered by the device's name
    with pytest.raises(CheckFailed, match="races with the write"):
        multiply(
            small(BF16, (1, 32)),
            quantized(U4, (8, 32), (1, 32), BF16).T,
            device=careless,
            strategy="edges=auto/expand/auto",
        )


def draw_plain(chance):
    types = chance.choice([(E4M3, E5M2), (I8, U8)])
    a, b = chance.choices(types, k=2)
    own = problem(a, b, chance.choice([BF16, F32, I32 if a.integer else F16]), "".join(chance.choices("rc", k=3)))
    placements = chance.choices([PADDED, PADDED, ODD, Placement.BY_4, LAST], k=3)
    edges = "/".join(chance.choices(["auto"] * 4 + ["shift", "interleave", "transpose"], k=2))
    shape = [chance.randint(1, 300) for _ in range(3)]
    return functools.partial(run, Case(own, shape, *placements, alpha=2.0)), f"edges={edges}/auto"


def draw_scaled(chance):
    (m, n), k, seed = chance.sample(range(1, 300), 2), chance.randint(1, 600), chance.randrange(1000)

    def draw(codes, rows, scale, zero, groups):
        block, order = (chance.choice([1, 1, 32, 48, 128]), chance.choice(groups)), chance.choice("rc")
        step, layout = chance.choice([1, 16, 16]), chance.choice("rrc" if codes.bits == 8 else "r")
        return quantized(codes, (rows, k), block, scale, zero, order, seed + rows, step=step, layout=layout)

    codes, fed = chance.choice(list(FORMS))
    if chance.random() < 0.3:
        a, b = (draw(E4M3, rows, chance.choice([F32, E8M0, BF16]), None, [32, 128, 256]) for rows in (m, n))
        return functools.partial(exact, a, b.T), "scales=promotion/promotion/auto"
    zero = chance.choice([None, fed, I8 if codes in (I4, I8) else U8]) if codes.integer else None
    weights = draw(codes, n, chance.choice([fed, fed, F32, E8M0]), zero, [0, 16, 32, 96, 128, 512])
    pair = (small(fed, (m, k)), weights.T) if chance.random() < 0.8 else (weights, small(fed, (m, k)).T)
    return functools.partial(exact, *pair), chance.choice(["", "edges=auto/expand/auto", "edges=auto/shift/auto"])


@pytest.mark.parametrize("draw", [draw_plain, draw_scaled])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 20))])
def test_random_strategies_are_right_or_refused(draw, seed):
    chance = random.Random(seed)
    for _ in range(20):
        test, wishes = draw(chance)
        swap, depth = chance.random() < 0.7, chance.choice([64, 128, 128, 256])
        m, n = (chance.choice([64, 128, 192, 256]), chance.choice([8, 16, 48, 96]))[:: -1 if swap else 1]
        parts = chance.choice(["split=1", "split=1", "split=2", "stream=yes", "teams=2", "overlap=deferred"])
        cluster = chance.choice(["1x1", "1x1", "2x1", "1x2"])
        try:
            return test(f"tile={m}x{n}x{depth},swap={swap},cluster={cluster},{parts},{wishes}")
        except Refusal:
            continue
    pytest.fail("every strategy was refused")


def test_a_pass_that_ptxas_would_spill_gets_more_registers():
    codes = np.arange(5 * 259, dtype=np.uint8).reshape(5, 259) % 3
    weights = gemmforge.Quantized("u8", codes, np.full((5, 37), 2, np.float32), block=(1, 7))
    found = gemmforge.matmul(np.ones((3, 259), np.float16), weights.T, device="emulator:sm90")
    np.testing.assert_array_equal(found, np.tile(2 * codes.sum(1, float), (3, 1)))
