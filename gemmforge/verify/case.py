"""A case: one call, with its sizes, its values and where each matrix lies."""

import enum
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from gemmforge.core.expr import evaluate
from gemmforge.core.launch import Entry
from gemmforge.core.problem import VECTOR, Problem, Shape
from gemmforge.core.scaling import Scaling
from gemmforge.core.strategy import Mode
from gemmforge.errors import RequestError
from gemmforge.verify.guarded import APART, Placement
from gemmforge.verify.ranges import limits

_BY_ALIGNMENT = {VECTOR: Placement.PADDED, 8: Placement.BY_8, 4: Placement.BY_4, 2: Placement.BY_2}
_BATCHES = ((), (3,), (2, 2), (2, 2, 2))
_GROUPS = 5
_LARGEST_BLOCK = 512  # of scales that a first use gives a second block


class Values(enum.StrEnum):
    EXACT = "exact"  # small integers, none zero, and scales that are powers of two: every term shows, no sum is rounded
    RANDOM = "random"  # normally distributed, and compared within a bound
    POISONED = "poisoned"  # exact, but for an infinity or NaN in a few rows of A and columns of B, and in a scale
    EXTREME = "extreme"  # integers: ±127, or 255 if unsigned, with one sign to a row
    SUBNORMAL = "subnormal"  # exact, with A scaled to the smallest values of its type
    PROBE_A = "probe-a"  # B selects, so each result is one element of A, and A's elements differ
    PROBE_B = "probe-b"
    CODES_A = "codes-a"  # row i of a narrow A has code i of its type, NaN too, and else zeros
    CODES_B = "codes-b"


def _placement(alignment: int, size: int) -> Placement:
    return Placement.ODD if alignment == size < 4 else _BY_ALIGNMENT[alignment]


def _shape(sizes: Iterable[int]) -> Shape:
    return Shape(*sizes)


def _numbers(given: Iterable[int]) -> tuple[int, ...]:
    return tuple(given)


@attrs.frozen
class Case:
    """`problem` says what is computed. `beta` counts only if it has a C, which for 0 is full of NaN.

    Unless the values are RANDOM, `alpha` and `beta` need few enough bits to leave the sums exact.
    """

    problem: Problem
    shape: Shape = attrs.field(converter=_shape)
    a: Placement = Placement.DENSE
    b: Placement = Placement.DENSE
    d: Placement = Placement.DENSE
    c: Placement | None = Placement.DENSE  # None: C is D
    values: Values = Values.EXACT
    alpha: complex = 1.0
    beta: complex = 1.0
    seed: int = 0
    runs: int = 1  # which must all give the same bits
    others: Placement = Placement.LAST  # of scales, zero points, the epilogue's inputs and lists of rows
    count: tuple[int, ...] = attrs.field(default=(), converter=_numbers)  # the batch's extents, or the groups' number
    ends: tuple[int, ...] = attrs.field(default=(), converter=_numbers)  # of the groups; by default they are drawn
    shared: str = ""  # a or b: the operand that all of a batch shares. By default each is broadcast along a dimension
    apart: str = ""  # a, b, c or d: the stack, with its scales, whose matrices lie more than 2³² bytes apart
    interleave: bool = False  # a gated B's columns, if its layout allows
    piled: bool = False  # a stack has no spare rows between its matrices
    slack: bool = False  # each array's start and pitch grow by a drawn multiple of what its placement aligns them to

    def __str__(self) -> str:
        problem = self.problem
        more = [f"{problem.c} C {self.c or 'in place'}, beta={self.beta}"] * bool(problem.c)
        more += [f"{problem.bias} bias"] * bool(problem.bias)
        more += [f"conjugating {problem.conjugate}"] * bool(problem.conjugate)
        more += [f"a {'list' if problem.batching.pointers else 'batch'} of {self.batch}"] * bool(self.batch)
        more += [f"{self.groups} groups"] * bool(self.groups)
        more += [f"{name} {getattr(self, name)}" for name in ("ends", "shared", "apart") if getattr(self, name)]
        more += [name for name in ("piled", "slack") if getattr(self, name)]
        more += [f"gated {self.gate}"] * problem.epilogue.gated + [f"other arrays {self.others}"] * (not problem.plain)
        return (
            f"{self.shape} {problem.a},{problem.b}->{problem.d} {problem.layout}, {self.values} values (seed "
            f"{self.seed}), A {self.a}, B {self.b}, D {self.d}, " + ", ".join([f"alpha={self.alpha}", *more])
        )

    @property
    def batch(self) -> tuple[int, ...]:
        dimensions = self.problem.batching.dimensions
        return self.count if dimensions and self.count else _BATCHES[dimensions]

    @property
    def groups(self) -> int:
        return (len(self.ends) or math.prod(self.count or (_GROUPS,))) if self.problem.batching.groups else 0

    @property
    def fresh(self) -> bool:
        """Whether only a new result will do: a `Quantized` out, which packed codes need, takes no given scales."""
        output = self.problem.output
        return self.problem.d.packing > 1 and bool(output.scaling) and not output.computed

    @property
    def _interleavable(self) -> bool:
        scaling = self.problem.scaling[1]
        upright = scaling and ((scaling.block[0], scaling.layout) == (1, "c") or scaling.worded)
        return self.problem.layout[1] == "c" and not upright

    @property
    def _side(self) -> int:
        """The columns of B that share a scale, unless all do."""
        return (self.problem.scaling[1] or Scaling()).block[0] or 1

    @property
    def gate(self) -> str:
        """Halves of B do not share a block of scales, and so are interleaved too where they would."""
        return "interleaved" if self._interleavable and (self.interleave or self.shape.n % self._side) else "halves"

    def scaling(self, name: str) -> Scaling | None:
        """Of A, B or D as the call has it. A block of an interleaved B has the columns of both halves."""
        own = (*self.problem.scaling, self.problem.output.scaling)["abd".index(name)]
        if own and name == "b" and self.problem.epilogue.gated and self.gate == "interleaved" and self._side > 1:
            return attrs.evolve(own, block=(2 * self._side, own.block[1]))
        return own

    def placed(self, placement: Placement) -> "Case":
        """With every matrix placed alike."""
        return attrs.evolve(self, a=placement, b=placement, d=placement, c=self.c and placement, others=placement)

    def tempered(self) -> "Case":
        """With alpha scaled by a power of two, so that few results saturate a function or a narrow type."""
        problem = self.problem
        if problem.scale.integer or not (problem.epilogue.steps or problem.d.bits <= 8):
            return self
        scalings = [each for each in problem.scaling if each]
        term = 5 * math.prod(2 ** bool(each.scale) * 3 ** bool(each.zero) for each in scalings)
        wanted = 2 if problem.epilogue.steps else min(float(limits(problem.d).max) / 2, 64)
        typical = term * math.sqrt(max(self.shape.k, 1))
        return attrs.evolve(self, alpha=self.alpha * 2.0 ** min(round(math.log2(wanted / typical)), 0))

    def fitted(self, entry: Entry) -> "Case":
        """The next larger case that an entry built for `problem` serves, aligned no better than it assumes."""
        problem, sizes, facts, strategy = self.problem, self.shape._asdict(), entry.facts, entry.strategy
        steps = dict.fromkeys("mnk", 1)
        if (alignment := facts.alignment(problem, "d")) > 1:
            steps[problem.dimensions("d")[1]] = problem.d.aligned(alignment)
        if problem.epilogue.gated and not self._interleavable:
            aligned = problem.b.aligned(facts.alignment(problem, "b")) if problem.layout[1] == "r" else 1
            steps["n"] = math.lcm(steps["n"], self._side, aligned)
        for name, tile, mode, own in zip("mnk", strategy.tile, strategy.remainders, problem.shape, strict=True):
            sizes[name] += -sizes[name] % steps[name]
            if mode in (Mode.IGNORE, Mode.KNOWN):
                first = sizes[name] + (own * (mode == Mode.KNOWN) - sizes[name]) % tile
                fitting = (size for size in range(first, first + steps[name] * tile, tile) if not size % steps[name])
                sizes[name] = next(fitting, first)
        names = "abdc" if problem.c and self.c else "abd"
        placements: dict[str, Any] = {
            name: _placement(facts.alignment(problem, name), problem.dtype(name).size) for name in names
        }
        case = attrs.evolve(self, shape=sizes.values(), **placements)
        if case.served(entry):
            return case
        roomy: dict[str, Any] = {name: Placement.ROOMY for name, each in placements.items() if each == Placement.PADDED}
        case = attrs.evolve(case, **roomy)  # an edge strategy asks for a least pitch,
        (m, n, k), (down, across, depth) = case.shape, strategy.tile  # perhaps of a copy, which has no gaps
        more = itertools.product((0, down * steps["m"]), (0, across * steps["n"]), range(0, 5 * depth, depth))
        larger = ((m + rows, n + columns, k + deeper) for rows, columns, deeper in more)
        options = [attrs.evolve(case, shape=shape) for shape in larger]
        if case.batch or case.groups or problem.epilogue.gated:  # or for a stack, or halves, that are one tall matrix
            step = math.lcm(steps["n"], self._side if problem.epilogue.gated else 1)
            whole = (each.shape._replace(n=each.shape.n + -each.shape.n % step) for each in options)
            options += [attrs.evolve(case, shape=shape, piled=True, interleave=False) for shape in whole]
        return next((each for each in options if each.served(entry)), case)

    def served(self, entry: Entry) -> bool:
        """Whether the entry's condition holds of its sizes and strides."""
        problem = self.problem
        call = defaultdict(int, attrs.evolve(problem, shape=self.shape, count=1).dense_call())
        call |= {f"batch{axis}": extent for axis, extent in enumerate(self.batch)}
        call |= {"groups": max(self.groups, 1), "units": 1}
        for name in "abdc" if problem.c else "abd":
            dtype, placement, outer = problem.dtype(name), getattr(self, name) or self.d, problem.dimensions(name)[0]
            pitch = placement.locate(1, problem.width(name, call), dtype)[1]
            paired = problem.epilogue.gated and (name, outer) == ("b", "n")
            distance = placement.step(call[outer] * (1 + paired), self.piled) * pitch + APART * (name == self.apart)
            distance += pitch * (call[outer] == 1)  # a single row has a pitch of the runtime's choice
            call |= dict.fromkeys(problem.distances(name), distance)
            for axis, stride in enumerate(problem.batching.strides(name)):
                call[stride] *= math.prod(self.batch[axis + 1 :])
            if paired:
                call["b_gap"], pitch = (call["n"] * pitch, pitch) if self.gate == "halves" else (pitch, 2 * pitch)
                call["b_gap"] += pitch * (call["n"] == 1)  # as above
            call[f"ld{name}"] = dtype.elements(pitch)
        return bool(evaluate(entry.condition, call))


def first_use_cases(problem: Problem, entry: Entry, units: int) -> list[Case]:
    """What a kernel must get right on a chip before it is trusted there: ragged, unaligned, filling it, repeated."""
    strategy = entry.strategy
    tile_m, tile_n, tile_k = strategy.tile
    sides = [(each or Scaling()).block for each in problem.scaling]
    least = (min(size, _LARGEST_BLOCK) for size in (sides[0][0], sides[1][0], max(sides[0][1], sides[1][1])))
    sizes = (max(pair) + more for *pair, more in zip((tile_m, tile_n, 4 * tile_k), least, (3, 5, 7), strict=True))
    ragged = Case(problem, sizes, alpha=2.0, beta=-3.0)
    across = math.isqrt(units // math.prod(ragged.batch)) + 1
    filling = attrs.evolve(ragged, shape=(across * tile_m + 16, across * tile_n + 16, 9 * tile_k + 16), runs=3)
    odd = (attrs.evolve(each.placed(Placement.ODD).tempered(), interleave=True) for each in (ragged, filling))
    cases = [ragged.placed(Placement.PADDED), next(odd), filling, next(odd)]
    if strategy.split != 1 or strategy.stream:  # few tiles and many steps, so that K has several parts
        cases.append(attrs.evolve(ragged, shape=ragged.shape._replace(k=21 * tile_k + 7), runs=3).tempered())
    return list(dict.fromkeys(_taken(case, entry) if problem.epilogue.custom else case.fitted(entry) for case in cases))


def _taken(case: Case, entry: Entry) -> Case:
    """A caller's own tile IR may require things of the sizes: as few as possible become the tile's or the problem's."""
    choices = zip(case.shape, (size - 3 for size in entry.strategy.tile), case.problem.shape, strict=True)
    for shape in sorted(itertools.product(*choices), key=lambda each: sum(map(operator.ne, each, case.shape))):
        if (found := attrs.evolve(case, shape=shape).fitted(entry)).served(entry):
            return found
    raise RequestError(
        f"the {entry.name} entry takes no size that it can be checked on: give fuse a shape that it takes"
    )
