"""Epilogues, batches, lists, groups and scales, from users' arrays in any view to the core's tile IR."""

import functools
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import attrs
import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import Quantized, math, registry
from gemmforge.core.types import BF16, dtype

some_view = runpy.run_path(str(Path(__file__).with_name("test_matmul.py")))["some_view"]
matmul = functools.partial(gemmforge.matmul, device="toy:0")
grouped = functools.partial(gemmforge.grouped_matmul, device="toy:0")
pytestmark = pytest.mark.usefixtures("interpreter")


def numbers(*shape, dtype=np.float16, low=-3):
    return np.random.default_rng(shape).integers(low, 4, shape).astype(dtype)


def same(got, wanted):
    np.testing.assert_array_equal(np.asarray(got, float), np.asarray(wanted, float), strict=True)


def shrunk(draw, shape):
    return [draw.choice([extent, extent, 1]) for extent in shape[draw.choice([0, 0, 1, len(shape)]) :]]


def halves(value, gate):
    return (value[..., ::2], value[..., 1::2]) if gate == "interleaved" else np.split(value, 2, -1)


@pytest.fixture
def seeds(request):
    return range(600 if request.config.getoption("gemmforge_full") else 24)


def test_any_views_with_any_options(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        m, n, k, *batch = (draw.choice([0, *[1, 2, 3] * 6, 5]) for _ in range(draw.choice([3, 3, 4, 4, 5])))
        gate, triangle = (
            draw.choice([None, None, "halves", "interleaved"]),
            draw.choice([None] * 5 + ["lower", "upper"]),
        )
        a = some_view(draw, [k] if draw.random() < 0.1 and not triangle else [*shrunk(draw, batch), m, k])
        b = some_view(draw, [*shrunk(draw, batch), k, n * (2 if gate else 1)])
        value, options = a.astype(float) @ b.astype(float), {"gate": gate, "triangle": triangle}
        if draw.random() < 0.5:
            value = value + options.setdefault("bias", some_view(draw, b.shape[-1:]))
        values = halves(value, gate) if gate else [value]
        kinds = [np.float16, np.float32, np.int8, np.bool_]
        inputs = [some_view(draw, shrunk(draw, values[0].shape), draw.choice(kinds)) for _ in range(draw.randint(0, 2))]
        old = 0
        if draw.random() < 0.5:
            out = options["out"] = some_view(draw, values[0].shape, writable=True)
            inputs, old = inputs + [out] * (draw.random() < 0.3), out.copy()
        wanted = weighted(*values, *(each.astype(float) for each in inputs))
        if triangle:
            wanted = np.where({"lower": np.tril, "upper": np.triu}[triangle](np.ones(wanted.shape)), wanted, old)
        np.testing.assert_array_equal(matmul(a, b, epilogue=weighted, inputs=inputs, **options), wanted, f"seed {seed}")


def weighted(*values):
    return sum(each * (number + 1) for number, each in enumerate(values))


def test_named_epilogues_come_in_order():
    a, b = numbers(5, 7), numbers(7, 6)
    gate, up = halves(a.astype(float) @ b / 4, "halves")
    got = matmul(a, b, alpha=0.25, gate="halves", activation="silu", epilogue=weighted, inputs=[0.5], clamp=[-1, 4])
    np.testing.assert_allclose(got, np.clip(math.silu(gate) * up + 1, -1, 4), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("a", "b", "dimensions", "launches"),
    [
        ((2, 3, 2, 4), (2, 3, 4, 2), [6], 1),
        ((2, 3, 2, 4), (2, 1, 4, 2), [2], 1),
        ((2, 1, 2, 4), (3, 4, 2), [2, 3], 1),
        ((3, 1, 2, 1, 2, 4), (3, 1, 3, 4, 2), [3, 3, 3], 2),
    ],
)
def test_a_batch_is_as_few_launches_and_dimensions_as_can_be(interpreter, a, b, dimensions, launches):
    a, b = numbers(*a), numbers(*b)
    same(matmul(a, b), a @ b)
    assert [[value for name, value in x.items() if "batch" in name] for x in interpreter.calls] == [
        dimensions
    ] * launches


def test_a_target_without_stacks_gets_a_launch_for_each(interpreter, toy):
    toy.target = attrs.evolve(toy.target, operations=toy.target.operations - {"stacks"})
    registry.unregister("toy")
    registry.register(toy, "toy")
    a, b = numbers(3, 2, 4), numbers(3, 4, 2)
    same(matmul(a, b), a @ b)
    same(matmul(list(a), list(b)), a @ b)
    assert len(interpreter.calls) == 6


def test_lists(interpreter):
    a, b, c = [numbers(3, 9 + each)[:, each : each + 4].copy() for each in range(3)], numbers(3, 4, 5), numbers(3, 3, 5)
    wanted = np.stack(a) @ b + c
    same(matmul(a, list(b), c=list(c)), wanted)
    outs = list(c[::-1].copy())[::-1]
    assert all(x is y for x, y in zip(matmul(a, list(b), c=outs, out=outs), outs, strict=True))
    same(outs, wanted)
    same(matmul(a, b[0], bias=c[0, 0], activation="relu"), np.maximum(np.stack(a) @ b[0] + c[0, 0], 0))
    assert [call["batch0"] for call in interpreter.calls] == [3] * 3
    for got, x in zip(matmul([a[0], a[1][:2]], b[0]), (a[0], a[1][:2]), strict=True):
        same(got, x @ b[0])
    assert matmul([], []) == []


def test_a_result_in_a_list_may_be_the_operand_of_another():
    pool, b = numbers(3, 4, 4), numbers(4, 4)
    wanted = pool[:2] @ b
    same(matmul(list(pool[:2]), b, out=list(pool[1:])), wanted)


def test_groups_in_any_views(seeds):
    for seed in seeds[::2]:
        draw = random.Random(seed)
        m, n, k, count, tokens = (draw.choice([0, *[1, 2, 3, 5] * 5, 19]) for _ in range(5))
        index, gate = draw.choice([np.int32, np.int64]), draw.choice([None, "halves", "interleaved"])
        routes = {
            "gather": np.array([draw.randint(-1, tokens) for _ in range(m)], index),
            "scatter": np.array(draw.sample(range(-1, m + 3), m), index),
            "row_scale": some_view(draw, [m]),
        }
        routes = {name: each for name, each in routes.items() if draw.random() < 0.5}
        a = some_view(draw, [tokens if "gather" in routes else m, k])
        experts = some_view(draw, [count, k, n * (2 if gate else 1)])
        bias, x = some_view(draw, draw.choice([experts.shape[::2], experts.shape[2:]])), some_view(draw, [m, 1])
        offsets = np.array(sorted(draw.randint(0, m + 1) for _ in range(count)), index)
        out = some_view(draw, [m + 2 * ("scatter" in routes), n], writable=True) if draw.random() < 0.5 else None
        wanted = np.zeros((m, n)) if out is None else out.astype(float)
        for row, group in enumerate(np.searchsorted(offsets, range(m), "right")):
            source, goal = (routes.get(name, range(m))[row] for name in ("gather", "scatter"))
            if group < count and 0 <= goal < len(wanted):
                value = (a[source] if 0 <= source < len(a) else np.zeros(k)) @ experts[group].astype(float)
                value += bias[group] if bias.ndim == 2 else bias
                value = weighted(*halves(value, gate) if gate else [value], x[row])
                wanted[goal] = value * routes.get("row_scale", [1] * m)[row]
        got = grouped(a, experts, offsets, bias=bias, gate=gate, epilogue=weighted, inputs=[x], out=out, **routes)
        np.testing.assert_array_equal(got, wanted, f"seed {seed}")


def test_a_row_number_past_32_bits_is_out_of_range():
    same(grouped(numbers(2, 3), numbers(1, 3, 2), np.array([1 << 40]), gather=np.array([1 << 32])), np.zeros((1, 2)))


def some_quantized(draw, batch, rows, k):
    natural = draw.random() < 0.8  # or with its own k along the other dimension
    stack, kind = shrunk(draw, batch), draw.choice(["i8", "e4m3", *["u4", "e2m3"] * natural])
    shape = (rows, k) if natural else (k, rows)
    block = [draw.choice([None, 1, 2]), draw.choice([None, 16])][:: 1 if natural else -1]
    extents = [*stack, *(-(-size // (side or size)) for size, side in zip(shape, block, strict=True))]
    data = some_view(draw, [*stack, *shape], np.int8)
    data = abs(data).astype(dtype(kind).numpy) if kind != "i8" else data
    zero = some_view(draw, extents, np.int8) if kind in ("i8", "u4") and draw.random() < 0.5 else None
    matrix = Quantized(kind, data, some_view(draw, extents, np.float32), zero, block=block)
    return matrix if natural else matrix.T


def test_quantized_operands_in_any_views(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        m, n, k = draw.choice([1, 3, 5]), draw.choice([1, 4]), draw.choice([1, 9, 40])
        gate, batch = draw.choice([None, "halves", "interleaved"]), draw.choice([[], [], [2]])

        b = some_quantized(draw, batch, n * (2 if gate else 1), k).T
        a = some_quantized(draw, batch, m, k) if draw.random() < 0.5 else some_view(draw, [*batch, m, k], BF16.numpy)
        value = (a.dequantize() if isinstance(a, Quantized) else a.astype(float)) @ b.dequantize()
        got = matmul(a, b, gate=gate, epilogue=weighted, out_dtype="f32")
        np.testing.assert_array_equal(got, weighted(*halves(value, gate) if gate else [value]), f"seed {seed}")


def test_scaled_integers_give_floats():
    a = Quantized("i8", numbers(2, 3, dtype=np.int8), 0.5)
    got = matmul(a, a.T)
    assert got.dtype == ml_dtypes.bfloat16
    same(got, a.dequantize() @ a.dequantize().T)


@pytest.mark.parametrize(
    "scale", [2.0, np.float32([1, 2, 4, 8]), np.float32([[1], [2], [4]]), np.float32([[[2]], [[4]]])]
)
def test_a_given_scale_and_further_outputs(scale):
    a, b = numbers(2, 3, 5, dtype=np.int8), numbers(5, 4, dtype=np.int8)
    amax, a_sums, b_sums = np.full((), 99, np.float32), np.zeros((2, 6), np.int32)[:, ::2], np.zeros((2, 4), np.int32)
    value = 8.0 * a @ b
    got = matmul(
        a, b, alpha=8, out_dtype="i8", out_scale=scale, out_zero_point=3, amax=amax, a_sums=a_sums, b_sums=b_sums
    )
    same(got, np.clip(value / scale + 3, -128, 127))
    same(amax, abs(value).max())
    same(a_sums, a.sum(-1))
    same(b_sums, [b.sum(0)] * 2)


@pytest.mark.parametrize(("kind", "block"), [("mxfp4", None), ("mxfp6", None), ("e4m3", (1, 128)), ("u4", (2, 16))])
def test_computed_scales(kind, block):
    a, b = numbers(2, 3, 5), numbers(5, 37)
    wanted = gemmforge.quantize((a @ b).astype(np.float32), kind, block, scale_dtype=block and "f32")
    got = matmul(a, b, out_dtype=kind, out_block=block, packed=True)
    same(got.dequantize(), wanted.dequantize())
    assert got.data.strides[-2] % 128 == 0
    out = wanted.map(np.zeros_like)
    assert matmul(a, b, out=out) is out
    same(out.dequantize(), wanted.dequantize())


def test_amax_of_nothing_is_zero():
    matmul(numbers(0, 2), numbers(2, 2), amax=(amax := np.ones(1, np.float32)))
    same(amax, [0])


SLOPE = 1


def test_a_function_is_recorded_as_it_is_now(monkeypatch):
    a, slope, settings, table = np.ones((1, 1), np.float16), 1, SimpleNamespace(slope=1), [1]

    def inner(value):
        return value * slope

    def marked(value):
        return value * marked.slope

    def defaulted(value, by=1):
        return value * by

    functions = [inner, marked, defaulted, lambda x: inner(x), lambda x: x * SLOPE, lambda x: x * settings.slope]
    functions += [lambda x: x * table[0], lambda x: sum(x * SLOPE for _ in "1")]
    for slope in (1, 2, -0.0, 0.0):
        settings.slope = table[0] = marked.slope = slope
        defaulted.__defaults__ = (slope,)
        monkeypatch.setitem(globals(), "SLOPE", slope)
        for function in [*functions, functools.partial(defaulted, by=slope)]:
            assert matmul(a, a, epilogue=function).tobytes() == np.float16(function(1.0)).tobytes()


def test_numbers_in_inputs_build_no_new_kernel(interpreter):
    for number in (0.5, 2.0):
        same(matmul(a := numbers(2, 2), a, epilogue=weighted, inputs=[number]), a @ a + 2 * number)
    assert len(interpreter.built) == 1


def test_a_saved_kernel_with_everything(tmp_path):
    words = ["bias,gated,gather,scatter,row_scale", weighted]
    kernel = gemmforge.generate(
        "toy", dtype="f16,u4", scales="none,1x16:f16:u8", epilogue=words, inputs=["f32:n", "f16:mn"], groups=2
    )
    loaded = gemmforge.load(kernel.save(tmp_path))
    assert loaded == kernel
    for m, k in ((3, 40), (1, 9)):
        codes, scales = numbers(2, 6, k, dtype=ml_dtypes.uint4, low=0), numbers(2, 6, -(-k // 16))
        w = Quantized("u4", codes, scales, scales.astype(np.int8).view(np.uint8) & 3, block=(1, 16) if m > 1 else None)
        rows = np.arange(m)[::-1]
        call = {"gate": "interleaved", "bias": numbers(2, 6), "gather": rows, "scatter": rows, "row_scale": numbers(m)}
        call |= {"inputs": [2, numbers(m, 1)], "offsets": np.array([1, m]), "device": "toy:0"}
        same(loaded(numbers(m, k), w.T, **call), gemmforge.matmul(numbers(m, k), w.T, epilogue=weighted, **call))
    for change, message in [
        ({"gate": None, "inputs": [1, 1]}, "is gated"),
        ({"activation": "relu", "epilogue": weighted}, "has another"),
        ({"scatter": None}, "with scatter, and the call has none"),
        ({"amax": np.float32([0])}, "generated without amax"),
    ]:
        with pytest.raises(gemmforge.RequestError, match=message):
            loaded(numbers(m, k), w.T, **call | change)


def test_a_saved_kernel_for_batches_and_one_for_lists(interpreter):
    kernel, a = (
        gemmforge.generate("toy", dtype="f16", batch=(4, 4), epilogue="relu", triangle="upper"),
        numbers(3, 2, 2),
    )
    for each in (a, a[0]):
        same(kernel(each, each, device="toy:0"), np.triu(np.maximum(each @ each, 0)))
    kernel = gemmforge.generate("toy", dtype="f16", layout="rrr", batch=4, pointers=True)
    same(kernel(list(a), list(a), device="toy:0"), a @ a)
    assert len(interpreter.calls) == 3
    with pytest.raises(gemmforge.RequestError, match="generated for lists"):
        kernel(a, a, device="toy:0")


def test_after_prepare_quantized_experts_build_nothing(interpreter):
    w = Quantized("i8", numbers(2, 4, 8, dtype=np.int8), numbers(2, 4, 1)).T
    options = {"offsets": np.int32([1, 2]), "gate": "halves", "activation": "silu", "bias": numbers(2, 4)}
    gemmforge.prepare(w, 5, device="toy:0", **options)
    before = len(interpreter.built)
    for m in (1, 2, 5):
        matmul(numbers(m, 8), w, **options)
    assert len(interpreter.built) == before


ROWS = np.int32([0, 1])
FOUR = Quantized("u4", np.zeros((4, 2), np.uint8), shape=(4, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activaton": "relu"}, "no keyword 'activaton'"),
        ({"activation": "swish"}, "the activations are"),
        ({"activation": math.relu}, "pass a function as epilogue"),
        ({"gate": True}, "'interleaved' or 'halves'"),
        ({"gate": "halves", "b": numbers(3, 3)}, "in pairs"),
        ({"gate": "halves", "c": numbers(2, 2)}, "has no c"),
        ({"clamp": 3}, "clamp is a pair"),
        ({"clamp": (2, 1)}, "the lowest first"),
        ({"clamp": (np.nan, "x")}, "two numbers"),
        ({"epilogue": "relu"}, "is a function"),
        ({"epilogue": lambda x: max(x, 0)}, "math.where"),
        ({"epilogue": lambda x: x * ROWS}, "through `inputs`"),
        ({"inputs": [1]}, "there is none"),
        ({"epilogue": weighted, "inputs": numbers(2, 4)}, "inputs is a tuple"),
        ({"epilogue": weighted, "inputs": [numbers(3)]}, r"inputs\[0\] has shape"),
        ({"epilogue": weighted, "inputs": [np.ones(4)]}, r"inputs\[0\] is f64"),
        ({"triangle": "left"}, "lower or upper"),
        ({"triangle": "lower", "a": numbers(3)}, "is a vector"),
        ({"deterministic": "no"}, "True or False"),
        ({"gather": ROWS}, "needs offsets"),
        ({"offsets": ROWS}, "experts is E × k × n"),
        ({"offsets": ROWS, "b": numbers(3, 3, 4)}, r"needs \(3,\)"),
        ({"offsets": ROWS * 1.0, "b": numbers(2, 3, 4)}, "whole numbers"),
        ({"offsets": [0, 1], "b": numbers(2, 3, 4)}, "offsets has to be an array"),
        ({"offsets": ROWS, "b": numbers(2, 3, 4), "scatter": ROWS[:1]}, r"needs \(2,\)"),
        ({"a": [numbers(2, 3)], "b": [numbers(3, 4)] * 2}, "differ in length"),
        ({"a": [numbers(2, 3)], "out": numbers(2, 4)}, "out is a list too"),
        ({"a": numbers(2, 4), "b": FOUR}, r"matmul\(x, w.T\)"),
        ({"b": FOUR.T, "dtype": "f16"}, "has u4 codes"),
        ({"out_dtype": "mxfp4", "out_scale": 2}, "compute the scales"),
        ({"out_dtype": "mxfp8", "out": numbers(2, 4, dtype=ml_dtypes.float8_e4m3fn)}, "so out has to be"),
        ({"out_dtype": "e4m3", "out_scale": numbers(2, 4, dtype=np.float32)}, "not both"),
        ({"amax": numbers(1)}, "array of f32"),
        ({"amax": np.float32([1, 2])}, "one element"),
        ({"a_sums": np.float32([1])}, r"needs \(2,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls_name_their_cause(interpreter, change, message):
    with pytest.raises(gemmforge.RequestError, match=message):
        matmul(**{"a": numbers(2, 3), "b": numbers(3, 4)} | change)
    assert not interpreter.calls


@pytest.mark.parametrize(
    "function",
    [
        lambda v: ((v > 0) + (v > 1)) * v,
        lambda v: (v > 0) * 65536 * 65536,
        lambda v: math.where(v > 0, 3 << 30, 0),
        lambda v: math.where(~((v > 0) | (v != -1)), +v, math.where(True, 1, 2) + math.erf(0.0)),
        lambda v: (v * 0 + 2) ** -2 * v ** np.int64(2) * v**0,
        lambda v: (abs(v) + 1) / 0,
        lambda v: v * 2.0**-30 / 2.0**-140,
        lambda v: v * 2.0**100 / -(2.0**160),
    ],
)
def test_an_epilogue_computes_as_on_numpy_arrays(function):
    a, b = numbers(3, 4), numbers(4, 5)
    with np.errstate(divide="ignore"):
        same(matmul(a, b, epilogue=function, out_dtype="f32"), function(a.astype(float) @ b))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"clamp": (0, 1 << 31)}, "does not fit an i32"),
        ({"epilogue": lambda v: ~v}, "takes a comparison"),
        ({"epilogue": lambda v: v >> 33}, "from 0 to 31"),
        ({"seed": np.array([1 << 40])}, "one i32"),
        ({"bias": [1] * 5}, "bias has to be an array"),
        ({"packed": True, "out": np.zeros((3, 5), np.int32)}, "new result"),
    ],
)
def test_what_would_mean_something_else_is_refused(keywords, message):
    with pytest.raises(gemmforge.RequestError, match=message):
        matmul(numbers(3, 4, dtype=np.int8), numbers(4, 5, dtype=np.int8), **keywords)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gemmforge.generate("toy", activation="gelu"), "name it in epilogue"),
        (lambda: gemmforge.generate("toy", dtype="bf16,u4", scales="1x128"), "say none for bf16"),
        (lambda: gemmforge.load(None), "path"),
        (lambda: gemmforge.quantize(numbers(2, 32), "mxfp4", scale_dtype="f32"), "name its codes"),
        (lambda: gemmforge.prepack(numbers(2, 32), arch="gfx1"), "gfx1"),
        (lambda: Quantized("u4", np.zeros((2, 4), np.uint8), shape=8), "whole numbers"),
        (lambda: Quantized("u4", np.zeros((2, 4), np.uint8), 1.0, np.full(2, 1 << 40)), "does not fit"),
    ],
)
def test_mistakes_beside_matmul_are_named(mistake, message):
    with pytest.raises(gemmforge.Error, match=message):
        mistake()


@pytest.mark.parametrize(("kind", "zero"), [("f32", 1), ("e4m3", 0.5), ("i8", 0.5)])
def test_a_zero_point_is_added_before_the_one_rounding(kind, zero):
    a, b = numbers(3, 4), numbers(4, 5)
    wanted = a.astype(float) @ b / 4 + zero
    wanted = (wanted.round() if kind == "i8" else wanted).astype(dtype(kind).numpy)
    same(matmul(a, b, out_dtype=kind, out_scale=4, out_zero_point=zero), wanted)


@pytest.mark.parametrize("shape", [(), (5,), (3, 1)])
def test_a_4_bit_result_holds_the_scales_that_it_was_given(shape):
    a, b = np.sign(numbers(2, 3, 3)), np.sign(numbers(3, 5))
    scale = np.resize(np.float32([0.5, 1]), shape)
    same(matmul(a, b, out_dtype="u4", out_scale=scale, out_zero_point=8).dequantize(), a @ b)


def test_prepacked_sums_do_not_hinder_an_operand_with_shorter_groups():
    a = Quantized("u8", numbers(3, 64, dtype=np.uint8, low=0), 1.0, 2, block=(1, 32))
    b = numbers(64, 5, dtype=np.int8)
    same(matmul(a, gemmforge.prepack(b, sums=True), out_dtype="f32"), a.dequantize() @ b)


def test_prepare_covers_arrays_with_rows_and_activations_of_the_codes_type(monkeypatch):
    def keywords(m):
        rows = {"inputs": (numbers(m, 5),), "out_scale": np.ones((m, 1), np.float32), "a_sums": np.zeros(m, np.int32)}
        return {"epilogue": lambda v, x: v + x, "dtype": "i8", "out_dtype": "f16", "device": "toy:0", **rows}

    w = Quantized("i8", numbers(5, 16, dtype=np.int8), 0.5)
    gemmforge.prepare(w.T, max_m=3, bias=(bias := numbers(5)), **keywords(2))
    monkeypatch.setattr("gemmforge.runtime.dispatch.entry_kernel", None)
    for m in (1, 2, 3):
        assert gemmforge.kernel_for(numbers(m, 16, dtype=np.int8), w.T, bias=bias, **keywords(m))


def test_prepare_covers_activations_like_its_example(monkeypatch):
    def x(m):
        return gemmforge.quantize(numbers(m, 256), "e4m3", (1, 128))

    w, keywords = gemmforge.quantize(numbers(5, 256), "e4m3", (128, 128)), {"bias": numbers(5), "device": "toy:0"}
    gemmforge.prepare(w.T, max_m=3, a=x(2), **keywords)
    monkeypatch.setattr("gemmforge.runtime.dispatch.entry_kernel", None)
    assert all(gemmforge.kernel_for(x(m), w.T, **keywords) for m in (1, 2, 3))


def test_the_results_of_a_list_may_interleave_but_not_overlap():
    a, b, pool = numbers(3, 2, 4), numbers(4, 2), numbers(3, 6)
    before = pool.copy()
    for outs in ([pool[:2, :2]] * 3, [pool[:2, :2], pool[:2, 4:], pool[1:, 1:3]]):
        with pytest.raises(gemmforge.RequestError, match="out has arrays that share memory"):
            matmul(list(a), b, c=outs, out=outs)
    same(pool, before)
    matmul(list(a), b, out=np.split(pool[:2], 3, axis=1))
    same(pool[:2], np.hstack(a @ b))
