"""Scaled atoms, and weights that are expanded in registers, on the AMD emulators. Every result is exact."""

import functools

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import Quantized, registry
from gemmforge.core import planner, types
from gemmforge.core.packed import pack
from gemmforge.core.problem import ALIGNED, Problem, Shape
from gemmforge.core.scaling import MX_SCALING
from gemmforge.core.types import E2M1, E4M3
from gemmforge.errors import CheckFailed
from gemmforge.explain.report import loop_cycles
from gemmforge.quantized.arrays import sealed
from gemmforge.runtime import manifest, request
from gemmforge_amd_common.emulator import AmdEmulator
from gemmforge_amd_common.emulator import packed as conversions
from gemmforge_conformance.doctor import probes, tasks

BF16, F16, E8M0 = ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e8m0fnu
ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")
MX = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
WHOLE = "split=1,stream=no,scales={}/{}/plain,"
BOTH, WEIGHTS = WHOLE.format("operand", "operand"), WHOLE.format("plain", "operand")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def placed(array, aligned, columns=False):
    """A copy among bytes of 0xFF. Unless it is aligned, its pitch is 3 more than a line and it ends a 64-byte block."""
    lines = array.swapaxes(-1, -2) if columns else array
    length, gap = lines.shape[-1], -lines.shape[-1] % 48 + 48 if aligned else 3
    size = lines.size // length * (length + gap) * array.itemsize
    room = np.full(size + 64, 0xFF, np.uint8)
    start = -(room.ctypes.data + (0 if aligned else size - gap * array.itemsize)) % 64
    copy = room[start : start + size].view(array.dtype).reshape(*lines.shape[:-1], -1)[..., :length]
    copy[...] = lines
    return copy.swapaxes(-1, -2) if columns else copy


def quantized(random, name, shape, scale=E8M0, zero=None, block=(1, 32), aligned=True, columns=False):
    """An operand with a different scale in every block, and its values. Its scales are never aligned."""
    dtype, (*stack, rows, k) = types.dtype(name), shape
    table = range(-7 * (name[0] == "i"), 8) if dtype.integer else (-3, -1.5, -0.5, 0, 1, 2)
    values = random.choice(table, shape).astype(float)
    codes = values.astype(dtype.numpy).view(np.uint8)
    if dtype.packing > 1:  # the codes that fill a row's last byte are not zero
        codes = pack(np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -k % dtype.packing)], constant_values=5), dtype)
    extents, parts = (*stack, -(-rows // block[0]), -(-k // block[1])), []
    for kind, choices, apply in ((zero, range(8), np.subtract), (scale, (0.25, 0.5, 1, 2), np.multiply)):
        drawn = random.choice(choices, extents)
        parts.insert(0, kind and placed(drawn.astype(kind), False, columns))
        if kind:
            values = apply(values, drawn.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :k])
    return Quantized(dtype, placed(codes, aligned), *parts, shape=(rows, k), block=block), values


def plain(random, dtype, shape):
    values = random.integers(-2, 3, shape).astype(float)
    return placed(values.astype(dtype), True), values


def check(arch, strategy, first, second):
    """One unit makes a workgroup take every tile."""
    (a, a_values), (b, b_values), device = first, second, AmdEmulator(arch, units=1)
    found = gemmforge.matmul(a, b.T, out_dtype="f32", device=device, strategy=strategy.rstrip(","))
    np.testing.assert_array_equal(found, a_values @ b_values.T)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("arch", "a", "b", "strategy", "options"),
    [
        ("gfx950", "e2m1", "e2m1", "tile=64x64x256,edges=bounds/bounds/bounds", {}),
        ("gfx950", "e4m3", "e2m1", "tile=64x64x128,edges=regroup/regroup/bounds", {}),
        ("gfx950", "e2m3", "e5m2", "tile=64x64x256,edges=bounds/bounds/bounds", {"aligned": False, "columns": True}),
        ("gfx950", "e3m2", "e2m1", "edges=predicate/predicate/predicate", {"aligned": False}),
        ("gfx1250", "e2m1", "e4m3", "tile=64x64x256,edges=tensor-codes/regroup/bounds", {"aligned": False}),
        ("gfx1250", "e3m2", "e2m1", "tile=64x64x128", {"columns": True}),
        full("gfx950", "e2m1", "e3m2", "tile=64x64x256,edges=realign-regroup/realign/bounds", {"aligned": False}),
        full("gfx950", "e4m3", "e4m3", "tile=16x32x512", {}),
        full("gfx950", "e2m1", "e2m1", "tile=64x64x256,remainders=general,prefetch=1", {}),
        full("gfx1250", "e2m1", "e2m3", "tile=64x64x256,routes=staged", {"aligned": False}),
        full("gfx1250", "e5m2", "e2m1", "edges=predicate,prefetch=0,remainders=general", {}),
        *(full(arch, a, b, "tile=128x128x256", {}) for arch in ("gfx950", "gfx1250") for a in MX for b in MX),
    ],
)
def test_mx_formats_at_odd_sizes(random, arch, a, b, strategy, options):
    first, second = (quantized(random, name, (rows, 619), **options) for name, rows in ((a, 67), (b, 37)))
    check(arch, BOTH + strategy, first, second)


@pytest.mark.parametrize("arch", ["gfx950", full("gfx1250")])
def test_every_kind_of_k_tail_meets_only_its_own_scales(random, arch):
    for k in (1, 17, 32, 33, 63, 65, 97, 128, 129, 200, 255, 256, 257, 545):
        first, second = (quantized(random, name, (5, k)) for name in ("e4m3", "e2m1"))
        check(arch, BOTH + "tile=32x32x256,edges=bounds/bounds/bounds", first, second)


@pytest.mark.parametrize(
    ("arch", "fed", "codes", "options"),
    [
        ("gfx950", BF16, "e2m1", {}),
        ("gfx950", F16, "u4", {"scale": F16, "zero": np.uint8, "block": (1, 128), "columns": True}),
        ("gfx942", BF16, "i4", {"scale": BF16, "zero": np.int8, "aligned": False}),
        ("gfx90a", BF16, "i8", {"scale": BF16, "zero": BF16, "block": (1, 64)}),
        ("gfx1100", BF16, "e2m1", {"columns": True}),
        ("gfx1201", F16, "i8", {"scale": F16, "zero": F16}),
        ("gfx1201", BF16, "e4m3", {"scale": BF16}),
        ("gfx1250", BF16, "u8", {"scale": BF16, "zero": np.uint8, "block": (1, 64)}),
        *(
            full(arch, fed, codes, {"scale": fed, "zero": zero, "block": (1, group), "aligned": group != 64})
            for arch in ARCHS
            for fed, codes, zero, group in (
                (F16, "u4", np.uint8, 32),
                (BF16, "u4", BF16, 64),
                (F16, "i4", None, 256),
                (BF16, "i8", np.int8, 128),
                (BF16, "e2m1", None, 64),
                (BF16, "e5m2", None, 32),
            )
            if (arch, fed) != ("gfx90a", F16)  # whose matrix unit would flush small weights
        ),
    ],
)
def test_weights_are_expanded_in_registers(random, arch, fed, codes, options):
    check(
        arch, WEIGHTS + "tile=32x64x128", plain(random, fed, (35, 427)), quantized(random, codes, (67, 427), **options)
    )


@pytest.mark.parametrize(
    ("arch", "strategy", "group"),
    [
        ("gfx950", "tile=16x64x512,waves=1x2,teams=4,unroll=4", 128),
        ("gfx1100", "tile=16x128x256,waves=1x4,teams=2,resident=2", 64),
        ("gfx1250", "tile=16x32x512,waves=1x1,teams=4,stages=2", 256),
        full("gfx942", "tile=16x32x512,waves=1x1,teams=4,resident=2,remainders=halving", 32),
        full("gfx1201", "tile=16x64x384,waves=1x1,teams=2,remainders=general,unroll=0", 128),
        full("gfx1201", "tile=16x64x384,waves=1x1,teams=2", 128),
    ],
)
def test_teams_meet_their_own_scales_in_whole_steps_and_in_the_tail(random, arch, strategy, group):
    weights = quantized(random, "u4", (37, 4011), BF16, np.uint8, (1, group))
    check(arch, WEIGHTS + strategy, plain(random, BF16, (9, 4011)), weights)


@pytest.mark.parametrize(
    ("arch", "fed", "codes", "zero", "way"),
    [
        ("gfx950", BF16, "u4", np.uint8, "operand"),
        ("gfx1100", BF16, "u4", np.uint8, "promotion"),
        ("gfx1250", BF16, "u4", np.uint8, "operand"),
        ("gfx1250", BF16, "i4", None, "operand"),
        *(
            full(arch, fed, codes, zero, way)
            for arch in ARCHS
            for fed in (BF16, F16)
            for codes, zero in (("u4", np.uint8), ("u4", None), ("i4", np.int8), ("i4", None), ("u8", np.uint8))
            for way in ("operand", "promotion")
            if (arch, fed, way) != ("gfx90a", F16, "operand")
        ),
    ],
)
def test_integers_less_any_zero_point_are_rounded_once(random, arch, fed, codes, zero, way):
    """Each value is picked out by a row of the identity. The scales span their type, from subnormals on."""
    dtype, info = types.dtype(codes), ml_dtypes.finfo(fed)
    values = random.integers(0, 1 << dtype.bits, (256, 32)) - (codes[0] == "i") * 8
    zeros = zero and np.arange(256).astype(zero)[:, None]
    least = info.minexp - 3 * ((arch, way) != ("gfx90a", "operand"))  # whose matrix unit flushes subnormals
    powers = np.linspace(least, info.maxexp - 10, 256).round()[random.permutation(256), None]
    scales = (random.uniform(1, 2, (256, 1)) * random.choice((-1, 1), (256, 1)) * 2**powers).astype(fed)
    stored = pack(values.astype(dtype.numpy).view(np.uint8), dtype) if dtype.packing > 1 else values.astype(np.uint8)
    weights, strategy = Quantized(dtype, stored, scales, zeros, block=(1, 32)), WHOLE.format("plain", way)
    options = {"out_dtype": "f32", "device": f"emulator:{arch}", "strategy": strategy + "tile=32x128x128"}
    exact = ((values - (zeros if zero else 0)) * scales.astype(float)).astype(np.float32)
    found = gemmforge.matmul(np.eye(32, dtype=fed), weights.T, **options)
    np.testing.assert_array_equal(found.T, exact.astype(fed).astype(np.float32) if way == "operand" else exact)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1250", full("gfx1100")])
@pytest.mark.parametrize("name", ["e4m3", "e2m1", full("e5m2"), full("e4m3fnuz")])
def test_every_code_and_the_extreme_scales_expand_exactly(arch, name):
    dtype, scales = types.dtype(name), np.array([0, 1, 127, 140, 230, 255], np.uint8)[2 * (name != "e2m1") :]
    codes = np.zeros((len(scales) << dtype.bits, 32), np.uint8)
    codes[:, 5], scale = np.arange(len(codes)) % (1 << dtype.bits), scales.repeat(1 << dtype.bits)[:, None]
    weights = Quantized(dtype, pack(codes, dtype) if dtype.packing > 1 else codes, scale, block=(1, 32))
    values = codes[:, 5].view(dtype.numpy).astype(float) * scale[:, 0].view(E8M0).astype(float)
    picker = np.eye(32, dtype=BF16)[5:6]
    found = gemmforge.matmul(picker, weights.T, out_dtype="f32", device=f"emulator:{arch}", strategy=WEIGHTS[:-1])
    np.testing.assert_array_equal(found[0], values)


@pytest.mark.parametrize(
    ("arch", "codes"), [("gfx950", "e4m3"), ("gfx942", "e4m3fnuz"), ("gfx1201", "e4m3"), full("gfx1250", "e5m2")]
)
@pytest.mark.parametrize("tile", ["64x64x128", full("256x128x128"), full("16x64x256"), full("64x256x128")])
def test_atoms_promote_block_scaled_fp8(random, arch, codes, tile):
    first = quantized(random, codes, (67, 427), np.float32, block=(1, 128), columns=arch == "gfx942")
    check(arch, BOTH + f"tile={tile}", first, quantized(random, codes, (300, 427), np.float32, block=(128, 128)))


@pytest.mark.parametrize(
    ("arch", "edge"),
    [("gfx950", "bounds"), ("gfx950", "regroup"), full("gfx1250", "tensor-codes"), full("gfx1201", "bounds")],
)
def test_gated_experts_take_their_own_scales(random, arch, edge):
    """As gpt-oss has them. The halves' scales, and the experts', are misaligned differently."""
    (a, rows), (experts, values) = plain(random, BF16, (50, 290)), quantized(random, "e2m1", (3, 2 * 41, 290))
    ends, strategy = np.array([13, 13, 50], np.int32), WEIGHTS + f"tile=32x128x128,edges=auto/{edge}/bounds"
    options = {"gate": "halves", "activation": "relu", "out_dtype": "f32", "strategy": strategy}
    found = gemmforge.grouped_matmul(a, experts.T, ends, device=f"emulator:{arch}", **options)
    gate, up = np.split(np.concatenate([rows[:13] @ values[0].T, rows[13:] @ values[2].T]), 2, axis=1)
    np.testing.assert_array_equal(found, np.maximum(gate, 0) * up)


@pytest.mark.parametrize(
    ("arch", "codes", "tile"),
    [("gfx950", "e2m1", "64x64x256"), full("gfx950", "e4m3", "32x64x512"), full("gfx1250", "e2m1", "64x64x256")],
)
@pytest.mark.parametrize("gate", [None, "halves"])
def test_prepacked_scales_are_read_where_they_are(random, arch, codes, tile, gate):
    (a, rows), (experts, values) = quantized(random, codes, (20, 330)), quantized(random, codes, (2, 74, 330))
    packed = gemmforge.prepack(experts, arch=arch)
    packed = packed.replace(scale=sealed(np.ones_like(packed.scale)), words=packed.words)
    options = {"gate": gate, "out_dtype": "f32", "strategy": BOTH + f"tile={tile},edges=auto/regroup/bounds"}
    found = gemmforge.grouped_matmul(a, packed.T, np.array([13, 20], np.int32), device=f"emulator:{arch}", **options)
    wanted = np.concatenate([rows[:13] @ values[0].T, rows[13:] @ values[1].T])
    np.testing.assert_array_equal(found, np.prod(np.split(wanted, 2, 1), 0).astype(np.float32) if gate else wanted)


def test_prepacked_scales_never_differ_from_the_copy_that_kernels_read(random):
    torch = pytest.importorskip("torch")
    w = quantized(random, "e2m1", (6, 70))[0]
    packed = gemmforge.prepack(w, arch="gfx950")
    assert not np.shares_memory(packed.scale, w.scale)
    with pytest.raises(ValueError, match="read-only"):
        packed.scale[...] = 1
    with torch.inference_mode():
        made = gemmforge.prepack(w.to("cpu"), arch="gfx950")
    for tensors in (made, packed.to("cpu")):
        assert "b_words" in request.read(w, tensors.T, None, {}, None)[3]
        tensors.scale[0] = tensors.scale[1]
        for each in (tensors.T, tensors.map(torch.clone).T):
            assert "b_words" not in request.read(w, each, None, {}, None)[3]


def test_prepacked_scales_serve_calls_that_cannot_read_the_copy(random):
    (a, rows), (w, values) = quantized(random, "e2m1", (6, 70)), quantized(random, "e2m1", (6, 70))
    packed, wanted = gemmforge.prepack(w, arch="gfx950"), rows @ values.T
    multiply = functools.partial(gemmforge.matmul, out_dtype="f32", device="emulator:gfx950")
    np.testing.assert_array_equal(multiply(packed, a.T), wanted.T)
    np.testing.assert_array_equal(multiply(a, packed.T, device="emulator:gfx1100"), wanted)
    np.testing.assert_array_equal(multiply(a, packed.T, gate="interleaved"), wanted[:, ::2] * wanted[:, 1::2])
    out = gemmforge.prepack(quantized(random, "e2m1", (6, 6))[0], arch="gfx950")
    with pytest.raises(gemmforge.RequestError, match="prepacked"):
        multiply(a, w.T, out_dtype=None, out=out.replace(scale=out.scale.copy(), words=out.words))


@pytest.mark.parametrize(("codes", "scaling"), [(E2M1, MX_SCALING), (E4M3, None), full(E4M3, MX_SCALING)])
def test_gfx950_loops_keep_the_matrix_unit_busy(codes, scaling):
    backend = registry.backend("gfx950")
    problem = Problem(codes, codes, shape=Shape(4096, 4096, 8192), scaling=(scaling, scaling))
    build = functools.partial(planner.build_entry, backend, problem, ALIGNED)
    call = problem.dense_call() | {"a_scale": 5 << 40, "b_scale": 6 << 40, "lda_scale": 256, "ldb_scale": 256}
    loop = loop_cycles(backend, planner.first_built(backend, problem, ALIGNED, {}, build), call)
    assert loop["multiplying"] >= 0.9
    assert loop["conflict_cycles"] == 0


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
@pytest.mark.parametrize(
    ("name", "misread"), [("scaled-conversions", lambda scale: scale | 1), ("nan-scales", lambda scale: scale % 255)]
)
def test_the_doctor_finds_a_chip_that_scales_its_conversions_otherwise(arch, name, misread, monkeypatch):
    backend, scaled = registry.backend(arch), conversions._scaled
    (probe,) = (each for each in probes.assumptions(backend, 2) if each.name == name)
    kernel = probe.build(backend)
    run = functools.partial(tasks.perform, f"emulator:{arch}", 2, manifest.pack(kernel), probe.tasks(kernel)[0], 0)
    run()
    monkeypatch.setattr(
        conversions, "_scaled", lambda word, pair, scale, *more: scaled(word, pair, misread(scale & 255), *more)
    )
    with pytest.raises(CheckFailed, match="wrong"):
        run()
