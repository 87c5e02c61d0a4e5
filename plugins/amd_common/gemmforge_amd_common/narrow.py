"""What narrow and scaled operands change about a strategy, in both families: its atom, its tiles and its waves."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from gemmforge.core.problem import Facts, Problem
from gemmforge.core.scaling import carried, promotion
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge.core.tiling import best_atom
from gemmforge.core.types import BF16, F16
from gemmforge_amd_common.edges import by_elements
from gemmforge_amd_common.scales import WORD, word_loads

Tile = tuple[int, int, int]

# Rows of the plain operand, rows of the weights, and bytes of the plain one along k. Deep ones keep the weights' rows
# a cache line long.
_WEIGHT_TILES = (
    (128, 256, 128),
    (64, 256, 256),
    (64, 128, 256),
    (32, 256, 256),
    (32, 128, 512),
    (16, 128, 512),
    (16, 64, 512),
)
# Rows of the weights, depth, waves along the rows, teams, and workgroups on a unit.
_DOUBLED = ((32, 512, 1, 4, 2), (64, 512, 4, 2, 1), (64, 512, 2, 4, 1), (128, 256, 4, 2, 1), (128, 256, 4, 1, 2))


def choose_atom(target: Target, problem: Problem, wishes: Wishes) -> tuple[Atom, bool] | None:
    """One that takes the codes as they are, or else a 16-bit one, for which they are expanded in registers."""
    if "atom" not in wishes and (depth := promotion(problem)):
        target = attrs.evolve(target, atoms=tuple(a for a in target.atoms if depth % (a.shape[2] * a.burst) == 0))
    swap = problem.dimensions("d")[1] == "n"  # a lane's results are neighbours along the first operand's rows
    blocked = [bool(each and each.block[0] != 1) for each in carried(problem)]
    if blocked[0] != blocked[1] and problem.a.bits == problem.b.bits:  # which a promoting atom wants to share a scale
        swap = blocked[1]
    found = (best_atom(target, problem, wishes, swap, fed) for fed in (None, (BF16, BF16), (F16, F16)))
    return next(filter(None, found), None)


def deepest(target: Target, atom: Atom, depth: int, wishes: Wishes) -> Atom:
    """The scaled atom's longest burst that a tile's depth allows, as a burst's scales share a register."""
    if not atom.scale_block or atom.float_scales or "atom" in wishes:
        return atom
    alike = (each for each in target.atoms if each.details == atom.details and each.types == atom.types)
    return max((a for a in alike if depth % (a.shape[2] * a.burst) == 0), key=lambda a: a.burst, default=atom)


def expanding(problem: Problem, atom: Atom, name: str) -> bool:
    """Whether an operand needs an edge strategy that `expands`."""
    return name != "d" and bool(carried(problem)["ab".index(name)] or problem.dtype(name) not in atom.types[:2])


def weights(problem: Problem, atom: Atom) -> int | None:
    """The axis of the one operand that is expanded in registers, if there is such."""
    narrow = [axis for axis, dtype in enumerate((problem.a, problem.b)) if dtype not in atom.types[:2]]
    return narrow[0] if len(narrow) == 1 else None


def tiles(problem: Problem, atom: Atom, listed: Sequence[Tile]) -> list[Tile]:
    """The listed tiles, whose depth is in bytes, with it in elements; and those that suit weights and few rows."""
    axis, bits = weights(problem, atom), max(each.bits for each in atom.types[:2])
    more = [] if axis is None else [(m, n, size) if axis else (n, m, size) for m, n, size in _WEIGHT_TILES]
    bits = 8 if bits == 6 else bits
    return [(m, n, max(size * 8 // bits, atom.shape[2] * atom.burst)) for m, n, size in (*listed, *more)]


def doubled(problem: Problem, facts: Facts, atom: Atom, wishes: Wishes) -> Iterator[dict[str, Any]]:
    """For weights and very few rows: tiles with two waves to a SIMD, so that one expands while the other reads."""
    axis = weights(problem, atom)
    if axis is not None and not {"tile", "waves"} & {*wishes} and not by_elements(facts, wishes):
        order = 1 if axis else -1
        for rows, depth, along, teams, resident in _DOUBLED:
            tile, waves = (*(16, rows)[::order], depth), (1, along)[::order]
            yield {"tile": tile, "waves": waves, "teams": teams, "resident": resident}


def waves(problem: Problem, atom: Atom, tile: Tile, usual: tuple[int, int]) -> tuple[int, int]:
    """As many as usual. They lie side by side along weights, so that no two expand the same codes."""
    axis, count = weights(problem, atom), usual[0] * usual[1]
    if axis is None:
        return usual
    along = next(
        each for each in (count, count // 2, usual[axis], 1) if tile[axis] % (each * atom.shape[0]) == 0 or each == 1
    )
    return (count // along, along) if axis else (along, count // along)


def regroupings(problem: Problem, atom: Atom, strategy: Strategy, wishes: Wishes) -> Iterator[Strategy]:
    """The strategy, and then the same with either operand's scales regrouped first, if the atom applies them."""
    names = {"bounds": "regroup", "tensor-codes": "regroup", "realign": "realign-regroup"}
    ways = [
        [edge, names[edge]] if scaling and atom.scale_block and edge in names and "edges" not in wishes else [edge]
        for edge, scaling in zip(strategy.edges, (*carried(problem), None), strict=True)
    ]
    return (attrs.evolve(strategy, edges=(a, b, d)) for a, b, d in itertools.product(*ways))


def operand_bytes(problem: Problem, tile: Tile, threads: int) -> list[int]:
    """Of a slot, for A and for B, with their scales and zero points."""
    sizes = []
    for rows, dtype, scaling in zip(tile, (problem.a, problem.b), carried(problem), strict=False):
        sizes.append(rows * dtype.bytes(tile[2]))
        if scaling:
            shape = (-(-rows // (scaling.block[0] or rows)), max(tile[2] // (scaling.block[1] or tile[2]), 1))
            lines, length = shape if scaling.layout == "r" else shape[::-1]
            sizes[-1] += (
                sum(word_loads(lines, length, each, each.size, threads)[1] for each in scaling.parts.values())
                * threads
                * WORD
            )
    return sizes


def fragment_words(atom: Atom, swap: bool) -> list[int]:
    """The registers of one atom's burst, for A and for B."""
    assert atom.first
    words = [each.bytes(atom.first.size("register") * atom.burst) // WORD for each in atom.types[:2]]
    return [each + bool(atom.scale_block) for each in words[:: -1 if swap else 1]]
