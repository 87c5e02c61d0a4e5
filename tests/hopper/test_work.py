"""Batches, groups, parts of K and fused epilogues on the emulated H100, each through the sm90 code that it is for."""

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import math
from gemmforge.core import roles
from gemmforge.core.expr import evaluate
from gemmforge_nvidia_hopper.cuda_launch import patches

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
RANDOM = np.random.default_rng(0)
GROUPED = ["tile=128x32x64,swap=no,cluster=2x1", "tile=16x64x64,swap=yes", "tile=128x16x64,swap=no,overlap=turns"]


def draw(*shape, dtype=BF16, order="r"):
    """Small integers, whose sums are exact; dense, from an aligned address."""
    stored = shape if order == "r" else (*shape[:-2], shape[-1], shape[-2])
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = np.empty(size + 256, np.uint8)
    array = block[-block.ctypes.data % 256 :][:size].view(dtype).reshape(stored)
    array[...] = RANDOM.integers(-2, 3, stored)
    return array if order == "r" else array.swapaxes(-1, -2)


def product(a, b):
    return a.astype(float) @ b.astype(float)


def run(a, b, expected, strategy, launches=1, tolerance=0, **keywords):
    """Returns the entry that ran. It must be as cheap to launch again as any."""
    keywords |= {"device": "emulator:sm90", "strategy": strategy or None}
    kernel = gemmforge.kernel_for(a, b, **keywords)
    found = (gemmforge.grouped_matmul if "offsets" in keywords else gemmforge.matmul)(a, b, **keywords)
    wanted = expected.astype(np.float32).astype(found.dtype) if found.itemsize < 4 else expected
    np.testing.assert_allclose(found.astype(float), wanted.astype(float), tolerance, tolerance)
    (entry,) = kernel.entries
    assert len(entry.launches) == launches and all(map(patches, entry.launches))
    return entry


def test_a_broadcast_batch_has_tensor_maps_of_five_dimensions():
    a, b = draw(2, 1, 2, 136, 64, order="c"), draw(1, 2, 1, 64, 40)
    entry = run(a, b, product(a, b), "tile=128x32x64,swap=no,cluster=2x1,split=1")
    maps = [each.value[0] for each in entry.launches[0].arguments if each.kind == "tensor_maps"]
    assert [len(each.extents) for each in maps] == [5, 5, 5]


@pytest.mark.parametrize(
    ("size", "dtype", "edges"),
    [(24, BF16, "tma/tma/predicate"), (23, BF16, "lanes/lanes/predicate"), (23, np.float32, "lanes/lanes/predicate")],
)
def test_tiny_matrices_share_an_sm_and_need_no_pass(size, dtype, edges):
    a, b = draw(20, size, size, dtype=dtype), draw(20, size, size, dtype=dtype)
    strategy = run(a, b, product(a, b), "").strategy
    assert "/".join(strategy.edges) == edges and strategy.resident > 1


@pytest.mark.parametrize("edge", ["lanes", "copies"])
def test_lanes_cut_their_vectors_at_the_end_of_k(edge):
    a, b = draw(3, 40, 80)[..., :77], draw(3, 80, 24, order="c")[:, :77]
    run(a, b, product(a, b), f"tile=64x24x64,swap=no,edges={edge}/{edge}/auto")


@pytest.mark.parametrize(
    "strategy", ["edges=copies/copies/shift", "edges=lanes/copies/shift", "edges=realign/realign/shift"]
)
def test_arrays_of_pointers(strategy):
    a, b = [draw(40, 72) for _ in range(3)], [draw(72, 24) for _ in range(3)]
    found = gemmforge.matmul(a, b, device="emulator:sm90", strategy=f"{strategy},tile=64x32x64,swap=no")
    np.testing.assert_array_equal(np.array(found, float), product(np.array(a), np.array(b)))


def test_odd_matrices_are_shifted_only_if_they_lie_end_to_end():
    a, b, wishes = draw(3, 69, 69), draw(3, 69, 64), "tile=64x64x64,swap=no,split=1"
    run(a, b, product(a, b), f"{wishes},edges=shift32/tma/auto")
    with pytest.raises(gemmforge.Refusal):
        gemmforge.matmul(a[:, 1:], b, device="emulator:sm90", strategy=f"{wishes},edges=shift32/tma/auto")
    run(a[:, 1:], b, product(a[:, 1:], b), wishes, launches=2)


@pytest.mark.parametrize("strategy", GROUPED)
def test_a_group_is_stored_up_to_its_own_end(strategy):
    """Whole pieces go by the copy engine, and the last rows by lanes; the rows after the last group stay."""
    ends = [0, 3, 3, 140, 141, 210]
    a, b, out = draw(221, 72), draw(6, 72, 40, order="c"), draw(221, 40)
    parts = zip(np.split(a, ends), b, strict=False)
    expected = np.concatenate([*(product(*each) for each in parts), out[210:].astype(float)])
    run(a, b, expected, f"{strategy},split=1,edges=tma", 2, offsets=np.array(ends, np.int32), out=out)


@pytest.mark.parametrize(
    ("strategy", "dtype", "launches"),
    [
        ("tile=64x32x64,stream=yes", BF16, 2),
        ("tile=64x32x96,teams=3,split=1", BF16, 1),
        ("tile=32x32x64,waves=1x1,teams=2,split=1,edges=tma/tma/predicate", np.float64, 1),
    ],
)
def test_parts_of_k(strategy, dtype, launches):
    a, b, c = draw(136, 328, dtype=dtype), draw(328, 40, dtype=dtype, order="c"), draw(136, 40, dtype=dtype)
    run(a, b, product(a, b) + c, strategy, launches, c=c)


def test_lanes_leave_no_undefined_sum_beside_the_last_column():
    a, b = draw(2, 40, 256), draw(2, 256, 21, order="c")
    run(a, b, product(a, b), "tile=64x32x64,swap=no,split=2", 2)


def mixture(value, scalar, column, row, full):
    return math.where(value > column, math.tanh(value / 8) * scalar, math.gelu(value / 16 - row)) + abs(full)


@pytest.mark.parametrize("strategy", ["swap=no,tile=64x40x64,overlap=turns,chunk=16", "swap=yes,tile=40x64x64"])
def test_an_epilogue_reads_scalars_vectors_and_bytes(strategy):
    a, b, bias = draw(200, 192), draw(192, 72, order="c"), draw(72)
    inputs = (draw(1, 1, dtype=np.float32), draw(200, 1), draw(72, dtype=np.int8), draw(200, 72, dtype=FP8))
    expected = mixture(product(a, b) + bias, *(each.astype(float) for each in inputs))
    keywords = {"bias": bias, "epilogue": mixture, "inputs": inputs, "out_dtype": "f32"}
    run(a, b, expected, f"{strategy},split=1", tolerance=4e-6, **keywords)


@pytest.mark.parametrize(
    ("dtype", "n", "strategy"),
    [
        (FP8, 48, "swap=no,tile=64x32x64,edges=tma"),
        (FP8, 45, "swap=yes,tile=24x64x64,edges=tma/tma/shift"),
        (np.int8, 46, "swap=no,tile=64x24x64,edges=tma/tma/predicate"),
    ],
)
def test_results_of_8_bits_saturate(dtype, n, strategy):
    a, b, largest = draw(70, 64), draw(64, n, order="c"), 448 if dtype == FP8 else 127
    expected = np.clip(16 * product(a, b), -largest - (dtype != FP8), largest)
    assert abs(expected).max() >= largest
    run(a, b, expected, f"{strategy},split=1,overlap=none", alpha=16, out=draw(70, n, dtype=dtype))


@pytest.mark.parametrize(
    ("strategy", "order", "dtype"),
    [
        ("swap=no,tile=64x96x64,cluster=2x1,overlap=turns,chunk=16", "r", BF16),
        ("swap=no,tile=64x32x64,cluster=2x1,overlap=deferred", "c", BF16),
        ("swap=no,tile=64x32x64,cluster=1x2,overlap=turns,stages=2", "c", BF16),
        ("swap=yes,tile=32x128x64,waves=1x1,overlap=none", "c", BF16),
        ("swap=no,tile=32x64x32,edges=rows/rows/predicate", "r", np.float32),
    ],
)
def test_a_tile_holds_both_values_of_a_gate(strategy, order, dtype):
    a, b, bias = draw(136, 192, dtype=dtype), draw(192, 208, dtype=dtype, order=order), draw(208, dtype=dtype)
    gate, up = np.split(product(a, b) + bias, 2, axis=1)
    keywords = {"bias": bias, "gate": "halves", "activation": "silu", "out_dtype": "f32"}
    run(a, b, math.silu(gate) * up, f"{strategy},split=1", tolerance=1e-5, **keywords)


def test_a_gate_whose_halves_meet_in_the_workspace_leaves_no_undefined_sum_there():
    a, b = draw(3, 64), draw(64, 2, order="c")
    found = gemmforge.matmul(a, b, triangle="lower", gate="halves", activation="relu", device="emulator:sm90")
    gate, up = np.split(product(a, b), 2, axis=1)
    np.testing.assert_array_equal(found, (np.maximum(gate, 0) * up).astype(BF16))


@pytest.mark.parametrize(("m", "n"), [(3, 200), (200, 3), (40, 50)])
def test_few_rows_look_ahead_and_stream_the_other_operand_as_the_call_decides(m, n):
    a, b = draw(m, 600), draw(600, n, order="c")
    assert run(a, b, product(a, b), "tile=64x16x128,split=1").strategy.lookahead == (0, 4)
    assembly = gemmforge.kernel_for(a, b, device="emulator:sm90", strategy="tile=64x16x128,split=1").assembly
    loads = [line for line in assembly.splitlines() if "shared::cluster.global" in line]
    assert 3 * sum("cache_hint" in line for line in loads) == len(loads) > 0 and "evict_normal" not in assembly
    sizes = {"m": m, "n": n}
    assert [evaluate(roles.streams(axis), sizes) for axis in (0, 1)] == [m == 200, n == 200]


@pytest.mark.parametrize(("m", "n"), [(801, 40), (40, 801), (200, 72)])
@pytest.mark.parametrize(("more", "launches"), [("cluster=2x2,split=1", 1), ("split=3", 2)])
def test_each_cache_policys_loop_carries_the_ring_from_tile_to_tile(m, n, more, launches):
    a, b = draw(m, 712), draw(712, n, order="c")
    assert run(a, b, product(a, b), f"tile=64x32x64,swap=no,stages=5,{more}", launches).strategy.lookahead[1]
