"""Kernels and cases that are drawn at random: a problem, a strategy that may be absurd, and then calls of all kinds."""

import contextlib
import enum
import random
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from gemmforge.core import planner, types
from gemmforge.core.kernel import Backend, Kernel
from gemmforge.core.problem import NOTHING, VECTOR, Facts, Problem, Shape
from gemmforge.core.strategy import AUTO, Mode, Strategy, Wishes
from gemmforge.core.target import Target
from gemmforge.device import Device
from gemmforge.errors import CheckFailed, Refusal, RequestError
from gemmforge.runtime import dispatch, options
from gemmforge.verify import Case, Placement, Values
from gemmforge_conformance import blends, crossing
from gemmforge_conformance.blends import Blend
from gemmforge_conformance.faults import SPECIAL, Setting
from gemmforge_conformance.subjects import Subject

_KINDS = ("drawn", "drawn-few-units")
_DRAWS = 200  # of a problem and a strategy, before a kernel is given up
_MUTANTS = 8  # of one problem
_CODES = [each.name for each in types.TYPES if each.bits <= 8 and each != types.E8M0]
_BLOCKS = ("tensor", "row", "row", "1x16", "1x32", "1x64", "1x128", "1x256", "128x128", "32x32", "64x128", "1x48")
_FRAME = ("tile", "waves", "atom", "swap", "scales")  # the fields from which a plugin derives the others


def cases_each(device: Device) -> int:
    """For one kernel. On a chip, building it takes as long as a hundred cases."""
    return 20 if device.emulated else 100


def _operands(draw: random.Random) -> str:
    """Any narrow type with any scales, beside another or beside 16-bit floats."""

    def scales(codes: str) -> str:
        zeros = ("none", "none", "u8", "i8", "f16") if codes[0] in "iu" else ("none",)
        parts = (_BLOCKS, ("f32", "f32", "f16", "bf16", "e8m0"), zeros)
        return draw.choice(("none", *[":".join(map(draw.choice, parts)) + draw.choice(("", ":c"))] * 3))

    pair = [draw.choice(_CODES), draw.choice(draw.choice((_CODES, ("bf16", "f16"))))]
    pair = pair[:: draw.choice((1, -1, -1))] if draw.random() < 0.7 else [pair[0]] * 2
    return ",".join(pair) + " " + ",".join(scales(each) if each in _CODES else "none" for each in pair)


def _problem(draw: random.Random, target: Target) -> tuple[str, Problem]:
    """With a description. Raises RequestError if its parts do not go together."""
    row: Any = crossing.Row(*map(draw.choice, crossing.factors(target)))
    if draw.random() < 0.65:
        values = blends.factors(target)
        row = Blend(*(draw.choice(each[: draw.choice((1, None))]) for each in values))
        row = row._replace(layout=draw.choice(values[Blend._fields.index("layout")]))
        if "lanes" in target.operations and draw.random() < 0.25:
            row = row._replace(operands=_operands(draw))
        elif draw.random() < 0.5:
            row = row._replace(usual=draw.choice([each.types[0].name for each in target.atoms]))
        row = row._replace(sharing=row.sharing if "atomic" in row.sharing else "planned").legal()
    row = row._replace(alignment="aligned", shape="small")
    shape = Shape(*(round(2 ** draw.uniform(0, 13)) for _ in "mnk"))
    name = f"{row.usual} {row}" if isinstance(row, Blend) else str(row).removesuffix("-small").replace("-aligned", "")
    return f"{name} at {shape}", attrs.evolve(row.problem, shape=shape)


def _facts(draw: random.Random, problem: Problem) -> Facts:
    if draw.random() < 0.1:
        return NOTHING
    alignments = draw.choice(((VECTOR,), (VECTOR, VECTOR, 1, 1, 2, 4, 8), (VECTOR, 1, 1, 2, 4, 8)))
    a, b, d = (max(draw.choice(alignments), problem.dtype(name).size) for name in "abd")
    return Facts(a, b, d, ordinary=draw.random() < 0.95)


def _mutated(draw: random.Random, backend: Backend, field: str, value: Any) -> Any:
    """Another value of a strategy's field, which nobody need have thought of."""
    if isinstance(value, tuple):
        some = draw.sample(range(len(value)), draw.choice((1, 1, len(value))))
        return tuple(_mutated(draw, backend, field, x) if index in some else x for index, x in enumerate(value))
    if isinstance(value, bool):
        return not value
    if isinstance(value, enum.Enum):
        return draw.choice([each for each in type(value) if each != value])
    if field == "atom":
        own, atoms = backend.target.atom(value), backend.target.atoms
        return draw.choice(draw.choice((atoms, *[[each for each in atoms if each.types == own.types]] * 3))).name
    if field == "edges":
        return draw.choice([AUTO] * 3 + [*(edge.name for edge in backend.edges)])
    if field == "scales":
        copy = draw.choice(("", "", "bf16+", "f16+", "f32+", "i8+", "e4m3+"))
        return (copy + draw.choice(("plain", "operand", "promotion", "epilogue"))).removesuffix("+plain")
    if field in ("tile", "subtile", "chunk"):
        value = value or draw.choice((8, 16, 32, 64))
        return draw.choice((value // 2, value // 4, 2 * value, value * 3 // 2, value * 3 // 4, value + 16, value + 8))
    return draw.choice((value + 1, value - 1, 2 * value, value // 2, draw.randrange(8)))


def _wishes(draw: random.Random, backend: Backend, ranked: Sequence[Strategy], mutate: bool) -> Wishes:
    """A candidate, as it is or with up to three other fields. Then the plugin may get to choose the rest anew."""
    base = ranked[draw.choice((0, draw.randrange(min(len(ranked), 8)), *[draw.randrange(len(ranked))] * 2))]
    wishes = attrs.asdict(base, recurse=False)
    if not mutate:
        return wishes
    changed = draw.sample([*wishes, *["tile", "remainders", "edges"] * 2], draw.choice((1, 1, 2, 3)))
    kept = wishes if draw.random() < 0.5 else [name for name in _FRAME if name == "tile" or draw.random() < 0.7]
    return {name: wishes[name] for name in kept} | {x: _mutated(draw, backend, x, wishes[x]) for x in changed}


def _spelled(wishes: Wishes) -> str:
    whole = str(attrs.evolve(Strategy((1, 1, 1), (1, 1), ""), **wishes))
    return ",".join(item for item in whole.split(",") if item.partition("=")[0] in wishes)


@attrs.frozen(eq=False)
class Drawn(Subject):
    """The first of its draws that is not refused. Anything else that building raises is a failure."""

    seed: int = 0
    reasons: list[str] = attrs.field(factory=list)
    story: list[str] = attrs.field(factory=list)

    @property
    def refused(self) -> int:
        return len(self.reasons)

    @property
    def origin(self) -> str:
        return "".join(f"\n{line}" for line in self.story)

    def build(self, backend: Backend, units: int) -> Kernel:
        draw = random.Random(f"{self.seed} {backend.target.name} {self.name}")
        self.reasons.clear()
        for _ in range(_DRAWS):
            try:
                name, problem = _problem(draw, backend.target)
            except RequestError:
                continue
            facts, mutate = _facts(draw, problem), draw.random() < 0.6
            self.story[:] = [f"drawn: {name}, assuming {facts}"]
            with self._counting():
                if not (ranking := planner.rank(backend, problem, facts, {}, units)).candidates:
                    raise planner.no_strategy(backend, problem, list(ranking.refusals.values()))
                ranked = [each.strategy for each in ranking]
                for _ in range(_MUTANTS if mutate else 1):
                    self.story[1:] = [f"strategy: {(text := _spelled(_wishes(draw, backend, ranked, mutate)))}"]
                    with self._counting():
                        return _forced(backend, problem, facts, text, units)
        raise CheckFailed(f"none of {_DRAWS} draws gave a kernel: {self.reasons[-3:]}")

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if not str(refusal).strip():
                raise CheckFailed(f"it is refused without a reason{self.origin}") from None
            self.reasons.append(str(refusal))
        except Exception as error:
            error.add_note(self.origin.strip())
            raise


def _forced(backend: Backend, problem: Problem, facts: Facts, text: str, units: int) -> Kernel:
    """One of the kernels that `matmul` may build, given that text as its strategy."""
    try:
        wishes = options.wishes(text)
    except RequestError as error:
        raise Refusal(str(error)) from None
    if Mode.IGNORE in wishes.get("remainders", ()):
        sizes = (size + -size % step for size, step in zip(problem.shape, wishes["tile"], strict=True))
        problem = attrs.evolve(problem, shape=Shape(*sizes))
    ranking = planner.rank(backend, problem, facts, wishes, units)
    if not (candidates := ranking.candidates):
        raise planner.no_strategy(backend, problem, list(ranking.refusals.values()))
    return dispatch.entry_kernel(backend, problem, facts, random.Random(text).choice(candidates).strategy)


def subjects(device: Device, cases: int, seed: int) -> Iterator[Subject]:
    """Enough for that many cases. What each is does not depend on their number."""
    for number in range(-(-cases // cases_each(device))):
        yield Drawn(f"random-{number + 1}", (), required=True, only=("checkers", *_KINDS), seed=seed)


def _size(draw: random.Random, tile: int, most: int) -> int:
    """Tiny, within a tile, at or beside the end of one of `most` tiles, or anywhere in them."""
    beside = tile * draw.randint(1, most) + draw.randint(-2, 2)
    return max(draw.choice((draw.randint(1, 9), draw.randint(1, tile), beside, draw.randint(1, most * tile + 9))), 1)


def _shape(at: Setting) -> list[int]:
    draw, strategy, far = at.random, at.entry.strategy, not at.device.emulated
    most = [1, 1, 1]
    for axis in draw.sample(range(3), draw.randint(0, 2 + far)):  # an emulator's time goes with their product
        parted = strategy.split != 1 or strategy.stream
        steps = max(at.ring, 2 * at.block[2], 10 * at.tile[2] * parted) // at.tile[2] + 1
        most[axis] = steps if axis == 2 else strategy.cluster[axis] + draw.choice((1, 1, 2, 2 + 5 * far))
    shape = [_size(draw, *each) for each in zip(at.tile, most, strict=True)]
    if not at.entry.facts.ordinary and draw.random() < 0.05:
        shape[2] = 0
    return shape


def _placements(at: Setting, case: Case, name: str) -> list[Placement]:
    """Those that the entry's facts allow."""
    problem, facts = at.problem, at.entry.facts
    alignment, width = facts.alignment(problem, name), problem.width(name, case.shape._asdict())
    found = [each for each in Placement if each.grain(problem.dtype(name)) >= alignment]
    found += [Placement.DENSE, Placement.LAST] * (not width % alignment)
    if alignment == problem.dtype(name).size:
        found += [Placement.ODD, Placement.ODD, Placement.SHIFTED]
        found += [Placement.OVERLAPPING] * (name in "ab" and not facts.ordinary)
    return found + [Placement.REPEATED] * (name == "c" or (name != "d" and not facts.ordinary))


def _case(at: Setting) -> Case:
    draw, problem, batching = at.random, at.problem, at.problem.batching
    values = draw.choice((*[Values.EXACT] * 4, Values.POISONED, Values.RANDOM))
    count = [draw.choice((1, 1, 2, 3)) for _ in range(batching.dimensions)] + [draw.randint(1, 7)] * batching.groups
    shared = draw.choice(("", "", "a", "b")) if batching.dimensions else ""
    case = at.case(*_shape(at), values=values, count=count, shared=shared)
    case = attrs.evolve(case, beta=0.0) if draw.random() < 0.2 else case
    names = "abdc" if problem.c and case.c else "abd"
    placements: dict[str, Any] = {name: draw.choice(_placements(at, case, name)) for name in names}
    others = draw.choice((Placement.LAST, Placement.ODD, Placement.PADDED, Placement.DENSE))
    placed = attrs.evolve(case, others=others, piled=case.piled or draw.random() < 0.2, **placements)
    return attrs.evolve(placed if placed.served(at.entry) else case, slack=draw.random() < 0.7)


def drawn(at: Setting) -> Iterator[Case]:
    """Any sizes, strides, offsets and values that the entry takes."""
    served = (case for _ in range(_DRAWS) if (case := _case(at)).served(at.entry))
    for _, case in zip(range(cases_each(at.device) // len(_KINDS)), served, strict=False):
        yield case


SPECIAL.update(dict.fromkeys(_KINDS, drawn))
