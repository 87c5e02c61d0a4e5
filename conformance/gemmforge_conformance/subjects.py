"""The kernels under test, derived from a target's atoms, edge strategies and candidate strategies."""

import functools
import itertools
import random
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.kernel import Backend, Kernel
from gemmforge.core.problem import Shape
from gemmforge.core.scaling import MX_SCALING, Scaling
from gemmforge.core.strategy import AUTO, Lowering, Mode, Strategy, Wishes
from gemmforge.core.target import Atom, Target
from gemmforge.device import Device
from gemmforge.errors import CheckFailed, Refusal
from gemmforge.runtime import dispatch
from gemmforge.verify import ranges
from gemmforge_conformance import blends, standalone
from gemmforge_conformance.blends import Blend
from gemmforge_conformance.crossing import GENERAL, Crossing, Row, factors

_PREFETCHES = (0, 1, 2)
# Fields of a strategy that are forced to the values that a plugin offers. The first ones bear on the loop over tiles.
_WALKING = ("lowering", "cluster", "overlap", "resident", "split")
_OFFERED = (*_WALKING, "routes", "swap")
_OFFERED_IN_FULL = ("tile", "stages", "subtile", "waves")
_LEAST_CODE: Wishes = {"remainders": (Mode.GENERAL,) * 3, "unroll": 0, "resident": 0}
_IN_TURN = ("edges", "k-tail", "nan-leak", "rounding", "alignment", "replays", "beta-zero")
_ROWS = 16  # that are tried for a choice which a target need not serve
_EARLY = 3  # rows that an edge strategy is offered before scaled ones, which may be all that it serves
_BUILDS = 3  # candidates that are built for one wish and row, and refused, before the next is tried
_ALL_BUILDS = 12  # and for all of them
_ASKED = 2  # rows of each type whose candidates give the values to force


class Declined(Exception):
    """A forced strategy was refused, with a reason. Its cases fail, unless they are a declared gap."""


class Inapplicable(Declined):
    """A choice that another kernel tests was refused for this matrix or row. Its cases are skipped."""


@attrs.frozen(eq=False)
class Subject:
    """The first kernel that nothing refuses, going through the rows and, for each, the wishes.

    Among remainder modes, None stands for the one that the planner would choose.
    """

    name: str
    rows: Sequence[Row | Blend]
    wishes: Sequence[Wishes] = ({},)
    required: bool = False  # a refusal is a failure
    combination: bool = False  # of choices that need not go together, so that a refusal is no gap
    whole: bool = False  # all entries, as from `generate`, rather than one, as `matmul` builds them
    only: tuple[str, ...] = ()  # kinds of case, if not the usual ones
    also: tuple[str, ...] = ()  # kinds of case beyond those
    repeatable: bool = True  # by an emulator, bit for bit; no document gives the bits of a chip's `exp2`

    @property
    def refused(self) -> int:
        """How many problems and strategies a drawn one passed over."""
        return 0

    @property
    def origin(self) -> str:
        """Lines for a failure's message, if the name does not say what the kernel is."""
        return ""

    def build(self, backend: Backend, units: int) -> Kernel:
        return build(self, backend, units)

    def kernel(self, device: Device) -> Kernel:
        found = _outcome(self, registry.backend(device.arch), device.units)
        if isinstance(found, Kernel):
            return found
        if not isinstance(found, Refusal):  # no device had a part in it, so the process can go on
            raise CheckFailed("building it failed:\n" + "".join(traceback.format_exception(found)))
        if self.required or not str(found):
            raise CheckFailed(f"always refused: {found}")
        raise (Inapplicable if self.combination else Declined)(str(found))


@functools.lru_cache(maxsize=4)
def _outcome(subject: Subject, backend: Backend, units: int) -> Kernel | Exception:
    """A failure is kept too, or each of the kernel's cases would build it again."""
    try:
        return subject.build(backend, units)
    except Exception as error:
        return error


def build(subject: Subject, backend: Backend, units: int) -> Kernel:
    reasons: list[str] = []
    unranked: list[str] = []
    for row, wishes in itertools.product(subject.rows, subject.wishes):
        problem, facts, filled = row.problem, row.facts, dict(wishes)
        if subject.whole:
            return dispatch.total_kernel(backend, attrs.evolve(problem, c=problem.d), {})
        if modes := wishes.get("remainders"):
            usual = planner.first_built(backend, problem, facts, {}, lambda strategy: strategy)
            filled["remainders"] = tuple(own or other for own, other in zip(modes, usual.remainders, strict=True))
            if Mode.IGNORE in modes:
                sizes = (size + -size % step for size, step in zip(problem.shape, usual.tile, strict=True))
                problem = attrs.evolve(problem, shape=Shape(*sizes))
        ranking = planner.rank(backend, problem, facts, filled, units)
        others = wishes and len(subject.rows) * len(subject.wishes) > 1
        for strategy in itertools.islice(planner.attempts(x for x, _ in ranking), _BUILDS if others else None):
            try:
                return dispatch.entry_kernel(backend, problem, facts, strategy)
            except Refusal as refusal:
                reasons.append(str(refusal))
        unranked += ranking.refusals.values()
        if len(reasons) >= _ALL_BUILDS:
            break
    raise Refusal("".join(reason for reason, _ in Counter(reasons or unranked).most_common(1)))


def _spread(field: str, value: Any, other: Any, masks: str) -> list[Wishes]:
    """Wishes that put `value` where a mask has an x."""
    return [{field: tuple(value if mark == "x" else other for mark in mask)} for mask in masks.split()]


@functools.lru_cache(maxsize=1)
def _offers(backend: Backend, rows: tuple[Row, ...]) -> list[tuple[Row, Strategy]]:
    """For a few rows of each type, as no worker starts before they are listed."""
    seen: Counter[Any] = Counter()
    asked = []
    for row in rows:
        seen[row.inputs] += 1
        asked += [row] * (seen[row.inputs] <= _ASKED or row.alignment == GENERAL)
    return [(row, offer) for row in asked for offer in backend.strategies(row.problem, row.facts, {})]


def _variants(backend: Backend, rows: Sequence[Row], fields: Sequence[str], apart: bool) -> Iterator[Subject]:
    """Each choice that a strategy can make, forced in turn; with `apart`, for each dimension and matrix too."""
    offers = _offers(backend, tuple(rows))
    for mode in Mode:
        wishes = _spread("remainders", mode, None, "xxx xx. ..x")
        yield Subject(f"remainders={mode}", rows, wishes, also=("every-k",) * (mode == Mode.GENERAL))
        for name, mask in zip("mnk", ("x..", ".x.", "..x"), strict=True) if apart else ():
            yield Subject(f"remainders={mode}-in-{name}", rows, _spread("remainders", mode, None, mask))
    for depth in _PREFETCHES if any(offer.lowering == Lowering.SKEWED for _, offer in offers) else ():
        wishes = [{"prefetch": depth}, {"prefetch": depth, "stages": depth + 1}]
        yield Subject(f"prefetch={depth}", rows, wishes, also=("every-k", "few-units"))
    for edge in backend.edges:
        wishes = _spread("edges", edge.name, AUTO, "xxx xx. x.. .x. ..x")
        yield Subject(f"edge={edge.name}", rows, wishes, required=True, also=("offsets",))
        for name, mask in zip("abd", ("x..", ".x.", "..x"), strict=True) if apart else ():
            yield Subject(
                f"edge={edge.name}-for-{name}", rows, _spread("edges", edge.name, AUTO, mask), combination=True
            )
    for field in fields:
        values: dict[Any, list[tuple[Row, Strategy]]] = {}
        for row, offer in offers:
            values.setdefault(getattr(offer, field), []).append((row, offer))
        commonest = max(values.values(), key=len, default=None)
        for value, own in values.items():
            if len(values) > 1 and (apart or own is not commonest):
                name = next(item for item in str(own[0][1]).split(",") if item.startswith(f"{field}="))
                offering = list(dict.fromkeys(row for row, _ in own))
                large = field == "tile"  # only the assembler knows whether the largest fit a row's registers
                also = ("few-units",) * (field in _WALKING) + ("offsets",) * large
                yield Subject(name.replace("/", "+"), offering, [{field: value}], not large, large, also=also)


def probe(backend: Backend, atom: Atom, rows: Sequence[Row], scaled: bool = False) -> Subject:
    """A kernel on this atom, with few of them in its tile, that stores its sums as they are."""
    usual = Row(atom.types, 0, *(values[0] for values in factors(backend.target)[2:]))._replace(shape="small")
    i, j, k = atom.shape
    tiles = [(i * times, j * times, k * deep) for times in (1, 2) for deep in (4, 8)]
    wishes: list[Wishes] = [{"atom": atom.name, **more} for more in (_LEAST_CODE, {})]
    wishes += [{"atom": atom.name, "tile": tile, "waves": (1, 1), "swap": False, "cluster": (1, 1)} for tile in tiles]
    wishes = [{**each, "scales": ("operand", "operand", "plain")} for each in wishes] if scaled else wishes
    blocks = Scaling((128, atom.scale_block)), Scaling((1, atom.scale_block))  # the first factor shares f32 scales
    scaling = (None, None) if not scaled else blocks if atom.float_scales else (MX_SCALING, MX_SCALING)
    tried = [row._replace(inputs=atom.types, result=0, scaling=scaling) for row in (usual, *rows[:8])]
    narrow = any(each.bits <= 8 and not each.integer for each in atom.types)
    kinds = ("lanes", "extremes", *["codes"] * narrow, "checkers")
    return Subject(f"atom={atom.name}" + "-scaled" * scaled, tried, wishes, only=kinds)


def _peers(target: Target) -> list[Target]:
    """The later targets of its family. A default run leaves to them what it would do alike."""
    later = itertools.takewhile(lambda each: each is not target, reversed([*registry.targets()]))
    return [each for each in later if each.family == target.family and not each.sibling]


def _sample(target: Target, seed: int) -> list[Atom]:
    """The rows that no later target has, and of matrix ones that differ only in their width, one.

    Of scaled ones, which take any pair of types, one for each type that comes first.
    """
    known = {(atom.name, atom.types) for each in _peers(target) for atom in each.atoms}
    atoms = [atom for atom in target.atoms if (atom.name, atom.types) not in known] or [*target.atoms[:1]]
    shuffled = random.Random(seed).sample(atoms, len(atoms))

    def likeness(atom: Atom) -> Any:
        types = atom.types[0] if atom.scale_block else atom.types
        return atom.name if atom.vector else (types, atom.shape[0], atom.shape[2], atom.burst)

    return list({likeness(atom): atom for atom in shuffled}.values())


def _blended(blend: Blend, long: bool, turn: int = 0) -> Subject:
    """A short run gives it the kinds of case that its features call for, and one of the usual ones in turn."""
    problem, forced = blend.problem, blend.sharing != "planned"
    batching, narrow = problem.batching, min(problem.a.bits, problem.b.bits) <= 8
    own = {"stacks": batching.dimensions or batching.groups, "groups": batching.groups, "scales": any(problem.scaling)}
    own |= {"parts": forced and "walk" not in blend.sharing, "few-units": "walk" in blend.sharing}
    if long:
        own |= {"codes": narrow, "replays": True, "empty": True, "planned": not forced}
    kinds = tuple(kind for kind, wanted in own.items() if wanted)
    only = () if long else ("checkers", _IN_TURN[turn % len(_IN_TURN)])
    combination = forced and blend._replace(sharing="planned") != Blend(blend.usual)
    subject = Subject(f"blend-{blend}", [blend], [blend.wishes], not combination, combination, only=only, also=kinds)
    return attrs.evolve(subject, repeatable=not ranges.approximate(problem.epilogue))


def _features(target: Target, long: bool, full: bool, seed: int) -> Iterator[Subject]:
    """A short run shares every value of every field out among a family's targets; a long one has every pair."""
    values, sharing = blends.factors(target), Blend._fields.index("sharing")
    plain, family = Blend(values[0][0]), [each for each in registry.targets() if each.family == target.family]
    family = [each for each in family if not each.sibling or each is target]
    planned = [["planned"] if index == sharing else each for index, each in enumerate(values)]
    if long:
        found = [Blend(*row) for row in Crossing(planned, seed).rest()]
    else:
        crossing, count = Crossing(planned, seed), max(map(len, values[1:sharing]))
        found = [Blend(*crossing.deal())._replace(shape="small") for _ in range(count)]
    found += [plain._replace(sharing=each) for each in values[sharing][1:]]
    if "i8.rows" in values[2] and "gated" in values[3]:  # each half of B has scales of its own in the epilogue
        found.append(plain._replace(operands="i8.rows", epilogue="gated"))
    if "lower" in values[1]:  # lanes store a diagonal's tiles, and a complex number is two of their values
        kinds = dict.fromkeys(atom.types[0].name for atom in target.atoms if atom.types[0].complex)
        found += [plain._replace(operands=f"{kind} none", work="lower", epilogue="addends") for kind in kinds]
    if full:
        found += [Blend(*row) for row in Crossing([*values[:sharing], values[sharing][1:]], seed).rest()]
    for turn, blend in enumerate(dict.fromkeys(each.legal() for each in found)):
        if long or family[turn % len(family)] is target:
            yield _blended(blend, long, turn + seed)
    for work in sorted(set(values[1]) & {"batch", "groups"}) if long else ():
        blend = plain._replace(work=work, alignment="odd", shape="tiny")
        yield Subject(f"long-{blend}", [blend], required=True, only=("grid-limits",))
    for kind in standalone.kinds(target, long or target is family[-1]):
        yield Subject("operations", [], only=(kind,))


def subjects(device: Device, full: bool, seed: int) -> Iterator[Subject]:
    backend = registry.backend(device.arch)
    values = factors(backend.target)
    crossing, long = Crossing(values, seed), full or not device.emulated
    usual = Row(*(each[0] for each in values))
    covering = sorted((Row(*row) for row in Crossing(values, seed).rest()), key=lambda row: row.shape == "large")
    covering += [usual._replace(layout=layout, alignment=GENERAL) for layout in values[2]]

    def deal(**fixed: Any) -> Row:
        return Row(*crossing.deal({Row._fields.index(name): value for name, value in fixed.items()}))

    anything = ("strides", "empty", "offsets")
    extras = (*anything, "few-units", "planned", *["mutants"] * device.emulated)
    row = usual if long else usual._replace(shape="small")
    yield Subject("generate", [deal(**row._asdict())], required=True, whole=True, also=extras)
    yield Subject("flagship", [usual], required=True, also=("few-units",))
    for layout in values[2]:
        # Half are aligned, and those have every pair of layouts.
        fixed = {"alignment": "aligned"} if layout.count("c") % 2 == 0 else {}
        row = deal(layout=layout, **fixed, **{} if long else {"shape": "flat" if layout == "rcr" else "small"})
        yield Subject(f"matmul-{row}", [row], required=True, also=("lazy", *["offsets"] * (layout == "crc")))
        if long:
            row = deal(layout=layout, addends="bias" if layout[0] == "r" else "c")
            yield Subject(f"generate-{row}", [row], required=True, whole=True, also=anything)
    for layout in ("crc", "rcr") if long else ("crc",):
        row = deal(layout=layout, addends="both", shape="small", alignment=GENERAL)
        yield Subject(f"general-{row}", [row], required=True, also=anything)
    scaled = blends.scaled(backend.target)
    peers = len(_peers(backend.target))
    certain = list(crossing.rest()) if long else []
    crossing = Crossing(values, seed + 1)  # a forced strategy may refuse its row, so these cover nothing for certain
    for index, variant in enumerate(_variants(backend, covering, _OFFERED + _OFFERED_IN_FULL * full, long)):
        if not (long or variant.required) and peers and (index + seed + peers) % 3:
            continue  # these are the core's work, which the family's last target has in full
        fixed = {"alignment": "aligned"} if (index + seed) % 2 else {}
        if variant.name.startswith("edge="):  # C and the bias are read at the places where D is stored
            both = [each._replace(addends="both") for each in covering]
            variant = attrs.evolve(variant, rows=[*both[:_EARLY], *scaled, *both[_EARLY:]])
            fixed["addends"] = "both"
        row = deal(**fixed, **{} if long else {"shape": "small"})  # an emulator's time grows with the tile
        yield attrs.evolve(variant, rows=[row, *variant.rows[: None if variant.required else _ROWS]])
    for atom in backend.target.atoms if long else _sample(backend.target, seed):
        yield probe(backend, atom, covering)
        if atom.scale_block:
            yield probe(backend, atom, covering, scaled=True)
    yield from _features(backend.target, long, full, seed)
    if long:
        for layout, alignment in (("rcr", "odd"), ("rcc", "odd"), ("rcr", GENERAL)):
            row = usual._replace(layout=layout, alignment=alignment, shape="flat")
            yield Subject(f"long-{row}", [row], required=True, only=("grid-limits",))
        for each in certain:
            yield Subject(f"pairs-{Row(*each)}", [Row(*each)], required=True)
    if full:
        variants = {variant.name: variant for variant in _variants(backend, covering, _OFFERED, False)}
        for *fields, name in Crossing([*values, list(variants)], seed).rest():
            row = Row(*fields)
            yield Subject(f"{name}-{row}", [row], variants[name].wishes, combination=True)
