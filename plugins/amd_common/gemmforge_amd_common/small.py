"""Tiles for products that memory bounds: those with few rows or columns, and batches or groups of small ones."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from gemmforge.core.problem import LINE, VECTOR, Batching, Facts, Problem
from gemmforge.core.scaling import promotion
from gemmforge.core.strategy import Wishes
from gemmforge.core.target import Atom, Target
from gemmforge_amd_common.edges import by_elements

_WAVES = 4  # one for each SIMD
_STREAMED = 16 << 10  # bytes of the large operand in a step: more than a unit's share of memory's rate × its latency
_SKINNY = ((16, 128), (16, 64), (16, 32), (16, 16), (32, 64), (32, 32))  # rows of the small operand, and of the large
_BATCHED = ((16, 16, 64, 1), (32, 32, 64, 1), (32, 32, 128, 2), (64, 64, 128, 2))  # m, n, bytes along k, waves a side
_RESIDENT_WAVES = 16


def tiles(target: Target, problem: Problem, facts: Facts, atom: Atom, wishes: Wishes) -> Iterator[dict[str, Any]]:
    """Each with the fields that go with it."""
    if by_elements(facts, wishes) or "waves" in wishes:
        return
    bits = max(8, *(each.bits for each in atom.types[:2]))
    if "tile" not in wishes:
        found = [*_skinny(problem, atom, bits), *_batched(target, problem, bits)]
    else:
        found = [_shared_out(problem, atom, wishes["tile"])] * (min(wishes["tile"][:2]) == atom.shape[0])
    for fields in found:
        threads = atom.lanes * math.prod(fields["waves"]) * fields.get("teams", 1)
        (m, n, depth), sizes = fields["tile"], (problem.a.bytes, problem.b.bytes)
        if all(size(rows * depth) % (threads * VECTOR) == 0 for size, rows in zip(sizes, (m, n), strict=True)):
            yield fields


def _skinny(problem: Problem, atom: Atom, bits: int) -> Iterator[dict[str, Any]]:
    """The narrower, the deeper."""
    for (thin, wide), name in itertools.product(_SKINNY, "ba"):
        if problem.dimensions(name)[1] == "k" or problem.dtype(name).bytes(wide) >= LINE:
            size = max(_STREAMED // wide, _WAVES * atom.lanes * VECTOR // thin)
            m, n = (thin, wide) if name == "b" else (wide, thin)
            yield _shared_out(problem, atom, (m, n, size * 8 // bits))


def _shared_out(problem: Problem, atom: Atom, tile: tuple[int, int, int]) -> dict[str, Any]:
    """Waves lie along the wide side. Those for which it has no atoms make teams, which need no second launch."""
    atoms = (tile[0] // atom.shape[0], tile[1] // atom.shape[0] // (1 + problem.epilogue.gated))
    along = math.gcd(max(atoms), _WAVES)
    teams = math.gcd(_WAVES // along, tile[2] // (atom.shape[2] * atom.burst))
    alone = promotion(problem) or problem.accumulate.complex or problem.accumulate.bits < 32
    waves = (along, 1) if atoms[0] > atoms[1] else (1, along)
    return {"tile": tile, "waves": waves, "teams": 1 if alone else teams, "resident": 1}


def _batched(target: Target, problem: Problem, bits: int) -> Iterator[dict[str, Any]]:
    """Small workgroups, many to a unit, which hide each other's first loads and last stores."""
    for m, n, size, side in _BATCHED * (problem.batching != Batching()):
        resident = min(_RESIDENT_WAVES // side**2, target.shared_bytes // (2 * (m + n) * size))
        yield {"tile": (m, n, size * 8 // bits), "waves": (side, side), "stages": 2, "resident": resident}


def ring_bytes(target: Target, problem: Problem, fields: Mapping[str, Any]) -> int:
    """A workgroup's share of LDS that is left beside the room in which teams add up their sums."""
    sums: int = problem.accumulate.bytes(math.prod(fields["tile"][:2]) * (fields.get("teams", 1) - 1))
    sharing: int = -(-max(fields.get("resident", 1), 1) // target.details.lds_halves)
    return target.shared_bytes // sharing - sums
