"""Scaled operands and quantized results through `matmul`, by each of the core's ways."""

import attrs
import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import Quantized, quantize, registry
from gemmforge.core import planner, types
from gemmforge.core.narrow import result_passes
from gemmforge.core.problem import Batching, Problem
from gemmforge.core.scaling import Output, Scaling, implied
from gemmforge.quantized import options
from gemmforge.runtime import quantizing

CHIP = "emulator:gfx942"
RANDOM = np.random.default_rng(0)
BF16 = ml_dtypes.bfloat16


def operand(text, *shape, **more):
    """Small codes and scales that are powers of two, so that every way gives exact sums. `text` is TYPE[/SCALES]."""
    name, _, scales = text.partition("/")
    dtype, scaling = types.dtype(name), options.scalings(name, scales or None)[0]
    codes = RANDOM.integers(0 if name[0] == "u" else -4, 5, shape).astype(np.float32).astype(dtype.numpy)
    if scaling is None:
        return Quantized(dtype, codes, **more) if dtype.bits <= 8 else codes
    extents = (*shape[:-2], *scaling.extents(*shape[-2:]))
    scale = scaling.scale and (2.0 ** RANDOM.integers(-2, 2, extents)).astype(np.float32).astype(scaling.scale.numpy)
    zero = scaling.zero and RANDOM.integers(0, 4, extents).astype(scaling.zero.numpy)
    if scaling.layout == "c":
        scale, zero = (x if x is None else x.swapaxes(-1, -2).copy().swapaxes(-1, -2) for x in (scale, zero))
    return Quantized(name if implied(name) else dtype, codes, scale, zero, block=scaling.block, **more)


def wide(x):
    return (x.dequantize() if isinstance(x, Quantized) else x).astype(np.float64)


def product(a, b):
    return wide(a) @ wide(b).swapaxes(-1, -2)


def check(a, b, scales="auto", device=CHIP, out_dtype="f32", strategy=""):
    d = gemmforge.matmul(a, b.mT, out_dtype=out_dtype, device=device, strategy=f"scales={scales},{strategy}")
    np.testing.assert_array_equal(d, product(a, b))


@pytest.mark.parametrize(
    ("a", "b", "scales"),
    [
        ("e4m3/row", "e4m3/tensor", "e4m3fnuz+epilogue/e4m3fnuz+epilogue/plain"),
        ("e4m3/1x128:c", "e4m3/128x128", "e4m3fnuz+promotion/e4m3fnuz+promotion/plain"),
        ("mxfp6", "mxfp4", "bf16/bf16/plain"),
        ("f16", "u4/1x32:f16:u8", "plain/f16/plain"),
        ("bf16", "u4/1x64:f32:u8", "plain/bf16+promotion/plain"),
        ("i8/2x7:f32:f32", "u8/row:bf16:i32", "f32/f32+epilogue/plain"),
        ("i8/row:f32:i8", "i8/row:f32:i32", "epilogue/epilogue/plain"),
        ("i8/row:f32:i8", "u4/1x128:f16:u8", "epilogue/i8+promotion/plain"),
    ],
)
def test_each_way_is_exact(a, b, scales):
    check(operand(a, 5, 139), operand(b, 131, 139), scales)


def test_every_e4m3_code_keeps_its_value_on_the_fnuz_instruction():
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[:, None]
    a, b = Quantized("e4m3", codes, 3.0), Quantized("e4m3", codes[0x7E:0x7F], 0.5)
    check(a, b, "e4m3fnuz+epilogue/e4m3fnuz+epilogue/plain")


@pytest.mark.parametrize(("block", "device"), [("row", CHIP), ("1x32", CHIP), ("1x24", "emulator:sm90")])
def test_zero_points_give_exact_integers_from_sums_that_are_computed_or_given(block, device):
    a, b = operand(f"u8/{block}:none:u8", 3, 70), operand(f"i8/{block}:none:i32", 5, 70)
    b = b.replace(zero_point=b.zero_point * 1_000_003)
    expected = (wide(a).astype(np.int64) @ (b.data - b.zero_point.repeat(b.block[1] or 70, 1)[:, :70]).T).astype(
        np.int32
    )
    np.testing.assert_array_equal(gemmforge.matmul(a, b.T, device=device), expected)
    given = gemmforge.prepack(b, sums=True)
    np.testing.assert_array_equal(gemmforge.matmul(a, given.T, device=device), expected)
    assert (gemmforge.matmul(a, given.replace(sums=given.sums + 1).T, device=device) != expected).any()


@pytest.mark.parametrize("strategy", ["split=2", "teams=2,split=1"])
def test_groups_of_zero_points_are_taken_out_once_however_k_is_shared(strategy):
    a, b = operand("u8/1x32:none:u8", 3, 270), operand("i8/1x64:none:i8", 5, 270)
    check(a, b, out_dtype="i32", strategy=strategy)


@pytest.mark.parametrize(("name", "sums"), [("i4", np.int32), ("bf16", np.float32)])
def test_the_operands_sums_as_outputs(name, sums):
    a, b = operand(name, 2, 3, 37), operand(name, 5, 37)
    b = b if name == "i4" else np.asfortranarray(b)
    rows, columns = np.zeros((2, 3), sums), np.zeros((2, 5), sums)
    d = gemmforge.matmul(a, b.T, a_sums=rows, b_sums=columns, out_dtype=sums, device=CHIP)
    np.testing.assert_array_equal(d, product(a, b))
    np.testing.assert_array_equal(rows, wide(a).sum(-1))
    np.testing.assert_array_equal(columns, [wide(b).sum(-1)] * 2)


@pytest.mark.parametrize("scales", ["plain/f16/plain", "f16/operand/plain"])
def test_activation_order_moves_the_columns_of_either_operand(scales):
    check(operand("f16", 3, 75), operand("u4/1x32:f16:u8", 5, 75, order=RANDOM.permutation(75)), scales)


def test_a_batch_copies_what_is_broadcast_once():
    check(operand("mxfp8", 2, 1, 3, 40), operand("mxfp4", 3, 5, 40), "bf16/bf16/plain")


def test_a_list_of_operands_is_copied_behind_pointers():
    a, b = ([operand("e4m3", rows, 20).data for _ in range(2)] for rows in (3, 5))
    found = gemmforge.matmul(a, [each.T for each in b], out_dtype="f32", device=CHIP, strategy="scales=bf16/bf16/plain")
    np.testing.assert_array_equal(found, product(np.array(a), np.array(b)))


@pytest.mark.parametrize(
    ("a", "b", "scales"),
    [("e4m3/2x64", "e4m3/2x64", "bf16+promotion/bf16+promotion/plain"), ("i8/tensor:f32:i8", "i8/row:f32:i8", "auto")],
)
def test_gated_experts_with_routed_tokens(a, b, scales):
    a, experts = operand(a, 4, 70), operand(b, 3, 8, 70)
    gather, scatter = np.int32([3, 0, 9, 1, 2, 2]), np.int32([5, 4, 0, 1, 2, 3])
    options = {"gather": gather, "scatter": scatter, "gate": "interleaved", "strategy": f"scales={scales}"}
    out = np.full((6, 4), 7, np.float32)
    gemmforge.grouped_matmul(a, experts.T, np.int32([3, 3, 5]), out=out, device=CHIP, **options)
    expected, both = np.full((6, 4), 7.0), product(a, experts)
    for row, group in enumerate([0, 0, 0, 2, 2]):
        expected[scatter[row]] = gather[row] < 4 and both[group, gather[row], ::2] * both[group, gather[row], 1::2]
    np.testing.assert_allclose(out, expected, 1e-6)


def test_an_empty_sum_of_scaled_operands_is_the_bias():
    d = gemmforge.matmul(operand("mxfp4", 2, 0), operand("mxfp6", 3, 0).T, bias=np.float32([1, 2, 3]), device=CHIP)
    assert d.tolist() == [[1, 2, 3]] * 2


A, B = operand("bf16", 5, 24), operand("bf16", 75, 24)
VALUES = product(A, B).astype(np.float32)


@pytest.mark.parametrize("way", ["epilogue", "f32"])
def test_integer_results_saturate_after_their_scale_and_zero_point(way):
    scale, zero = (2.0 ** RANDOM.integers(-2, 2, 75)).astype(np.float32), 100
    options = {"out_scale": scale, "out_zero_point": zero, "strategy": f"scales=plain/plain/{way}"}
    d = gemmforge.matmul(A, B.T, out_dtype="u8", device=CHIP, **options)
    np.testing.assert_array_equal(d, (np.rint(VALUES / scale) + zero).clip(0, 255))


@pytest.mark.parametrize("way", ["epilogue", "f32"])
def test_fp8_with_a_scale_and_the_largest_magnitude(way):
    amax = np.full(1, 1e9, np.float32)
    d = gemmforge.matmul(
        A, B.T, out_dtype="e4m3", out_scale=0.125, amax=amax, device=CHIP, strategy=f"scales=plain/plain/{way}"
    )
    np.testing.assert_array_equal(d, (VALUES * 8).clip(-448, 448).astype(d.dtype))
    assert amax == abs(VALUES).max() > 56


@pytest.mark.parametrize(("name", "block"), [("mxfp4", None), ("e4m3", (None, None))])
def test_computed_scales_are_those_of_quantize(name, block):
    d, expected = gemmforge.matmul(A, B.T, out_dtype=name, out_block=block, device=CHIP), quantize(VALUES, name, block)
    assert (d.data.tobytes(), d.scale.tobytes()) == (expected.data.tobytes(), expected.scale.tobytes())


def test_quantized_rows_that_no_group_covers_stay_untouched():
    out = quantize(np.full((5, 75), 3, np.float32), "mxfp6")
    gemmforge.grouped_matmul(
        A, np.stack([B.T] * 2), np.int32([3, 1]), scatter=np.int32([4, 0, 2, 1, 3]), out=out, device=CHIP
    )
    expected = np.full((5, 75), 3, np.float32)
    expected[[4, 0, 2]] = VALUES[:3]
    np.testing.assert_array_equal(out.dequantize(), quantize(expected, "mxfp6").dequantize())


def test_stochastic_rounding_depends_on_the_seed_and_not_on_the_way():
    def run(seed, way):
        options = {"seed": seed, "strategy": f"scales=plain/plain/{way}", "out_dtype": "i8", "alpha": 0.25}
        return gemmforge.matmul(A, B.T, device=CHIP, **options)

    first = run(1, "epilogue")
    assert (first == run(1, "f32")).all() and (first != run(2, "epilogue")).any()
    assert abs(first - VALUES / 4).max() == 0.75


QUANTIZED = [
    ("mxfp4", None, BF16, (2, 9, 296), False),
    ("u4", (1, 128), np.float16, (3, 261), False),
    ("e4m3", (128, 128), np.float32, (130, 136), False),
    ("mxfp6", None, np.float16, (33, 45), True),
    ("u8", (None, None), BF16, (2, 3, 21), False),
    ("i8", (1, None), BF16, (2, 2100), False),
    ("e5m2", (None, 1), BF16, (5, 3), False),
]


@pytest.mark.parametrize(("name", "block", "held", "shape", "upright"), QUANTIZED)
def test_the_quantizing_kernel_gives_the_hosts_bits(name, block, held, shape, upright, device=CHIP):
    x = (RANDOM.standard_normal(shape) * 2.0 ** RANDOM.integers(-20, 10, (*shape[:-1], 1))).astype(held)
    x.flat[1] = np.nan if block != (None, None) else 0
    x, seed = np.asfortranarray(x) if upright else x, 3 if name == "u4" else None
    own, host = (quantize(x, name, block, seed=seed, device=each) for each in (device, None))
    for part in ("data", "scale", "zero_point")[: 2 + (name[0] == "u")]:
        np.testing.assert_array_equal(*(np.frombuffer(getattr(each, part).tobytes(), np.uint8) for each in (own, host)))


@pytest.mark.parametrize("device", ["emulator:gfx90a", CHIP])
def test_subnormal_e5m2_weights_survive_a_matrix_unit_that_flushes_f16(device):
    weights = np.arange(8, dtype=np.uint8).view(ml_dtypes.float8_e5m2)[:, None]
    check(np.ones((1, 1), np.float16), weights, device=device)


def test_small_weights_survive_a_matrix_unit_that_flushes_f16():
    weights = operand("u4/1x32:f16:u8", 5, 64)
    check(operand("f16", 3, 64), weights.replace(scale=weights.scale * np.float16(2**-18)), device="emulator:gfx90a")


def test_float_codes_times_f16_scales_may_exceed_f16():
    weights = Quantized("e5m2", np.full((3, 64), 32768, ml_dtypes.float8_e5m2), np.full((3, 2), 4, np.float16))
    check(operand("f16", 2, 64), weights, device="emulator:sm90")


def test_the_largest_weights_are_quantized_alike_and_multiply_to_finite_values():
    w = np.zeros((3, 64), np.float16)
    w[:, :2] = (65504, -1), (-65504, 65504), (65504, -9000)
    own, host = (quantize(w, "u4", (1, 32), device=each) for each in (CHIP, None))
    np.testing.assert_array_equal(own.dequantize(), host.dequantize())
    d = gemmforge.matmul(np.eye(2, 64, dtype=np.float16), own.T, device=CHIP, strategy="scales=plain/operand/plain")
    np.testing.assert_array_equal(d.T, host.dequantize()[:, :2].astype(np.float16))
    assert np.isfinite(d).all() and d[0, 0] == 65472


def test_the_check_before_first_use_catches_a_kernel_that_disagrees_with_the_host():
    output = Output(Scaling((1, 128)), computed=True)
    problem, device = Problem(d=types.I8, batching=Batching(1), output=output), registry.device(CHIP)
    kernel = planner.build_passes(registry.backend("gfx942"), problem, result_passes.alone)
    quantizing.try_out(device, kernel, (2, 3, 136))
    with pytest.raises(gemmforge.CheckFailed, match="host's bits"):
        quantizing.try_out(device, attrs.evolve(kernel, problem=attrs.evolve(problem, d=types.E4M3)), (2, 3, 136))
