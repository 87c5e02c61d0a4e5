"""The strategies that sm90 offers for f32, on `fma`, and for f64, on `mma`."""

import itertools
from collections.abc import Iterator

import attrs

from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.scaling import promotion
from gemmforge.core.strategy import Lowering, Mode, Strategy, Wishes
from gemmforge.core.types import F32, F64
from gemmforge_nvidia_hopper.budget import BARRIER, shared_limit
from gemmforge_nvidia_hopper.strategies import MAX_STAGES
from gemmforge_nvidia_hopper.variants import with_scratch

ATOMS = {F32: "fma.f32", F64: "mma.m16n8k8.f64"}
# The sizes along the atom's axes, and the waves.
TILES = {
    F32: {
        (128, 256, 16): 2,
        (256, 128, 16): 2,
        (128, 192, 16): 2,
        (192, 128, 16): 2,
        (128, 128, 32): 2,
        (128, 96, 32): 2,
        (128, 64, 32): 2,
        (64, 128, 32): 2,
        (64, 64, 32): 2,
        (48, 128, 32): 2,
        (48, 64, 64): 2,
        (32, 128, 32): 2,
        (32, 64, 64): 2,
        (16, 128, 32): 2,
        (32, 32, 64): 2,
        (16, 32, 128): 2,
        (8, 32, 128): 1,
    },
    F64: {
        (128, 128, 16): 2,
        (128, 96, 16): 2,
        (128, 64, 32): 2,
        (64, 64, 32): 2,
        (64, 32, 32): 2,
        (64, 48, 32): 2,
        (32, 32, 64): 1,
        (32, 16, 64): 1,
    },
}
SMALL_TILES = {F32: ((32, 32, 32), (16, 16, 16)), F64: ((32, 32, 32), (32, 16, 16))}  # for batches: two to an SM
GENERAL_TILE = (64, 64, 16)


def candidates(problem: Problem, facts: Facts, wishes: Wishes) -> Iterator[Strategy]:
    dtype = problem.a
    if dtype not in ATOMS or {problem.b, problem.accumulate} != {dtype} or promotion(problem):
        return
    if any(each and (each.bits < 8 or each.complex) for each in (problem.d, problem.c, problem.bias)):
        return
    crowded = SMALL_TILES[dtype] if problem.batching.dimensions and "tile" not in wishes else ()
    tiles = TILES[dtype] | dict.fromkeys(crowded, 1) if facts.ordinary else {GENERAL_TILE: 2}
    ways = [_edges(problem, facts, name) for name in "ab"]
    splits = (1, 0) if facts.ordinary else (1,)
    swaps = [wishes["swap"]] if "swap" in wishes else [False, True]
    choices = itertools.product(swaps, tiles.items(), splits, *ways)
    for swap, ((rows, width, depth), waves), split, a, b in choices:
        if "tile" in wishes:
            waves = 1 if wishes["tile"][swap] % (64 if dtype == F64 else 16) else 2
        if "lanes" in (a, b) and (rows, width, depth) not in crowded and "tile" not in wishes:
            continue
        strategy = Strategy(
            tile=(width, rows, depth) if swap else (rows, width, depth),
            waves=(1, waves) if swap else (waves, 1),
            atom=ATOMS[dtype],
            swap=swap,
            lowering=Lowering.ROLES,
            resident=2 if (rows, width, depth) in crowded else 1,
            split=split,
            remainders=(Mode.GENERAL, Mode.GENERAL, Mode.SPLIT if facts.ordinary else Mode.GENERAL),
            edges=(a, b, "predicate"),
        )
        strategy = attrs.evolve(strategy, **wishes)
        # Misaligned rows come with up to 32 bytes more, and each tile starts on a swizzle period.
        m, n, k = (size + 32 // dtype.size * ("shift" in "".join(strategy.edges)) for size in strategy.tile)
        slot = sum(-(-size * k * dtype.size // 1024) * 1024 for size in (m, n)) + 2 * BARRIER
        yield with_scratch(problem, attrs.evolve(strategy, stages=min(shared_limit(strategy) // slot, MAX_STAGES)))


def _edges(problem: Problem, facts: Facts, name: str) -> list[str]:
    mapped = facts.ordinary and not problem.batching.pointers
    if mapped and facts.alignment(problem, name) == VECTOR:
        offered = ["rows" if problem.a == F32 else "tma"]
    else:
        offered = ["realign", *["shift"] * mapped, *["lanes"] * bool(problem.batching.dimensions)]
    turns = problem.a == F32 and not (name == "a" and problem.batching.groups)
    return offered + ["transpose"] * (turns and problem.dimensions(name)[1] == "k")
