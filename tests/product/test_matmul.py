"""Operands as users hold them: any shape that numpy.matmul takes, in any view."""

import random
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gemmforge
from gemmforge.core.problem import ALIGNED, MAX_PITCH, MAX_SIZE

matmul = partial(gemmforge.matmul, device="toy:0")


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


def some_view(draw, shape, dtype=np.float16, writable=False):
    """Small integers in a view that is sliced, stepped, reversed, permuted or broadcast."""
    order = list(range(len(shape)))
    if draw.random() < 0.4:
        draw.shuffle(order)
    steps = [draw.choice([1] * 8 + [2, -1]) for _ in shape]
    starts = [draw.choice([0, 0, 1, 3]) for _ in shape]
    stored = [start + extent * abs(step) for start, extent, step in zip(starts, shape, steps, strict=True)]
    values = np.random.default_rng(draw.getrandbits(32)).integers(-3, 4, [stored[axis] for axis in order])
    whole = np.asarray(values, dtype).transpose(np.argsort(order))
    view = whole[..., *(slice(start, None) for start in starts)][..., *(slice(None, None, step) for step in steps)]
    if shape and not writable and draw.random() < 0.15:
        axis = draw.randrange(len(shape))
        return np.broadcast_to(view[(slice(None),) * axis + (slice(1),)], shape)
    return view


@pytest.mark.parametrize("layout", [None, "rcr", "crc"])
def test_any_views_give_numpys_result(toy, layout):
    draw = random.Random(layout)
    for _ in range(500):
        m, n, k, *batch = (draw.choice([0, 1, 1, 1, 2, 2, 3, 3, 3, 5, 8, 8]) for _ in range(draw.randint(3, 5)))

        def shrunk(shape):
            return [draw.choice([extent, extent, 1]) for extent in shape[draw.randint(0, len(shape)) :]]

        a = some_view(draw, [k] if draw.random() < 0.15 else [*shrunk(batch), m, k])
        b = some_view(draw, [k] if draw.random() < 0.15 else [*shrunk(batch), k, n])
        wanted, options = 2 * (a.astype(float) @ b.astype(float)), {"alpha": 2}
        if draw.random() < 0.5:
            options["out"] = some_view(draw, wanted.shape, writable=True)
        if draw.random() < 0.5:
            c = some_view(draw, shrunk(wanted.shape), np.float16 if layout else draw.choice([np.float32, np.int8]))
            options |= {"c": options.get("out", c) if draw.random() < 0.5 else c, "beta": -3}
            wanted = wanted - 3 * options["c"].astype(float)
        if b.ndim > 1 and draw.random() < 0.3:
            options["bias"] = some_view(draw, [n])
            wanted = wanted + options["bias"]
        epilogue = "bias" if "bias" in options else None
        run = gemmforge.generate("toy", dtype="f16", layout=layout, epilogue=epilogue) if layout else gemmforge.matmul
        got = run(a, b, device="toy:0", **options)
        assert got is options.get("out", got) and got.dtype == np.float16
        np.testing.assert_array_equal(got.astype(float), wanted, strict=True)


@pytest.mark.parametrize("layout", ["rrr", "rcr", "crc", "ccc"])
def test_views_are_used_in_place(toy, layout):
    blocks = [ones(20, 23)[1:9, 3:11] for _ in layout]
    a, b, out = (block if letter == "r" else block.T for block, letter in zip(blocks, layout, strict=True))
    matmul(a, b, c=out, out=out)
    (call,) = toy.chip.calls
    assert [call[name] for name in "abcd"] == [each.ctypes.data for each in (a, b, out, out)]
    assert (call["layout"], call["lda"], call["ldb"], call["ldc"], call["ldd"]) == (layout, 23, 23, 23, 23)


def test_blocks_of_one_matrix_do_not_count_as_overlapping(toy):
    whole = ones(8, 24)
    matmul(whole[:, :8], whole[:, 8:16], out=whole[:, 16:])
    assert toy.chip.calls[0]["d"] == whole[:, 16:].ctypes.data


def test_a_single_row_counts_as_aligned(toy):
    assert gemmforge.kernel_for(ones(1, 37), ones(37, 16), device="toy:0").entries[0].facts == ALIGNED


@pytest.mark.parametrize(
    ("a", "b", "launches"), [((6, 5, 4, 8), (8, 3), 1), ((6, 1, 8), (8, 3), 1), ((6, 5, 4, 8), (6, 1, 8, 3), 6)]
)
def test_batches_that_share_b_fold_into_m(toy, a, b, launches):
    assert (matmul(ones(*a), ones(*b)) == 8).all()
    assert len(toy.chip.calls) == launches


def test_any_views_of_one_buffer_give_numpys_result(toy):
    draw = random.Random(0)

    def view(pool, shape):
        block = pool.transpose(draw.choice([(0, 1, 2), (0, 2, 1), (1, 0, 2)]))[(0,) * (3 - len(shape))]
        starts = [draw.choice([0, 0, 1, 4 - extent]) for extent in shape]
        block = block[*(slice(start, start + extent) for start, extent in zip(starts, shape, strict=True))]
        return block[..., :: draw.choice([1] * 5 + [-1])]

    for seed in range(300):
        pool = np.random.default_rng(seed).integers(-3, 4, (4, 4, 4)).astype(np.float16)
        m, n, k, *batch = (draw.randint(1, 3) for _ in range(draw.randint(3, 4)))
        a, b, out = view(pool, [*batch, m, k]), view(pool, [*batch * (seed % 2), k, n]), view(pool, [*batch, m, n])
        c, bias = draw.choice([out, view(pool, out.shape), view(pool, [n])]), view(pool, [n])
        wanted = a @ b + c + bias
        np.testing.assert_array_equal(matmul(a, b, c=c, bias=bias, out=out), wanted)


@pytest.mark.parametrize("overlapped", ["a", "b", "c", "bias"])
def test_out_may_overlap_any_operand(toy, overlapped):
    draw = np.random.default_rng(0)
    operands = {name: draw.integers(-3, 4, (6, 6)).astype(np.float16) for name in ("a", "b", "c", "bias")}
    out = operands[overlapped].T
    operands["bias"] = operands["bias"][0]
    wanted = operands["a"] @ operands["b"] + operands["c"] + operands["bias"]
    np.testing.assert_array_equal(matmul(**operands, out=out), wanted)


def test_out_may_be_c_shifted_by_a_row(toy):
    rows = np.arange(20, dtype=np.float16).reshape(5, 4)
    wanted = rows[:-1] + 2
    np.testing.assert_array_equal(matmul(ones(4, 2), ones(2, 4), c=rows[:-1], out=rows[1:]), wanted)


def test_beta_zero_never_reads_c(toy):
    assert (matmul(ones(2, 3), ones(3, 4), c=ones(2, 4) * np.nan, beta=0) == 3).all()


def test_empty_results_build_and_launch_nothing(toy):
    assert matmul(ones(0, 3), ones(3, 4)).shape == (0, 4)
    assert not toy.chip.calls and not toy.planner.built


def test_swapped_and_misaligned_elements_are_read_rightly(toy):
    misaligned = np.zeros(25, np.uint8)[1:].view(np.float16).reshape(3, 4)
    misaligned[...] = 2
    out = ones(2, 4).astype(">f2")
    assert (matmul(ones(2, 3).astype(">f2"), misaligned, c=out, bias=ones(4).astype(">f2"), out=out) == 8).all()


def test_the_result_type(toy):
    assert matmul(ones(2, 2), ones(2, 2), out_dtype="torch.float32").dtype == np.float32
    assert matmul(*[ones(2, 2, dtype=ml_dtypes.float8_e5m2)] * 2).dtype == ml_dtypes.bfloat16
    assert matmul(*[ones(2, 2, dtype=np.int8)] * 2).dtype == np.int32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": ones(4, 4)}, "a has 3 columns and b has 4 rows"),
        ({"a": ones(2, 2, 3), "b": ones(3, 3, 4)}, "do not broadcast"),
        ({"a": ones()}, "at least one dimension"),
        ({"a": [[1.0]]}, "not list"),
        ({"b": [[1.0]]}, "b has to be an array"),
        ({"b": np.ma.array(ones(3, 4))}, "one is a MaskedArray"),
        ({"c": ones(3, 4)}, "does not broadcast"),
        ({"c": ones(2, 4, dtype=np.float64)}, "c is f64, which does not convert exactly"),
        ({"bias": ones(4, dtype=np.int32)}, "bias is i32, which does not convert exactly"),
        ({"bias": ones(2)}, r"needs \(4,\)"),
        ({"beta": 2}, "no c was given"),
        ({"alpha": 1j}, "real numbers"),
        ({"alpha": 10**400}, "too large for a float"),
        *(({"strategy": f"{name}=4096"}, "to 32") for name in ("stages", "prefetch", "unroll", "lookahead")),
        ({"out": ones(4, 2)}, "out has shape"),
        ({"out": ones(2, 4), "out_dtype": "f32"}, "out is f16"),
        ({"out": np.broadcast_to(ones(4), (2, 4))}, "read-only"),
        ({"out": as_strided(ones(8), (2, 4), (2, 2))}, "share memory"),
        ({"a": as_strided(ones(8), (MAX_SIZE + 1, 3), (0, 2))}, "out of range"),
        ({"a": as_strided(ones(8), (2, 3), (MAX_PITCH + 2, 2))}, "the limit is"),
        ({"strategy": "tiles=4"}, "no field 'tiles'"),
        ({"strategy": {"tile": (32, 8, 8)}}, "on toy: out of registers"),
        ({"device": "toy:1"}, "there are: toy:0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls_name_their_cause(toy, change, message):
    with pytest.raises(gemmforge.RequestError, match=message):
        matmul(**{"a": ones(2, 3), "b": ones(3, 4)} | change)
    assert not toy.chip.calls


def test_a_kernel_refuses_what_it_was_not_made_for(toy):
    kernel, a = partial(gemmforge.generate("toy", dtype="f16"), device="toy:0"), ones(2, 2)
    for message, call in {
        "the call is f32 × f32 into f16": lambda: kernel(*[a.astype(np.float32)] * 2),
        "generated without bias": lambda: kernel(a, a, bias=a[0]),
        "c is f32": lambda: kernel(a, a, c=a.astype(np.float32)),
        "the call has none": lambda: gemmforge.generate("toy", dtype="f16", epilogue="bias")(a, a, device="toy:0"),
    }.items():
        with pytest.raises(gemmforge.RequestError, match=message):
            call()
