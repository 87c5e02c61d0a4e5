"""The doctor's stages. Each probe is a kernel that the target's own plugins generate, and what to do with it."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from gemmforge import registry
from gemmforge.assumption import SMALL, Assumption
from gemmforge.core import ir, planner
from gemmforge.core.adapters import TRANSFER
from gemmforge.core.expr import Expr, Integer, bounded, evaluate, minimum, variable, wrap
from gemmforge.core.kernel import Backend, Kernel
from gemmforge.core.launch import Entry
from gemmforge.core.problem import ALIGNED, MAX_ADDRESS, UNALIGNED, VECTOR, K, M, Problem
from gemmforge.core.strategy import Route, Strategy, Wishes, parse_wishes
from gemmforge.core.types import F16, F32
from gemmforge.errors import Refusal
from gemmforge.runtime import dispatch
from gemmforge.verify import Case, Placement, Values, first_use_cases
from gemmforge_conformance import subjects
from gemmforge_conformance.crossing import Crossing, Row, factors
from gemmforge_conformance.doctor.tasks import Task, product

_ROWS, _COLUMNS, _VECTOR = TRANSFER[0], F32.elements(TRANSFER[1]), F32.elements(VECTOR)
_CALL = {"m": 300, "k": 2 * _COLUMNS + 5 * _VECTOR, "n": 17, "ldb": 290, "ldc": 131, "units": 64}
_CALL |= {"lda": _CALL["k"], "ldd": _CALL["k"]}
_SINGLE = attrs.evolve(SMALL, a=F32, b=F32, d=F32)
_WIDENED = attrs.evolve(SMALL, d=F32)
_EVERY_CHIP = (
    Assumption("rounding", "the matrix unit's sums stay within the error bound", problem=_WIDENED, values="random"),
    Assumption("narrowing", "a sum rounds to the nearest bf16", values="random"),
    Assumption("nan", "NaN and infinities keep to their rows and columns, and survive narrowing", values="poisoned"),
    Assumption("memory-end", "the last element of an allocation arrives", aligned=False, placement="last"),
    Assumption("subnormal-f32", "f32 subnormals are kept", problem=_SINGLE, values="subnormal"),
    Assumption("subnormal-bf16", "bf16 subnormals are kept", problem=_WIDENED, values="subnormal", relied_on=False),
    Assumption(
        "subnormal-f16",
        "f16 subnormals are kept",
        problem=attrs.evolve(_WIDENED, a=F16, b=F16),
        values="subnormal",
        relied_on=False,
    ),
)


class Probe(NamedTuple):
    name: str
    statement: str  # what a pass shows
    build: Callable[[Backend], Kernel]  # with the target's backend, or with one whose assembler is cautious
    tasks: Callable[[Kernel], Sequence[Task]]
    relied_on: bool = True


Box = tuple[Integer, Integer, Integer, Integer, Integer]  # as in a task that copies


def _copying(name: str, statement: str, workgroups: int, boxes: Sequence[Box]) -> Probe:
    """A function without ring or atom, in which each workgroup copies these boxes."""

    def transfer(box: Box) -> ir.Transfer:
        first, to, column, rows, columns = (bounded(each, 0, 1 << 10) for each in box)
        windows = []
        for matrix, row in (("a", first), ("d", to)):
            address = variable(matrix, hi=MAX_ADDRESS, divisor=VECTOR)
            pitch = variable(f"ld{matrix}", hi=1 << 16, divisor=_VECTOR)
            whole = ir.Matrix(matrix, F32, address, (M, K), 1, pitch, VECTOR)
            windows.append(ir.Window(whole, (row, column), (_ROWS, _COLUMNS), (rows, columns)))
        return ir.Transfer(*windows)

    def build(backend: Backend) -> Kernel:
        strategy = planner.first_built(backend, SMALL, ALIGNED, {}, lambda first: first)
        body = tuple(map(transfer, boxes))
        program = ir.Program(f"probe_{name}", backend.target, SMALL, ALIGNED, strategy, wrap(workgroups), body)
        function = backend.allocate(backend.select(program))
        entry = Entry(name, ALIGNED, strategy, wrap(1), wrap(0), (function.launch,))
        return Kernel(SMALL, backend.target.name, (entry,), backend.assembler.assemble([function]))

    calls = (_CALL | {ir.WORKGROUP.detail: index} for index in range(workgroups))
    found = [[int(evaluate(each, call)) for each in box] for call in calls for box in boxes]
    return Probe(name, statement, build, lambda _: [{"kind": "copy", "call": _CALL, "boxes": found}])


def _multiplying(
    name: str, statement: str, find: Callable[[], Kernel], cases: Callable[[Problem, Entry], Sequence[Case]]
) -> Probe:
    def build(backend: Backend) -> Kernel:
        kernel = find()
        if backend is registry.backend(kernel.arch):
            return kernel
        return planner.build_entry(backend, kernel.problem, kernel.entries[0].facts, kernel.entries[0].strategy)

    return Probe(name, statement, build, lambda kernel: list(map(product, cases(kernel.problem, kernel.entries[0]))))


def _first(backend: Backend, problem: Problem, aligned: bool, *choices: Wishes, uses: str = "") -> Kernel:
    """The best kernel for the first of these wishes that the target serves, among those whose text holds `uses`."""
    facts = ALIGNED if aligned else UNALIGNED

    def build(strategy: Strategy) -> Kernel:
        kernel = dispatch.entry_kernel(backend, problem, facts, strategy)
        if not re.search(uses, kernel.module.assembly):
            raise Refusal(f"its code holds no {uses}")
        return kernel

    try:
        return planner.first_built(backend, problem, facts, choices[0], build)
    except Refusal:
        if len(choices) == 1:
            raise
        return _first(backend, problem, aligned, *choices[1:], uses=uses)


def _lanes(problem: Problem, entry: Entry) -> list[Case]:
    m, n, k = entry.strategy.tile
    shapes = {Values.PROBE_A: (m, max(n, k), k), Values.PROBE_B: (max(m, k), n, k)}
    return [Case(problem, shape, values=values, beta=0.0).fitted(entry) for values, shape in shapes.items()]


def _ragged(problem: Problem, entry: Entry) -> Case:
    m, n, k = entry.strategy.tile
    return Case(problem, (m + 3, n + 5, (entry.strategy.stages + 3) * k + 7), beta=0.0).fitted(entry)


def loading(backend: Backend, units: int) -> Iterator[Probe]:
    probe = _copying(
        "module", "the driver takes a module, and memory keeps what it is sent", 1, [(0, 0, 0, 1, _VECTOR)]
    )
    yield probe._replace(tasks=lambda _: [{"kind": "load", "words": 1 << 14}])


def arguments(backend: Backend, units: int) -> Iterator[Probe]:
    rows = [variable(name, hi=1 << 10) for name in ("n", "ldb", "ldc", "units")]
    boxes: list[Box] = [(row, to, 0, 1, _VECTOR) for to, row in enumerate(rows)]
    yield _copying("values", "one lane gets its pointers and integers: each picks a row of A", 1, boxes)


def ids(backend: Backend, units: int) -> Iterator[Probe]:
    own: Box = (ir.WORKGROUP, ir.WORKGROUP, 0, 1, _VECTOR)
    yield _copying("workgroups", "each workgroup knows its number: it copies that row", _CALL["m"], [own])
    yield _copying("lanes", "each wave and lane knows its number: it copies its share", 1, [(0, 0, 0, _ROWS, _COLUMNS)])


def copy(backend: Backend, units: int) -> Iterator[Probe]:
    down, across = -(-_CALL["m"] // _ROWS), -(-_CALL["k"] // _COLUMNS)
    index: Expr = bounded(ir.WORKGROUP, 0, down * across - 1)
    row, column = index // across * _ROWS, index % across * _COLUMNS
    box: Box = (row, row, column, minimum(M - row, _ROWS), minimum(K - column, _COLUMNS))
    yield _copying("matrix", "a ragged matrix is copied, and nothing beside it", down * across, [box])


def shared(backend: Backend, units: int) -> Iterator[Probe]:
    """With the vector unit if the target has atoms for that, so that the matrix unit is not yet in question."""
    atom = next((atom for atom in backend.target.atoms if atom.vector and atom.types == (F32,) * 3), None)
    routes = (Route.STAGED, Route.DIRECT, Route.SHARED)
    choices = [{"routes": (route, route)} | ({"atom": atom.name} if atom else {}) for route in routes]
    find = functools.partial(_first, backend, _SINGLE if atom else _WIDENED, True, *choices)
    yield _multiplying("exchange", "waves pass tiles to each other through shared memory", find, _lanes)
    yield _multiplying("ring", "barriers let a slot be used again", find, lambda *kernel: [_ragged(*kernel)])


def atoms(backend: Backend, units: int) -> Iterator[Probe]:
    rows = [Row(*row) for row in Crossing(factors(backend.target), 0).rest()]
    for atom in backend.target.atoms:
        find = functools.partial(subjects.build, subjects.probe(backend, atom, rows), backend, units)
        yield _multiplying(atom.name, f"its lanes are as in {atom.evidence}", find, _lanes)


def _assumed(backend: Backend, each: Assumption) -> Probe:
    def cases(problem: Problem, entry: Entry) -> list[Case]:
        case = attrs.evolve(_ragged(problem, entry), values=Values(each.values))
        return [case.placed(Placement(each.placement)) if each.placement else case]

    find = functools.partial(_first, backend, each.problem, each.aligned, parse_wishes(each.strategy), uses=each.uses)
    return _multiplying(each.name, each.statement, find, cases)._replace(relied_on=each.relied_on)


def assumptions(backend: Backend, units: int) -> Iterator[Probe]:
    return (_assumed(backend, each) for each in (*registry.assumptions(backend.target), *_EVERY_CHIP))


def gemm(backend: Backend, units: int) -> Iterator[Probe]:
    def cases(problem: Problem, entry: Entry) -> list[Case]:
        return first_use_cases(problem, entry, units)

    problem = Problem(c=Problem().d, bias=Problem().d)
    for name, aligned in (("aligned", True), ("unaligned", False)):
        find = functools.partial(_first, backend, problem, aligned, {})
        yield _multiplying(
            name, "the kernel for large products is right when ragged, and with the chip full", find, cases
        )


STAGES = {stage.__name__: stage for stage in (loading, arguments, ids, copy, shared, atoms, assumptions, gemm)}
