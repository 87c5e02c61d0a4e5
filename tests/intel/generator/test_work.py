"""Epilogues, parts of K, stacks and narrow types on the emulators. Intel's assembler encodes each kernel as we do."""

import itertools
import random
import re
import sys

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import Quantized, math
from gemmforge.errors import Refusal
from gemmforge_intel_xe.reader.zebin import read

ARCHS = ("xe-hpg", "xe-hpc", "xe2")
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
SMALL = "tile=16x64x32,waves=1x2"
BLOCKS = f"{SMALL},routes=registers"


def numbers(*shape, dtype=BF16, odd=False, seed=0):
    """Small integers, in rows that a 2D message can reach unless they are odd."""
    pitch = shape[-1] | 1 if odd else -(-shape[-1] // 128) * 128
    values = np.random.default_rng([seed, *shape]).integers(-3, 4, (*shape[:-1], pitch))
    return values.astype(dtype)[..., : shape[-1]]


def wide(array):
    return array.astype(np.float64)


class Chip:
    def __init__(self, intel, arch):
        self.intel, self.arch, self.device = intel, arch, f"emulator:{arch}"

    def __call__(self, a, b, **keywords):
        """The product. Its kernel's `entry` and `text` stay here."""
        keywords |= {"device": self.device}
        if "offsets" in keywords:
            result = gemmforge.grouped_matmul(a, b, **keywords)
        else:
            result = gemmforge.matmul(a, b, **keywords)
        built = gemmforge.kernel_for(a, b, **keywords).built
        (self.entry,), self.text, kernels = built.entries, built.module.assembly, read(built.module.binary)
        texts = re.split(rf"^(?=(?:{'|'.join(kernels)}):)", self.text, flags=re.M)[1:]
        for kernel, text in zip(kernels.values(), texts, strict=True):
            assert self.intel.assemble(text, self.arch).ljust(len(kernel.code), b"\0") == kernel.code
        return result


@pytest.fixture
def chip(intel, request):
    return Chip(intel, request.param)


_TURNS = itertools.cycle(ARCHS)


def on_chips(names, *cases):
    """The chips take every other case in turn, and with --gemmforge-full each takes all."""
    if "--gemmforge-full" in sys.argv:
        rows = [(arch, *case) for case in cases for arch in ARCHS]
    else:
        rows = [(next(_TURNS), *case) for case in cases[::2]]
    return pytest.mark.parametrize(("chip", *names.split()), rows, indirect=["chip"])


def mixture(value, scalar, column, row, full):
    first = math.tanh(value / 8) * scalar + math.sqrt(abs(value)) + math.log(abs(row) + 1.0)
    return math.where(value > column, first, math.gelu(value / 16 - row)) + abs(full)


@on_chips("wishes order", (SMALL, "C"), (SMALL, "F"), (f"{SMALL},swap=no,split=2", "F"))
def test_an_epilogue_with_inputs(chip, wishes, order):
    a, b, out = numbers(19, 70), numbers(72, 70).T, np.zeros((19, 72), "f", order)
    inputs = (np.float32(1.5), numbers(19, 1), numbers(72, dtype="i"), numbers(19, 72, dtype="e"))
    chip(a, b, out=out, epilogue=mixture, inputs=inputs, strategy=wishes.replace("16x64", "32x32"))
    np.testing.assert_allclose(out, mixture(wide(a) @ wide(b), *map(wide, inputs)), 3e-6, 3e-6)


@on_chips("dtype odd", ("b", False), (E4M3, False), ("B", True))
def test_narrow_results_saturate(chip, dtype, odd):
    a, b, out = numbers(19, 40), numbers(80, 40).T, numbers(19, 80, dtype=dtype, odd=odd)
    chip(a, b, out=out, alpha=7.0, strategy=SMALL)
    limits = (ml_dtypes.finfo if dtype is E4M3 else np.iinfo)(dtype)
    np.testing.assert_array_equal(
        out, np.clip(7 * wide(a) @ wide(b), float(limits.min), float(limits.max)).astype(dtype)
    )


@on_chips(
    "wishes layout",
    (f"{SMALL},split=3", "rcr"),
    (f"{BLOCKS},split=3", "rrr"),
    (f"{BLOCKS},stream=yes", "rcr"),
    ("tile=32x32x32,waves=2x2,routes=staged,stream=yes", "crc"),
    ("tile=16x32x128,waves=1x2,teams=4,routes=registers", "rcr"),
    ("tile=16x32x64,waves=1x2,teams=2,routes=staged,split=2", "rrr"),
    (f"{SMALL},split=4,atomic=yes", "rcr"),
)
def test_parts_of_k(chip, wishes, layout):
    def matrix(letter, rows, columns, **how):
        return numbers(rows, columns, **how) if letter == "r" else numbers(columns, rows, **how).T

    a, b = matrix(layout[0], 35, 300), matrix(layout[1], 300, 72)
    c, out = (matrix(layout[2], 35, 72, dtype="f", seed=seed) for seed in (1, 2))
    chip(a, b, c=c, beta=0.5, out=out, strategy=wishes, deterministic="atomic" not in wishes)
    np.testing.assert_array_equal(out, wide(a) @ wide(b) + c / 2)


@on_chips("dtype", ("b",), ("d",), ("f",))
def test_parts_of_k_in_other_types(chip, dtype):
    if (chip.arch, dtype) == ("xe-hpg", "d"):
        pytest.skip("it has no f64")
    a, b, depth = numbers(9, 150, dtype=dtype), numbers(33, 150, dtype=dtype).T, 64 // np.dtype(dtype).itemsize
    result = chip(a, b, strategy=f"tile=8x32x{depth},waves=1x2,teams=2,split=2", clamp=(-20, 30))
    np.testing.assert_array_equal(result, np.clip(wide(a) @ wide(b), -20, 30))


@on_chips("wishes odd", (BLOCKS, False), (f"{SMALL},split=2,edges=realign/masks/auto", True))
def test_batches(chip, wishes, odd):
    a, b = numbers(2, 1, 17, 70, odd=odd), numbers(3, 70, 24, odd=odd)
    np.testing.assert_array_equal(chip(a, b, strategy=wishes, out_dtype="f32"), wide(a) @ wide(b))
    left, right = [a[1, 0], a[0, 0], a[1, 0]], list(b)
    results = gemmforge.matmul(left, right, device=chip.device, strategy=wishes, out_dtype="f32")
    np.testing.assert_array_equal(results, wide(np.array(left)) @ wide(b))


@on_chips(
    "wishes routed",
    (SMALL, True),
    (BLOCKS, False),
    (f"{BLOCKS},resident=1", True),
    ("tile=32x32x32,waves=2x2,swap=yes", False),
)
def test_groups_start_at_any_row(chip, wishes, routed):
    ends, rows = np.array([0, 3, 3, 40, 41, 58], "i"), np.random.default_rng(0).permutation(61).astype("i")
    a, b = numbers(70, 61).T if "swap" in wishes else numbers(61, 70), numbers(6, 70, 40)
    routes = {"gather": rows, "scatter": rows[::-1].copy()} if routed else {}
    result, expected = chip(a, b, offsets=ends, strategy=wishes, out_dtype="f32", **routes), np.zeros((61, 40))
    for row, group in enumerate(np.searchsorted(ends, range(58), side="right")):
        expected[rows[60 - row] if routed else row] = wide(a[rows[row] if routed else row]) @ wide(b[group])
    np.testing.assert_array_equal(result, expected)


@on_chips("side", ("lower",), ("upper",))
def test_triangles(chip, side):
    a = numbers(100, 40)
    result = chip(a, a.T, triangle=side, strategy=SMALL, out_dtype="f32")
    np.testing.assert_array_equal(result, (np.tril if side == "lower" else np.triu)(wide(a) @ wide(a).T))


@on_chips(
    "wishes gate", ("tile=16x64x32,waves=2x2,routes=staged", "halves"), (BLOCKS, "halves"), (BLOCKS, "interleaved")
)
def test_gated_pairs_take_one_launch(chip, wishes, gate):
    a, b, bias = numbers(19, 70), numbers(80, 70).T, numbers(80)
    result = chip(a, b, bias=bias, activation="silu", gate=gate, strategy=wishes, out_dtype="f32")
    sums = wide(a) @ wide(b) + wide(bias)
    x, y = np.split(sums, 2, 1) if gate == "halves" else (sums[:, ::2], sums[:, 1::2])
    np.testing.assert_allclose(result, math.silu(x) * y, 1e-5, 1e-5)
    assert len(chip.entry.launches) == 1


@on_chips("dtype", (E4M3,), ("b",))
def test_blocks_of_sums_are_scaled_and_promoted(chip, dtype):
    a, b = numbers(19, 200, dtype=dtype), numbers(70, 200, dtype=dtype)
    scales = 2 ** numbers(19, 4, dtype="f"), 2 ** numbers(3, 4, dtype="f")
    left, right = Quantized(a.dtype, a, scales[0], block=(1, 64)), Quantized(b.dtype, b, scales[1], block=(32, 64))
    result = chip(left, right.T, strategy="tile=16x64x64,waves=1x2", out_dtype="f32")
    np.testing.assert_array_equal(result, wide(left.dequantize()) @ wide(right.dequantize()).T)
    assert "promotion" in chip.entry.strategy.scales[0]


def weights(name, fed, zero, rows, k, group):
    """Every code but NaN and the infinities. Zero points of any size, and scales that round."""
    random, bits = np.random.default_rng(1), gemmforge.core.types.dtype(name).bits
    codes = random.integers(0, 256, (rows, 512), "B")[:, : -(-k * bits // 8)]
    codes[codes & 0x7F >= {"e4m3": 0x7F, "e5m2": 0x50, "e4m3fnuz": 0x7F}.get(name, 0x80)] = 1
    codes[(codes == 0x80) & name.endswith("fnuz")] = 1
    blocks = (rows, -(-k // group))
    scale = random.integers(120, 134, blocks, "B") if name == "mxfp4" else random.uniform(0.5, 2, blocks).astype(fed)
    zeros = zero and random.uniform(0, 1 << bits - 1, blocks).astype(zero)
    return Quantized(name, codes, scale, zeros, shape=(rows, k), block=(1, group))


@on_chips(
    "name fed zero group wishes",
    ("u4", "e", "B", 64, "routes=staged/registers"),
    ("i4", "e", None, 32, ""),
    ("mxfp4", BF16, None, 32, "routes=registers"),
    ("u4", BF16, "B", 128, "teams=2,tile=8x32x128,split=2"),
    ("i4", BF16, None, 48, "edges=masks"),
    ("i8", BF16, "b", 32, "routes=staged"),
    ("e4m3", BF16, None, 128, ""),
    ("e5m2", BF16, None, 16, ""),
    ("u8", "e", "e", 64, ""),
    ("e4m3fnuz", BF16, None, 64, ""),
)
def test_weights_are_expanded_in_registers(chip, name, fed, zero, group, wishes):
    """A picks single weights, so each is compared exactly."""
    w, picks = weights(name, fed, zero, 37, 301, group), [*range(0, 301, 19), 299, 300]
    a = numbers(len(picks), 301, dtype=fed)
    a[...] = np.eye(301)[picks]
    result = chip(a, w.T, strategy=f"tile=8x32x64,waves=1x2,scales=plain/operand/plain,{wishes}", out_dtype="f32")
    np.testing.assert_array_equal(result, w.dequantize().astype(fed).astype("f").T[picks])
    assert not any("copy" in each.function for each in chip.entry.launches)


@on_chips("name", ("e4m3",), ("e5m2",))
def test_expanded_weights_keep_their_nan_and_infinities(chip, name):
    codes = numbers(256, 1, dtype="B")
    codes[:, 0] = range(256)
    w, wishes = Quantized(name, codes, np.ones((256, 1), BF16), block=(1, 32)), "waves=1x2,scales=plain/operand/plain"
    result = chip(np.ones((1, 1), BF16), w.T, strategy=wishes, out_dtype="f32")
    np.testing.assert_array_equal(result, w.dequantize().astype("f").T)


@on_chips("wishes", ("routes=staged",), ("routes=registers",))
def test_each_half_of_a_gate_has_its_own_scales(chip, wishes):
    w, a = weights("i4", BF16, None, 40, 64, 32), np.eye(64, dtype=BF16)[::9]
    wishes += ",waves=1x2,teams=1,split=1,scales=plain/operand/plain"
    result = chip(a, w.T, gate="halves", epilogue=lambda x, y: x - y, strategy=wishes, out_dtype="f32")
    np.testing.assert_array_equal(result, np.subtract(*np.split(wide(w.dequantize().astype(BF16)).T[::9], 2, 1)))
    assert len(chip.entry.launches) == 1


def drawn_call(draw):
    """Operands, keywords and the result, with any features in any layouts."""
    m, n, k = (draw.choice(each) for each in ([1, 8, 19, 45], [1, 16, 33, 80], [0, 7, 64, 130, 256, 333, 600]))
    kind, odd = draw.choice(["one", "one", "batch", "groups"]), draw.random() < 0.3
    codes, gate = draw.choice([None, None, "u4", "i8", "mxfp4"]), draw.choice([None, None, "halves", "interleaved"])
    fed, stack, wide_n = BF16 if codes == "mxfp4" else draw.choice([BF16, "e"]), [3] * (kind != "one"), n << bool(gate)

    def matrix(*shape, dtype=fed):
        how = {"dtype": dtype, "odd": odd and draw.random() < 0.7, "seed": draw.randrange(99)}
        return numbers(*shape, **how) if draw.random() < 0.6 else numbers(*shape[:-2], *shape[:-3:-1], **how).mT

    a, b = matrix(*stack * (kind == "batch"), m, k), matrix(*stack, k, wide_n)
    values = wide(b)
    if codes and k:
        group = 32 if codes == "mxfp4" else draw.choice([16, 64, 128])
        data = numbers(*stack, wide_n, k if codes == "i8" else -(-k // 2), dtype="b", odd=odd).view("B")
        powers = matrix(*stack, wide_n, -(-k // group), dtype="b") % 2
        scale = (powers + 126).astype("B") if codes == "mxfp4" else (powers + 1).astype(fed)
        zero = matrix(*scale.shape, dtype="B") % 16 if codes == "u4" else None
        w = Quantized(codes, data, scale, zero, shape=(wide_n, k), block=(1, group))
        b, values = w.T, wide(w.dequantize()).mT
    out, keywords = matrix(*a.shape[:-1], n, dtype=draw.choice(["f", BF16])), {"gate": gate}
    sums, kept = wide(a) @ values, np.zeros((m, 1), bool)
    if kind == "groups":
        ends = keywords["offsets"] = np.array(sorted(draw.randint(0, m) for _ in range(3)), "i")
        groups = np.searchsorted(ends, range(m), side="right")
        sums, kept = sums[np.minimum(groups, 2), range(m)], groups[:, None] > 2
    if draw.random() < 0.4:
        sums = sums + wide(keywords.setdefault("bias", numbers(wide_n, dtype="f")))
    if gate:
        x, y = np.split(sums, 2, -1) if gate == "halves" else (sums[..., ::2], sums[..., 1::2])
        sums, keywords["epilogue"] = x - 2 * y, lambda x, y: x - 2 * y
    elif draw.random() < 0.4:
        sums = sums + wide(keywords.setdefault("c", matrix(*out.shape, dtype=out.dtype)))
    return a, b, {"out": out, **keywords}, np.where(kept, out, sums.astype(out.dtype))


@pytest.mark.parametrize("chip", ARCHS, indirect=True)
def test_any_features_with_any_strategy(chip, request):
    seeds, refused = range(200 if request.config.getoption("gemmforge_full") else 1), []
    for seed in seeds:
        draw = random.Random(f"{chip.arch} {seed}")
        a, b, keywords, expected = drawn_call(draw)
        wishes = [
            draw.choice(["", "waves=1x2,teams=1", "waves=2x2,teams=1", "waves=1x2,teams=2", "waves=2x2,teams=4"]),
            draw.choice(["split=1", "split=0", "split=3", "resident=1", *["stream=yes"] * (len(keywords) < 3)]),
            draw.choice(["", "", "routes=staged", "routes=registers", "remainders=general", "remainders=halving"]),
        ]
        try:
            result = chip(a, b, strategy=",".join(wishes), **keywords)
        except Refusal as refusal:
            refused.append(f"{seed}, {wishes}: {refusal}")
        else:
            np.testing.assert_array_equal(wide(result), wide(expected), f"seed {seed}: {chip.entry.strategy}")
    assert len(refused) <= len(seeds) / 2, refused
