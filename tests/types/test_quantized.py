"""`Quantized`, checkpoints' layouts, `quantize` on the host, and `prepack`."""

import ml_dtypes
import numpy as np
import pytest

from gemmforge import Quantized, RequestError, prepack, quantize
from gemmforge.core import types

RANDOM = np.random.default_rng(0)
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def words(fields, bits, order=None):
    """Along the last axis: field i of a word, from the lowest, holds element `order[i]` of its group."""
    groups = fields.astype(np.uint32).reshape(*fields.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    return (groups << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def layer(bits, k=96, n=16, group=32):
    codes, zeros = RANDOM.integers(0, 1 << bits, (k, n)), RANDOM.integers(0, 1 << bits, (-(-k // group), n))
    return codes, zeros, RANDOM.uniform(0.5, 2, zeros.shape).astype(np.float16)


def test_narrow_codes_lie_low_bits_first():
    np.testing.assert_array_equal(
        Quantized("i4", np.array([[0x21, 0xAF]], np.uint8), shape=(1, 3)).dequantize(), [[1, 2, -1]]
    )
    six = Quantized("e2m3", np.array([[1, 2, 3, 63, 8]], np.uint8).view(ml_dtypes.float6_e2m3fn))
    assert six.data.tolist() == [[*(1 | 2 << 6 | 3 << 12 | 63 << 18).to_bytes(3, "little"), 8, 0, 0]]
    assert six.dequantize().tolist() == [[0.125, 0.25, 0.375, -7.5, 1]]


def test_awq():
    codes, zeros, scales = layer(4)
    w = Quantized.from_awq(*(words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros)), scales)
    assert w.scale.T.flags.c_contiguous and w.zero_point.T.flags.c_contiguous
    assert (w.shape, w.block, w.T.shape) == ((16, 96), (1, 32), (96, 16))
    np.testing.assert_array_equal(w.T.dequantize(), (codes - zeros.repeat(32, 0)) * scales.repeat(32, 0))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("version", "shuffled"), [("gptq", False), ("gptq", True), ("gptq_v2", True)])
def test_gptq_with_a_short_last_group(bits, version, shuffled):
    codes, zeros, scales = layer(bits, k=80)
    g_idx = (RANDOM.permutation(80) if shuffled else np.arange(80)).astype(np.int32) // 32
    stored = (zeros - (version == "gptq")) % (1 << bits)
    w = Quantized.from_gptq(words(codes.T, bits).T, words(stored, bits), scales, g_idx, checkpoint_format=version)
    assert (w.order is not None) == shuffled
    np.testing.assert_array_equal(w.T.dequantize(), (codes - zeros[g_idx]) * scales[g_idx])


def test_gpt_oss_experts_are_used_in_place():
    blocks, scales = RANDOM.integers(0, 256, (2, 3, 2, 16), np.uint8), RANDOM.integers(120, 130, (2, 3, 2), np.uint8)
    values = np.stack([FP4[blocks & 15], FP4[blocks >> 4]], -1).reshape(2, 3, 2, 32)
    w = Quantized.from_gpt_oss(blocks, scales)
    assert np.shares_memory(w.data, blocks) and w[1].shape == (3, 64)
    np.testing.assert_array_equal(
        w.dequantize(), np.ldexp(values, scales[..., None].astype(int) - 127).reshape(2, 3, 64)
    )


def test_blocks_follow_from_the_scales_where_they_can():
    data = np.zeros((6, 256), np.int8)
    for shape, block in (((), (0, 0)), ((6,), (1, 0)), ((6, 1), (1, 0)), ((6, 2), (1, 128)), ((3, 4), (2, 64))):
        assert Quantized("i8", data, np.ones(shape, np.float32)).block == block


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantized("i8", np.zeros((2, 200), np.int8), np.ones((2, 2), np.float32)), "give block="),
        (lambda: Quantized("mxfp4", np.zeros((2, 32), np.uint8), np.ones((2, 1), np.uint8)), r"needs \(2, 2\)"),
        (lambda: Quantized("mxfp4", np.zeros((2, 16), np.uint8), np.ones((2, 1), np.float32)), "E8M0 bytes"),
        (lambda: Quantized("u4", np.zeros((2, 16), np.uint8), shape=(2, 16)), "does not hold u4"),
        (lambda: Quantized("e4m3", np.zeros((2, 2), ml_dtypes.float8_e4m3fnuz)), "not e4m3fnuz"),
        (lambda: Quantized("u8", np.zeros((2, 2), np.uint8), order=np.zeros(2, int)), "columns once"),
        (lambda: Quantized.from_awq(np.zeros((4, 8), np.int32), np.zeros((1, 1), np.int32), np.ones((1, 8))), "AWQ"),
        (lambda: quantize(np.zeros((2, 2), np.float32), "bf16"), "8 bits or fewer"),
        (lambda: quantize(np.zeros((2, 2), np.float32), "mxfp4", (1, 16)), "blocks of"),
        (lambda: quantize(np.zeros((2, 2), np.float32), "i8", seed=0.5), "seed"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(RequestError, match=message):
        make()


@pytest.mark.parametrize("name", types.MX)
def test_mx_follows_the_ocp_rule(name):
    dtype, x = types.dtype(name), (RANDOM.standard_normal((3, 64)) * [[1e-3], [1], [1e20]]).astype(np.float32)
    x[:, 45:], largest = 0, float(ml_dtypes.finfo(dtype.numpy).max)
    exponent = np.floor(np.log2(abs(x).reshape(3, 2, 32).max(-1))) - np.floor(np.log2(largest))
    scale = 2.0 ** exponent.repeat(32, 1)
    q = quantize(x[:, :45], name)
    np.testing.assert_array_equal(q.scale, exponent + 127)
    expected = (x / scale).clip(-largest, largest).astype(dtype.numpy).astype(np.float32) * scale
    np.testing.assert_array_equal(q.dequantize(), expected[:, :45])


@pytest.mark.parametrize("block", [(1, 16), (4, 16), (1, None), (None, 1), (None, None)])
@pytest.mark.parametrize("name", ["i8", "u8", "i4", "u4"])
@pytest.mark.parametrize("held", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_integers_are_within_half_a_step(name, block, held):
    x = (RANDOM.standard_normal((2, 7, 37)) + 0.5).astype(held)
    q = quantize(x, name, block)
    step = q.scale.astype(np.float32).repeat(block[0] or 7, 1).repeat(block[1] or 37, 2)[:, :7, :37]
    assert (abs(q.dequantize() - x.astype(np.float32)) <= step * 0.5001).all()
    assert step.max() <= 2.02 * float(abs(x).max()) / ((1 << q.dtype.bits) - 2)


def test_fp8_blocks_have_the_usual_scales():
    x = RANDOM.standard_normal((3, 256)).astype(np.float32)
    q, scale = quantize(x, "e4m3", (1, 128)), abs(x).reshape(3, 2, 128).max(-1) / np.float32(448)
    np.testing.assert_array_equal(q.scale, scale)
    np.testing.assert_array_equal(q.data, (x * (1 / scale).repeat(128, 1)).astype(ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize("name", ["mxfp4", "e4m3", "u4", "i8"])
def test_zeros_and_extremes_survive_and_nan_stays_in_its_block(name):
    x = np.zeros((5, 32), np.float32)
    x[1, :2], x[2, 0], x[3, 0], x[4, 0] = (2e38, -2e38), 1e-30, np.nan, -np.inf
    back = quantize(x, name).dequantize()
    np.testing.assert_allclose(back[:3], x[:3], 0.25)
    assert np.isnan(back[3:]).all()
    assert [quantize(np.zeros(shape, np.float32), name).dequantize().shape for shape in ((0, 5), (2, 0))] == [
        (0, 5),
        (2, 0),
    ]


@pytest.mark.parametrize("name", ["i8", "u8", "i4", "u4", "e4m3", "e2m1"])
@pytest.mark.parametrize("held", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_values_stay_within_the_range_of_their_type(name, held):
    top = float(ml_dtypes.finfo(held).max)
    x = np.stack([np.ones(201), np.linspace(-1, 1, 201)], 1) * top
    x = np.concatenate([x, -x, 0.999 * x]).astype(held)
    for seed in (None, 1):
        back = quantize(x, name, (1, 16), scale_dtype=held, seed=seed).dequantize()
        assert np.isfinite(back.astype(held)).all()
        np.testing.assert_allclose(back / top, x.astype(float) / top, atol=0.02 if name in ("i8", "u8") else 0.34)


def test_a_seed_repeats_and_rounds_without_bias():
    x = np.tile(np.float32([7, 2.25]), (2, 1000, 1))
    first, again, other = (quantize(x, "i4", seed=seed).dequantize()[..., 1] for seed in (1, 1, 1 << 31))
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()
    assert abs(first.mean() - 2.25) < 0.04


def test_tensors_give_what_arrays_give():
    torch = pytest.importorskip("torch")
    x = RANDOM.standard_normal((3, 70)).astype(ml_dtypes.bfloat16)
    for name, block in (("u4", (1, 32)), ("mxfp6", None), ("e4m3", (1, 128))):
        own, tensors = quantize(x, name, block), quantize(torch.tensor(x.astype(np.float32)).bfloat16(), name, block)
        for each in (tensors, own.to("cpu"), prepack(tensors, arch="gfx942")):
            assert isinstance(each.data, torch.Tensor)
            np.testing.assert_array_equal(each.dequantize().numpy(), own.dequantize())


def test_prepack_keeps_the_values_and_aligns_the_rows():
    b = RANDOM.standard_normal((2, 37, 5)).astype(np.float16)
    packed = prepack(b)
    assert (packed == b).all() and packed.strides[1:] == (2, 128) and packed.ctypes.data % 128 == 0
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[None]
    fnuz = prepack(every, "a", arch="gfx942")
    assert fnuz.dtype == types.E4M3FNUZ
    np.testing.assert_array_equal(fnuz.dequantize(), every.astype(np.float32))
    summed = prepack(
        Quantized("u4", np.full((1, 20), 0x21, np.uint8), None, 3, shape=(1, 39), block=(1, 32)), sums=True
    )
    assert summed.sums.tolist() == [[48, 10]]


def test_prepack_turns_scales_of_groups_upright_unless_pairs_are_interleaved():
    w = quantize(RANDOM.standard_normal((6, 96)).astype(np.float16), "u4", (1, 32))
    packed, paired = prepack(w), prepack(prepack(w), gate="interleaved")
    assert (packed.scale.strides, packed.zero_point.strides, paired.scale.strides) == ((2, 12), (1, 6), (6, 2))
    np.testing.assert_array_equal(packed.dequantize(), w.dequantize())


def test_quantize_plans_apart_for_each_alignment():
    pool = np.random.default_rng(0).standard_normal(4 * 32 + 8).astype(np.float16)
    for start in (0, 1, 0):
        x = pool[start : start + 4 * 32].reshape(4, 32)
        own, host = (quantize(x, "u8", (1, 16), device=device) for device in ("emulator:gfx950", None))
        assert (own.block, own.shape, own.scaling) == (host.block, host.shape, host.scaling)
        assert np.array_equal(own.dequantize(), host.dequantize())


def test_a_kernels_seed_is_of_the_same_library_as_x():
    torch = pytest.importorskip("torch")
    with pytest.raises(RequestError, match="all numpy arrays or none"):
        quantize(torch.ones(2, 16), "e4m3", seed=np.array(5, np.int32), device="emulator:gfx942")
