"""The ways to serve narrow and scaled types: what passes copy, where scales are applied, and what the GEMM is left.

A strategy's `scales` names one for each of A, B and D, as `TYPE`, `PLACE` or `TYPE+PLACE`. With a type, the GEMM works
on a copy of that type in the workspace. The place is where the scales are applied, if not by the pass that copies.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import attrs

from gemmforge.core import tiling
from gemmforge.core.problem import VECTOR, Facts, Problem
from gemmforge.core.scaling import Output, Scaling, carried, promotion, sum_block, zero_groups
from gemmforge.core.strategy import AUTO
from gemmforge.core.target import Target
from gemmforge.core.types import E4M3, E4M3FNUZ, F32, I32, DType
from gemmforge.errors import Refusal

_LEAST_PROMOTION = 16  # of k: no matrix instruction for these types is shallower
_LANES = 64  # of a compute unit that add in one cycle, for the cost of promotion


class Step(NamedTuple):
    """For one matrix."""

    copy: DType | None = None
    applied: Literal["plain", "operand", "promotion", "epilogue"] = "plain"

    def __str__(self) -> str:
        return f"{self.copy}+{self.applied}".removesuffix("+plain") if self.copy else self.applied


@attrs.frozen(cache_hash=True)
class Way:
    problem: Problem
    steps: tuple[Step, Step, Step]
    accumulate: DType
    sole: bool = False  # it is the problem as it stands, and no other way was considered
    gain: Callable[[DType, DType, DType | None], int] | None = None  # the target's

    @property
    def names(self) -> tuple[str, ...]:
        return (AUTO,) * 3 if self.sole else tuple(map(str, self.steps))

    def step(self, name: str) -> Step:
        return self.steps["abd".index(name)]

    def scaling(self, name: str) -> Scaling | None:
        return self.problem.scaling["ab".index(name)]

    def reordered(self, name: str) -> bool:
        """Whether this operand's copy has its columns in the order of the other's codes."""
        other = "ba"["ab".index(name)]
        return bool((scaling := self.scaling(other)) and scaling.ordered and not self.step(other).copy)

    def halved(self, name: str) -> bool:
        """Whether its copy holds half of each value: e4m3's codes, but for -0 and NaN, mean that as fnuz."""
        return (self.problem.dtype(name), self.step(name).copy) == (E4M3, E4M3FNUZ)

    @functools.cached_property
    def inner(self) -> Problem:
        """What the GEMM computes."""
        problem, (a, b, d) = self.problem, self.steps
        if self.sole:
            return problem
        return attrs.evolve(
            problem,
            a=a.copy or problem.a,
            b=b.copy or problem.b,
            d=d.copy or problem.d,
            accumulate=self.accumulate,
            layout=("r" if a.copy else problem.layout[0]) + ("c" if b.copy else problem.layout[1]) + problem.layout[2],
            scaling=(self._left("a"), self._left("b")),
            epilogue=attrs.evolve(problem.epilogue, custom=True)
            if problem.output.amax and not d.copy
            else problem.epilogue,
            output=Output() if d.copy else attrs.evolve(problem.output, totals=""),
        )

    def _left(self, name: str) -> Scaling | None:
        scaling, (copy, applied) = self.scaling(name), self.step(name)
        if scaling is None or applied == "plain":
            scaling, applied = Scaling(scale=None), "epilogue"
        zero = scaling.zero if self.accumulate.integer or not copy else None
        codes, other = (self.step(x).copy or self.problem.dtype(x) for x in (name, "ba"["ab".index(name)]))
        gain = self.gain(codes, other, scaling.scale if applied == "operand" else None) if self.gain else 1
        gain *= 1 + self.halved(name)
        left = attrs.evolve(scaling, zero=zero, ordered=False, summed=False, applied=applied, gain=gain)
        return left if left.parts or left.gain > 1 else None

    def facts(self, facts: Facts) -> Facts:
        """What holds for the GEMM."""
        a, b, d = (step.copy for step in self.steps)
        stored = min(max(facts.d // self.problem.d.size, 1) * d.size, VECTOR) if d else facts.d
        return Facts(VECTOR if a else facts.a, VECTOR if b else facts.b, stored, facts.ordinary)

    def summed(self, name: str) -> bool:
        """Whether the GEMM needs the sums of this operand's codes, for the other's zero points."""
        other = self.inner.scaling["ba".index(name)]
        return bool(self.accumulate.integer and other and other.zero)

    def seconds(self, target: Target, problem: Problem, units: int) -> float:
        """Modelled, for all that it adds to the GEMM, at the shape and count of `problem`."""
        (m, n, k), costs, moved = problem.shape, target.costs, []
        rows = 1 if problem.batching.groups else problem.count
        for name, size in (("a", m * k * rows), ("b", n * k * problem.count), ("d", m * n * rows)):
            bits, copy = problem.dtype(name).bits, self.step(name).copy
            moved += [size * (bits + copy.bits * (1 + (name == "d"))) / 8] if copy else []
            moved += [size * bits / 8] * (name != "d" and self.summed(name))
        period = 0 if target.promotes else promotion(self.inner)
        period = sum_block(self.inner) if zero_groups(self.inner) else period
        promoting = 2 * m * n * rows * k / period / _LANES / units if period else 0
        return (sum(size / costs.memory + (costs.prepare or costs.launch) for size in moved) + promoting) / costs.clock


@functools.lru_cache(maxsize=256)
def ways(target: Target, problem: Problem, wished: Sequence[str] = (AUTO,) * 3) -> list[list[Way]]:
    """Those to compare, then those to try if no strategy serves any of them. Refuses if there is none."""
    narrow = min(problem.a.bits, problem.b.bits) <= 8
    plain = Way(problem, (Step(), Step(), Step()), problem.accumulate, sole=True)
    usual = not any(problem.scaling) and problem.output == Output() and problem.d.bits > 8
    usual = usual and problem.d.integer <= problem.accumulate.integer
    if usual and set(wished) == {AUTO} and (not narrow or _native(target, problem) or "lanes" not in target.operations):
        return [[plain]]
    if not usual and "lanes" not in target.operations:
        raise Refusal(f"{target.name} has no lane operations, which scales and narrow results need")
    pairs = [*dict.fromkeys(_operands(target, problem, bool(set(wished[:2]) - {AUTO, "plain"})))]
    if not pairs and any(problem.scaling) and problem.scale == I32:
        raise Refusal(f"{target.name} cannot sum such blocks of zero points in integers: set out_dtype to a float type")
    found = [[Way(problem, (a, b, d), sums, gain=target.gain) for a, b, sums in pairs] for d in _results(problem)]
    if problem.output.amax:  # measuring in registers rules out some strategies, so the pass competes with it
        found = [[*itertools.chain(*found)]]
    tiers = [
        [way for way in tier if all(x in (AUTO, str(y)) for x, y in zip(wished, way.steps, strict=True))]
        for tier in found
    ]
    if pairs and not any(tiers):
        known = ", ".join("/".join(way.names) for tier in found for way in tier)
        raise Refusal(f"scales={'/'.join(wished)} is no way to serve these types on {target.name}; there are {known}")
    return [tier for tier in tiers if tier]


def _native(target: Target, problem: Problem) -> bool:
    """Whether the matrix unit takes the operands as they are."""
    own = ((problem.a, problem.b, problem.accumulate), (problem.b, problem.a, problem.accumulate))
    return any(atom.types in own and not atom.vector for atom in target.atoms)


def _results(problem: Problem) -> Iterator[Step]:
    output, batching = attrs.evolve(problem.output, totals=""), problem.batching
    if output == Output() and problem.d.bits > 8:
        yield Step()
        return
    if problem.scale not in (F32, I32):
        raise Refusal(f"amax, scaled results and those of 8 bits or fewer need f32 or i32 sums, not {problem.scale}")
    placed = batching.dimensions or batching.scatter  # the epilogue does not know all of an element's place
    rowwise = batching.scatter and output.scaling and output.scaling.block[0]
    apart = output.amax and (problem.epilogue.gated or batching.groups or problem.triangle or problem.accumulate != F32)
    if not (output.computed or apart or problem.d.packing > 1 or (placed and (output.stochastic or rowwise))):
        yield Step(None, "epilogue")
    elif problem.triangle or batching.pointers:
        raise Refusal("a triangle, or a list of results, has no computed scales, amax, or codes of under 8 bits")
    if not (problem.triangle or batching.pointers):
        yield Step(problem.scale)


def _operands(target: Target, problem: Problem, wished: bool) -> Iterator[tuple[Step, Step, DType]]:
    """Without copies; then, down from the fastest atoms to the first that needs no promotion, with them."""
    scalings = [each for each in problem.scaling if each]
    if not (scalings or wished) and (_native(target, problem) or min(problem.a.bits, problem.b.bits) > 8):
        yield Step(), Step(), problem.accumulate
        return
    # Integers whose scales or zero points do not suit integer sums are expanded to floats, like any other codes.
    awkward = any(each.block[1] or each.ordered or (each.zero and not each.zero.integer) for each in scalings)
    floats = any(not part.integer for each in scalings for part in each.parts.values())
    floats |= target.promotes and problem.scale == F32
    kinds = [problem.accumulate, *[F32] * (problem.accumulate.integer and awkward and floats)]

    def legal(a: Step, b: Step, sums: DType) -> bool:
        return _legal(target, Way(problem, (a, b, Step()), sums))

    # B is the large one where it matters, so it may stay as it is while A is copied.
    ordered = problem.scaling[1] and problem.scaling[1].ordered
    for sums in kinds:
        places = [Step(problem.a)] if ordered and not problem.scaling[0] else _places(problem, "a", sums)
        for a, b in itertools.product(places, _places(problem, "b", sums)):
            if legal(a, b, sums) and {a.applied, b.applied} != {"operand", "promotion"}:
                yield a, b, sums
    copying = []
    for atom, order in itertools.product(target.atoms, (1, -1)):
        fed, sums = atom.types[:2][::order], atom.types[2]
        first, second = (_copied(target, problem, *each, sums) for each in zip("ab", fed, strict=True))
        if sums in kinds and first and second and legal(first, second, sums):
            promoted = "promotion" in (first.applied, second.applied)
            bits = sum(step.copy.bits for step in (first, second) if step.copy)
            copying.append(((-atom.rate, promoted, str(fed) * wished, bits), fed[0], first, second, sums))
    copying.sort(key=lambda each: each[0])
    for (_, promoted, _), alike in itertools.groupby(copying, lambda each: each[0][:3]):
        _, left, a, b, sums = next(alike)
        yield a, b, sums
        by_atom = [each._replace(applied="operand") if each.applied == "promotion" else each for each in (a, b)]
        if promoted and any(atom.float_scales for atom in target.atoms) and legal(by_atom[0], by_atom[1], sums):
            yield by_atom[0], by_atom[1], sums
        a = a._replace(copy=left) if ordered else a
        yield from ((a, each, sums) for each in _places(problem, "b", sums) if a.copy and legal(a, each, sums))
        if not (promoted or wished):
            return


def _places(problem: Problem, name: str, sums: DType) -> list[Step]:
    scaling = problem.scaling["ab".index(name)]
    if scaling is None or not scaling.parts:
        return [Step()]
    # Zero points alone never need integer sums to be made apart.
    late = sums.integer and not any(each and each.scale and each.block[1] for each in problem.scaling)
    return (
        [Step(None, "epilogue")] if late or not scaling.block[1] else [Step(None, "operand"), Step(None, "promotion")]
    )


def _copied(target: Target, problem: Problem, name: str, fed: DType, sums: DType) -> Step | None:
    """How an atom gets this operand in the type `fed`, if no edge strategy expands it."""
    codes, scaling = problem.dtype(name), problem.scaling["ab".index(name)]
    if fed != codes and not (fed.holds(codes) and 8 <= fed.bits <= 32) and (codes, fed) != (E4M3, E4M3FNUZ):
        return None
    flushes = any(atom.flushes and not atom.vector for atom in target.atoms)
    if flushes and tiling.underflows(codes, fed, False):
        return None
    if scaling is None:
        return Step(None if fed == codes else fed)
    subtracted = scaling.zero and not sums.integer
    whole = scaling.feeds(codes, fed) and not (flushes and tiling.underflows(codes, fed, bool(scaling.scale)))
    if not scaling.parts or (scaling.block[1] and not sums.integer and whole):
        return Step(fed if fed != codes or scaling.parts or scaling.ordered else None)
    if subtracted and not attrs.evolve(scaling, scale=None).feeds(codes, fed):
        return None
    place = _places(problem, name, sums)[-1]
    return place._replace(copy=fed) if fed != codes or subtracted or scaling.ordered else place


def _legal(target: Target, way: Way) -> bool:
    problem, inner = way.problem, way.inner
    period = promotion(inner)
    if period % _LEAST_PROMOTION or (period and way.accumulate.integer and target.promotes):
        return False
    for name in "ab":
        scaling, (copy, applied) = way.scaling(name), way.step(name)
        if way.reordered(name) and (not copy or problem.batching.groups or (scaling and scaling.ordered)):
            return False
        moved = way.reordered(name) or (copy and scaling and scaling.ordered)
        if moved and (applied == "promotion" or (way.accumulate.integer and sum_block(inner))):
            return False
        if moved and ((copy and copy.packing > 1) or (way.reordered(name) and problem.dtype(name).packing > 1)):
            return False
        rows = scaling.block[0] if scaling and name == "a" and problem.batching.gather else 1
        if rows != 1 and (carried(inner)[0] or (applied == "promotion" and target.promotes)):  # a pass spreads them
            return False
        if way.accumulate.integer and scaling and (applied == "operand" or (scaling.zero and not scaling.zero.integer)):
            return False
        if copy and not way.accumulate.integer and applied == "promotion" and not (scaling and scaling.scale):
            return False
    return any(tiling.takes(atom, inner, swap) for atom in target.atoms for swap in (False, True))
