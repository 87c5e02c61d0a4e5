"""Batches, groups, parts of K and few rows on AMD's chips: the strategies that they get, and the code."""

import functools

import numpy as np
import pytest
from amd_census import census

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.problem import ALIGNED, Batching, Problem, Shape
from gemmforge.core.types import BF16, F32
from gemmforge_amd_common.emulator import AmdEmulator

ARCHS = ["gfx942", "gfx950", "gfx1100", "gfx1250"]


def best(arch, problem, **wishes):
    return next(iter(planner.rank(registry.backend(arch), problem, ALIGNED, wishes)))


def small(random, *shape):
    return random.integers(-2, 3, shape).astype(np.float16)


@pytest.mark.parametrize("arch", ARCHS)
def test_few_rows_stream_a_large_tile_of_b_on_most_units(arch):
    for shape in ((1, 4096, 4096), (16, 14336, 4096), (8, 1024, 16384)):
        strategy = best(arch, Problem(shape=Shape(*shape))).strategy
        (m, n, depth), parted = strategy.tile, strategy.split != 1 or strategy.stream
        assert m <= 32 and n * depth * 2 * (1 if strategy.resident else 2) >= 16 << 10  # or two share a unit
        assert parted or shape[1] // n > registry.target(arch).units // 2


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("tile", "teams"), [("16x16x256", 4), ("32x16x256", 2)])
def test_a_thin_tile_makes_teams_of_its_spare_waves(arch, tile, teams):
    random, options = np.random.default_rng(0), {"strategy": f"tile={tile},split=1", "out_dtype": "f32"}
    a, b = small(random, 5, 1144), small(random, 40, 1144).T
    assert gemmforge.kernel_for(a, b, device=f"emulator:{arch}", **options).strategy.teams == teams
    d = gemmforge.matmul(a, b, device=AmdEmulator(arch, units=2), **options)
    np.testing.assert_array_equal(d, a.astype(float) @ b)


@pytest.mark.parametrize("arch", ARCHS)
def test_tiny_matrices_get_a_wave_each(arch):
    strategy = best(arch, Problem(shape=Shape(16, 16, 16), batching=Batching(1), count=9999)).strategy
    assert (strategy.tile[:2], strategy.waves, strategy.resident) == ((16, 16), (1, 1), 16)
    random = np.random.default_rng(0)
    a, b = small(random, 40, 13, 16), small(random, 40, 8, 16).swapaxes(1, 2)
    d = gemmforge.matmul(a, b, device=AmdEmulator(arch, units=1), strategy="tile=16x16x32,stages=2,resident=16")
    np.testing.assert_array_equal(d, a @ b)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1250"])
def test_what_varies_by_tile_stays_out_of_the_main_loop(arch):
    """Parts of K add an offset to each step, and a gate copies three windows for two."""
    backend, tile = registry.backend(arch), (128, 128, 64)

    def alu(stream=False, **fields):
        problem = Problem(**fields)
        strategy = best(arch, problem, tile=tile, split=1, stream=stream).strategy
        functions = planner.build_entry(backend, problem, ALIGNED, strategy).module.assembly.split(".protected")
        return census(next(each for each in functions if "main loop" in each), tile)["all ALU"]

    plain = alu()
    assert alu(batching=Batching(3), bias=BF16) == alu(batching=Batching(groups=True)) == plain
    assert alu(batching=Batching(1, pointers=True)) == plain
    assert alu(stream=True) <= 1.34 * plain
    assert alu(epilogue=Epilogue.record(compose("silu", gated=True), F32, gated=True)) <= 1.5 * plain


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
def test_lanes_read_sums_of_f16(arch):
    random = np.random.default_rng(0)
    a, b = small(random, 40, 200), small(random, 40, 200).T
    multiply = functools.partial(gemmforge.matmul, a, b, accumulate="f16", device=AmdEmulator(arch))
    np.testing.assert_array_equal(multiply(strategy="tile=32x32x64,split=2"), a @ b)
    np.testing.assert_array_equal(multiply(strategy="tile=32x32x64,split=1", triangle="lower"), np.tril(a @ b))
    with pytest.raises(gemmforge.Refusal, match="cannot change sums of f16"):
        multiply(strategy="tile=32x32x128,teams=2")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_list_of_unaligned_matrices_along_m_and_n_is_one_launch(arch):
    random, device = np.random.default_rng(0), AmdEmulator(arch, profile=True)
    a, b = [small(random, 21, 13).T for _ in range(3)], [small(random, 21, 3) for _ in range(3)]
    np.testing.assert_array_equal(gemmforge.matmul(a, b, device=device), np.matmul(a, b))
    assert len(device.statistics) == 1


def test_a_results_zero_point_is_added_once_whatever_the_parts_of_k():
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16) for shape in ((8, 1024), (16, 1024)))
    options = {"out_dtype": "f32", "out_scale": 2.0, "out_zero_point": 3.0, "deterministic": False}
    d = gemmforge.matmul(a, b.T, strategy="split=2,atomic=yes", device="emulator:gfx950", **options)
    np.testing.assert_array_equal(d, a.astype(float) @ b.T / 2 + 3)
