"""Forced strategies on the emulated H100: corners that are easy to get wrong, and a seeded slice of all the rest."""

import functools
import random

import numpy as np
import pytest

import gemmforge
from gemmforge.core.problem import Problem
from gemmforge.core.types import BF16, F16, F32
from gemmforge.errors import Refusal
from gemmforge.verify import Case, Placement, Values, check
from gemmforge_nvidia_hopper.emulator import EmulatedHopper

PADDED, ODD, LAST, BY_4 = Placement.PADDED, Placement.ODD, Placement.LAST, Placement.BY_4


def run(case, strategy):
    assert check(case, EmulatedHopper(), functools.partial(gemmforge.matmul, strategy=strategy)).error == 0


@pytest.mark.parametrize(("m", "overlap"), [(131, "none"), (3, "deferred")])
def test_a_tile_that_starts_before_the_first_row_gets_its_bias(m, overlap):
    case = Case(Problem(layout="rcc", bias=BF16), (m, 161, 111), PADDED, LAST, LAST)
    run(case, f"tile=64x64x64,swap=no,cluster=1x1,edges=shift/interleave/interleave,overlap={overlap}")


def test_an_aligned_result_moved_back_to_a_sector_is_stored_at_no_negative_coordinate():
    case = Case(Problem(layout="ccc"), (232, 32, 55), BY_4, BY_4, PADDED)
    run(case, "tile=128x16x64,swap=no,cluster=1x1,edges=shift32/interleave/interleave32")


def test_too_few_registers_for_one_wgmma_is_a_refusal():
    case = Case(Problem(layout="rcc"), (232, 320, 55), BY_4, BY_4, ODD)
    with pytest.raises(Refusal, match="registers"):
        run(case, "tile=128x112x64,swap=no,resident=2,cluster=1x1,edges=realign/realign/shift")


@pytest.mark.parametrize(("layout", "edges"), [("rcr", "shift/interleave/shift"), ("rcc", "interleave/shift/shift")])
def test_interleaving_along_the_contiguous_axis_of_the_result_is_refused(layout, edges):
    with pytest.raises(Refusal, match="would not be neighbours"):
        run(Case(Problem(layout=layout), (131, 161, 111)).placed(ODD), f"edges={edges}")


def draw(chance):
    """A case and a strategy, which may not fit each other."""
    operands, swap = chance.choice([BF16, F16]), chance.random() < 0.5
    d = chance.choice([operands, operands, F32])
    c, bias = chance.choices([None, None, d], k=2)
    problem = Problem(operands, operands, d, c, bias, layout="".join(chance.choices("rc", k=3)))
    tile = [chance.choice([64, 128]), chance.choice([8, 16, 32, 48, 64])][:: -1 if swap else 1]
    edges = [*chance.choices(["auto"] * 4 + ["shift", "shift32", "interleave"], k=2), "auto"]
    optional = [
        f"stages={chance.choice([2, 3])}",
        f"overlap={chance.choice(['none', 'deferred'])}",
        f"edges={'/'.join(edges)}",
        f"remainders={'/'.join(chance.choices(['general', 'split', 'halving'], k=3))}",
    ]
    fixed = f"tile={tile[0]}x{tile[1]}x64,swap={swap},cluster={chance.choice(['1x1', '1x1', '2x1', '1x2'])}"
    shape = [chance.randint(1, 3 * size) for size in (*tile, 64)]
    placements = chance.choices([PADDED, PADDED, ODD, BY_4, Placement.BY_8, LAST], k=3)
    values = chance.choice([Values.EXACT, Values.POISONED])
    case = Case(problem, shape, *placements, chance.choice([None, placements[2]]), values, alpha=2.0)
    return case, ",".join([fixed, *chance.sample(optional, 2)])


@pytest.mark.parametrize("seed", range(6))
def test_random_strategies_are_right_or_refused(seed):
    chance = random.Random(seed)
    for _ in range(20):
        try:
            return run(*draw(chance))
        except Refusal:
            continue
    pytest.fail("every strategy was refused")


@pytest.mark.parametrize(("pitch", "edge"), [((1 << 21) + 16, "tma"), (16, "realign"), (0, "realign")])
def test_rows_far_apart_are_read_in_place_and_split_but_overlapping_ones_are_copied(pitch, edge):
    values = np.random.default_rng(0).integers(-2, 3, 1 << 22, np.int8).astype(np.float16)
    a, b = np.lib.stride_tricks.as_strided(values, (3, 16384), (pitch, 2)), values[: 8 * 16384].reshape(8, -1).T
    strategy = gemmforge.kernel_for(a, b, device="emulator:sm90", out_dtype="f32").strategy
    assert (strategy.edges[0], strategy.split) == (edge, 0)
    assert np.array_equal(gemmforge.matmul(a, b, device="emulator:sm90", out_dtype="f32"), a @ b.astype(np.float32))
