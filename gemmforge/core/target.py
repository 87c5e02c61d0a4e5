"""What a chip has: limits, atoms and costs, as data that a plugin supplies."""

from typing import Any, Literal

import attrs

from gemmforge.core.layout import Layout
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

    def __attrs_post_init__(self) -> None:
        i, j, k = self.shape
        for layout, shape in ((self.first, (i, k)), (self.second, (j, k)), (self.accumulator, (i, j))):
            if layout and (layout.shape, layout.size("lane")) != (shape, self.lanes):
                raise ValueError(f"{self.name}: {layout} does not spread {shape} over {self.lanes} lanes")

    @property
    def lanes(self) -> int:
        """The lanes that issue it together, which is what the core calls a wave."""
        return self.accumulator.size("lane")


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
    fetched: Layout | None = None  # if lanes trade elements: what each lane's address points at,
    delivered: Layout | None = None  # and what each lane receives


@attrs.frozen
class Costs:
    """The cost model's constants. Bandwidths are in bytes a cycle, times in cycles."""

    clock: float  # Hz
    matrix_units: int  # in one compute unit
    memory: float  # whole chip, from device memory
    cache: float  # one compute unit, from the last-level cache, with the whole chip busy
    shared: float  # one compute unit
    cache_bytes: int
    launch: float = 3000  # from the launch to the first multiply
    step: float = 0  # lost in every step along K
    store: float = 32  # one compute unit
    tile: float = 0  # lost between two tiles
    cluster: float = 0  # added to a launch in clusters
    prepare: float | None = None  # added by a launch before the GEMM; None: as `launch`
    throttle: float = 0  # the share of a full chip's time that goes to its power limit, and so shrinks with its load
    copy_energy: float = 0  # cycles that a byte from the cache costs through that limit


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

    def atom(self, name: str) -> Atom:
        for atom in self.atoms:
            if atom.name == name:
                return atom
        raise Refusal(f"{self.name} has no atom {name!r}")
