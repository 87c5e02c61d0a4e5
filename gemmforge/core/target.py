"""What a chip has: limits, atoms and costs, as data that a plugin supplies."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import attrs

from gemmforge.core.layout import Layout
from gemmforge.core.problem import Problem
from gemmforge.core.types import DType
from gemmforge.errors import Refusal

Space = Literal["global", "shared", "registers"]


def _check_evidence(atom: Any, _: Any, evidence: str) -> None:
    if not evidence:
        raise ValueError(f"{atom.name} has no evidence for its layout: a guessed lane map is a silent wrong answer")


@attrs.frozen(cache_hash=True)
class Atom:
    """One multiply instruction: accumulator[i, j] += Σ first[i, k] × second[j, k].

    Layouts take `lane` and `register`, the latter counting elements rather than words. An operand that the instruction
    can only read from shared memory has no layout.
    """

    name: str
    shape: tuple[int, int, int]
    types: tuple[DType, DType, DType]  # first, second, accumulator
    first: Layout | None
    second: Layout | None
    accumulator: Layout
    cycles: float  # for which it occupies one of a compute unit's matrix units
    evidence: str = attrs.field(validator=_check_evidence)
    reads_shared: bool = False
    asynchronous: bool = False  # finishes only at a Retire, and can start a sum afresh on a run-time flag
    burst: int = 1  # this many, along k, share one fragment, whose columns the selector may deal out in any order
    vector: bool = False  # runs on the vector unit, each lane on its own elements, and may stand for a few instructions
    scale_block: int = 0  # it multiplies every so many elements along k, of each operand, by a scale of their own
    float_scales: bool = (
        False  # those are f32, and blocks may be any multiple of that, and of rows; otherwise MX's e8m0
    )
    flushes: bool = False  # it takes subnormal inputs for zero
    promote: int = 0  # it sums with fewer bits than its accumulator has, so sums move on after this much of k; 0: never
    details: Any = attrs.field(default=None, eq=False)  # whatever else the plugin's selector needs of it

    def __attrs_post_init__(self) -> None:
        i, j, k = self.shape
        for layout, shape in ((self.first, (i, k)), (self.second, (j, k)), (self.accumulator, (i, j))):
            if layout and (layout.shape, layout.size("lane")) != (shape, self.lanes):
                raise ValueError(f"{self.name}: {layout} does not spread {shape} over {self.lanes} lanes")

    @property
    def lanes(self) -> int:
        """The lanes that issue it together, which is what the core calls a wave."""
        return self.accumulator.size("lane")

    @property
    def rate(self) -> float:
        """Multiply-adds a cycle, on one unit."""
        return math.prod(self.shape) / self.cycles


@attrs.frozen
class CopyAtom:
    """One instruction that moves data."""

    name: str
    source: Space
    destination: Space
    width: int  # bytes a lane
    alignment: int
    evidence: str = attrs.field(validator=_check_evidence)
    out_of_range: Literal["zero", "fault"] = "fault"
    fetched: Layout | None = None  # if lanes trade elements, each receiving one row's: what their addresses point at


@attrs.frozen
class Costs:
    """The cost model's constants. Bandwidths are in bytes a cycle, times in cycles."""

    clock: float  # Hz
    matrix_units: int  # in one compute unit
    memory: float  # whole chip, from device memory
    cache: float  # one compute unit, from the last-level cache, with the whole chip busy
    shared: float  # one compute unit
    launch: float = 3000  # from the launch to the first multiply
    step: float = 0  # lost in every step along K
    store: float = 32  # one compute unit
    latency: float = 0  # the least that a step along K takes
    tile: float = 0  # lost between two tiles
    cluster: float = 0  # added to a launch in clusters
    prepare: float | None = None  # added by a launch before the GEMM; None: as `launch`
    reduce: float = 3000  # added by the launch that sums the parts of K,
    reduce_part: float = 100  # and for each part,
    reduce_bandwidth: float = 1500  # which it reads at this rate
    throttle: float = 0  # the share of a full chip's time that goes to its power limit, and so shrinks with its load
    copy_energy: float = 0  # cycles that a byte from the cache costs through that limit
    intake: float = math.inf  # one compute unit, of the tiles that it shares with its cluster too
    unfilled: float = 0  # added to that time for each row along m or n that lies mostly past the matrix's end
    first_step: float = 0  # times that a step's intake shows in the launch
    turn_store: float = 0  # the share of a store's time that shows when waves take turns
    serial: float = 0  # where device memory sets the pace, the weight that the loop's own time keeps
    reread: float = 0  # added to an operand's time from device memory, as a share, if several clusters ask for it
    draw: float = math.inf  # one compute unit, from device memory


@attrs.frozen(eq=False)
class Target:
    name: str
    family: str  # the plugin's own word; its hooks answer for every target of their family
    units: int  # compute units of the flagship product
    shared_bytes: int  # for one workgroup
    registers: int  # 32-bit vector registers for one lane, of every file
    atoms: tuple[Atom, ...]
    costs: Costs
    copies: tuple[CopyAtom, ...] = ()
    aliases: tuple[str, ...] = ()
    dies: int = 1  # consecutive workgroups go round this many separate caches
    evidence: Literal["assembled", "checked", "emulated", "run"] = "emulated"
    details: Any = None  # whatever else the plugin knows about the chip
    sibling: bool = False  # another target's kernels in other sizes: only the full conformance run emulates it unasked
    # The names of the formula nodes that its selector has instructions for; "lanes" for lane operations, "reduce" for
    # ir.Reduce, "stacks" for matrices that vary by tile, and "teams".
    operations: frozenset[str] = frozenset()
    # Its Mma does any `scaling.promotion` itself, from the operands' `scales`, adds to a zeroed accumulator, and is
    # finished when it returns. The core then keeps no second accumulator.
    promotes: bool = False
    # Of codes, the type that they are expanded to, and that of the scales applied to them: the factor by which the
    # expanded values are too small, where that saves instructions. The finished sums are multiplied by it.
    gain: Callable[[DType, DType, DType | None], int] | None = None

    def atom(self, name: str) -> Atom:
        if name not in self._atoms:
            raise Refusal(f"{self.name} has no atom {name!r}")
        return self._atoms[name]

    @functools.cached_property
    def _atoms(self) -> dict[str, Atom]:
        return {atom.name: atom for atom in reversed(self.atoms)}

    def operand_types(self, problem: Problem) -> tuple[DType, DType] | None:
        """A's and B's own types if a kernel can take them, or else the fastest to which they convert exactly."""
        own = (problem.a, problem.b)
        narrowest, widest = sorted(each.part.bits + 64 * each.complex for each in own)
        if narrowest <= 8 and widest <= 32 and "lanes" in self.operations:  # see `narrow.ways`
            return own
        usable = [
            (pair, atom.rate)
            for atom in self.atoms
            for pair in (atom.types[:2], atom.types[1::-1])
            if atom.types[2] == problem.accumulate and pair[0].holds(problem.a) and pair[1].holds(problem.b)
        ]
        best = max(usable, key=lambda each: (each[0] == own, each[1], len({*own} & {*each[0]})), default=None)
        return best[0] if best else None

    def lacks(self, problem: Problem) -> Refusal:
        """The error for a problem whose types no strategy serves."""
        asked = f"{self.name} cannot multiply {problem.a} by {problem.b} into {problem.d}"
        if (nearest := self.operand_types(problem)) and nearest != (problem.a, problem.b):
            return Refusal(f"{asked}; they convert exactly to {nearest[0]},{nearest[1]}, which it can")
        types = ", ".join(dict.fromkeys(str(atom.types[0]) for atom in self.atoms))
        return Refusal(f"{asked}, summing in {problem.accumulate}; its operand types are {types}")
