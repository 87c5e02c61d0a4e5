"""Gathers the explanation of one entry, as data that JSON can hold."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from gemmforge import registry
from gemmforge.core import ir, planner
from gemmforge.core.edges import Access
from gemmforge.core.kernel import Backend, Kernel, SharedRead
from gemmforge.core.layout import Layout, conflict_degree
from gemmforge.core.problem import ALIGNED, NOTHING, UNALIGNED, Facts, Problem, Shape
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.errors import Refusal, RequestError
from gemmforge.explain import listing
from gemmforge.explain.cycles import Cycles, difference
from gemmforge.runtime import dense, dispatch, parts, stating

Data = dict[str, Any]
_CANDIDATES, _EXAMPLES = 50, 10  # that are listed: from the winner on, and for each reason for a refusal
_ENTRIES = {"aligned": ALIGNED, "unaligned": UNALIGNED, "general": NOTHING}


def explain(backend: Backend, problem: Problem, wishes: Wishes, entry: str | None = None) -> Data:
    """By default, of the entry of `generate`'s kernel that a dense call of the problem's shape takes."""
    if not (problem.shape.m and problem.shape.n):
        raise RequestError(f"the result of {problem.shape} is empty, so nothing is launched; try m and n from 1")
    problem, facts = _entry(problem, entry)
    refused: dict[Strategy, str] = {}

    def build(strategy: Strategy) -> Kernel:
        try:
            return dispatch.entry_kernel(backend, problem, facts, strategy)
        except Refusal as refusal:
            refused[strategy] = str(refusal)
            raise

    kernel = planner.first_built(backend, problem, facts, wishes, build)
    (built,), ranking = kernel.entries, planner.rank(backend, problem, facts, wishes)
    winner, target = built.strategy, backend.target
    listed = itertools.islice(ranking, len(refused) + _CANDIDATES)
    cycles = {each.strategy: Cycles.of(backend, problem, facts, each.strategy) for each in listed}
    program = next(each for each in planner.write(backend, problem, facts, winner)[1] if each.operands)
    reads = registry.shared_reads(program)

    def candidate(strategy: Strategy) -> Data:
        own, won = cycles[strategy], strategy == winner
        return {
            "strategy": str(strategy),
            "differs": _differences(strategy, winner),
            "modelled_microseconds": own.total / target.costs.clock * 1e6,
            "outcome": "won" if won else "refused" if strategy in refused else "lost",
            "reason": "" if won else refused.get(strategy) or difference(own, cycles[winner]),
        }

    return {
        "arch": target.name,
        "evidence": target.evidence,
        "problem": _described(problem),
        "shape": _stated_shape(problem)._asdict(),
        "entry": built.name,
        "assumes": str(facts),
        "strategy": str(winner),
        "why": _why(len(ranking.candidates), len(refused), wishes),
        "decisions": list(built.decisions),
        "resources": {each.function: dict(kernel.module.resources[each.function]) for each in built.launches},
        "ranked": len(ranking.candidates),
        "candidates": list(map(candidate, cycles)),
        "refusals": _refusals({**refused, **ranking.refusals}, winner),
        "edges": _edges(backend, problem, facts, winner),
        "cycles": cycles[winner].as_data(target),
        "loop_cycles": loop_cycles(backend, kernel, dense.dense_call(problem)),
        "tiles": _tiles(program),
        "layouts": _layouts(program),
        "banks": None if reads is None else list(map(_banks, reads)),
        "shared_bytes": max(each.get("shared_bytes", 0) for each in kernel.module.resources.values()),
        **listing.annotate(kernel.module.assembly, program.atom.name),
    }


def loop_cycles(backend: Backend, kernel: Kernel, call: Mapping[str, int]) -> Data | None:
    """The main loop of the kernel's first entry, in the assembler's cycle model if it has one, for this call."""
    if not hasattr(backend.assembler, "loop_cycles"):
        return None
    call = {**dense.dense_call(kernel.problem), **call}
    arrays = dict.fromkeys(("a", "b", "workspace", *parts.parts(kernel.problem)))
    apart = {name: call[name] + (place << 40) for place, name in enumerate(arrays, 1)}
    call = {**call, **apart, "units": backend.target.units, "alpha": 1, "beta": 0}
    loops = (backend.assembler.loop_cycles(kernel.module, each.bind(call)) for each in kernel.entries[0].launches)
    return max(filter(None, loops), key=lambda loop: loop["multiply_adds"], default=None)


def _entry(problem: Problem, entry: str | None) -> tuple[Problem, Facts]:
    facts = Facts.of(problem, dense.dense_call(problem)) if problem.shape.k else NOTHING
    if entry == "matmul":
        return problem, facts
    if entry is not None and entry not in _ENTRIES:
        raise RequestError(f"there is no entry {entry!r}; there are {', '.join(_ENTRIES)} and matmul")
    taken = ALIGNED if facts == ALIGNED else UNALIGNED if facts.ordinary else NOTHING
    c = None if problem.epilogue.gated else stating.addend_type(problem)
    return attrs.evolve(problem, c=c), taken if entry is None else _ENTRIES[entry]


def _stated_shape(problem: Problem) -> Shape:
    """With all of a gated B's columns."""
    return problem.shape._replace(n=problem.shape.n * (1 + problem.epilogue.gated))


def _described(problem: Problem) -> str:
    words = [f"{problem.a} x {problem.b} into {problem.d}", f"layout {problem.layout}"]
    for name, scaling in zip("ABD", (*problem.scaling, problem.output.scaling), strict=True):
        words += [f"{name}'s scales by {' x '.join(str(x or 'all') for x in scaling.block)}"] if scaling else []
    words += ["a bias"] * bool(problem.bias) + ["gated"] * problem.epilogue.gated
    words += ["an epilogue function"] * bool(problem.epilogue.steps) + [
        f"{problem.count} groups"
    ] * problem.batching.groups
    words += [f"a batch of {problem.count}"] * bool(problem.batching.dimensions)
    return ", ".join(words + [f"the {problem.triangle} triangle"] * bool(problem.triangle))


def _why(ranked: int, refused: int, wishes: Wishes) -> str:
    among = "the only candidate" if ranked == 1 else f"the fastest in the cost model of {ranked} candidates"
    fixed = f" with the {', '.join(wishes)} that you fixed" * bool(wishes)
    return f"It is {among}{fixed}" + f", once the first {refused} had been built and refused" * bool(refused) + "."


def _differences(strategy: Strategy, winner: Strategy) -> str:
    return ",".join(
        own for own, other in zip(*(str(x).split(",") for x in (strategy, winner)), strict=True) if own != other
    )


def _refusals(refusals: Mapping[Strategy, str], winner: Strategy) -> list[Data]:
    """By reason, the commonest first."""
    groups = defaultdict(list)
    for strategy, reason in refusals.items():
        groups[reason].append(_differences(strategy, winner))
    ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
    return [
        {"reason": reason, "count": len(each), "differs": sorted(each, key=len)[:_EXAMPLES]} for reason, each in ordered
    ]


def _edges(backend: Backend, problem: Problem, facts: Facts, strategy: Strategy) -> list[Data]:
    """What each edge strategy says to each of the winner's matrices, as they lie in memory."""
    rows = []
    if way := planner.way_of(backend.target, problem, strategy):
        problem, facts = way.inner, way.facts(facts)
    for (name, chosen), edge in itertools.product(zip("abd", strategy.edges, strict=True), backend.edges):
        access = Access(backend.target, problem, strategy, name, facts.alignment(problem, name), facts.ordinary)
        reason = None if edge.name == chosen else edge.refusal(access)
        outcome = "chosen" if edge.name == chosen else "refused" if reason else "not chosen"
        rows.append({"matrix": name, "edge": edge.name, "outcome": outcome, "reason": reason or ""})
    return rows


def _tiles(program: ir.Program) -> Data:
    """Where the remainders are. Interleaved tiles cover a band together, and count as that."""
    strategy, steps = program.strategy, (*(operand.step for operand in program.operands), 1)
    axes = {
        name: {"size": size, "tile": tile, "interleaved": step, "mode": str(mode)}
        | dict(zip(("whole", "remainder"), divmod(size, tile * step), strict=True))
        for name, size, tile, step, mode in zip(
            "mnk", _stated_shape(program.problem), strategy.tile, steps, strategy.remainders, strict=True
        )
    }

    def pieces(axis: Data) -> list[tuple[int, int, int]]:
        """Start, length and tiles, of the whole tiles and of the remainder."""
        inner = axis["size"] - axis["remainder"]
        return [(0, inner, axis["whole"] * axis["interleaved"]), (inner, axis["remainder"], axis["interleaved"])]

    crossed = itertools.product(pieces(axes["m"]), pieces(axes["n"]))
    regions = [
        {"name": name, "origin": [y[0], x[0]], "shape": [y[1], x[1]], "tiles": y[2] * x[2]}
        for name, (y, x) in zip(("interior", "n edge", "m edge", "corner"), crossed, strict=True)
        if y[1] and x[1]
    ]
    problem = program.problem
    notes = ["n counts the gates and the values that they multiply."] * problem.epilogue.gated
    notes += ["This is one product of the batch."] * bool(problem.batching.dimensions)
    notes += ["This is one group with all the rows; each group has an m edge of its own."] * problem.batching.groups
    notes += [f"Only the tiles that touch the {problem.triangle} triangle run."] * bool(problem.triangle)
    return {"axes": axes, "regions": regions, "note": " ".join(notes)}


def _layouts(program: ir.Program) -> list[Data]:
    """Of one atom: the lane and the element of that lane's registers at each place. None for one in shared memory."""

    def holders(name: str, axes: str, layout: Layout | None) -> Data:
        if layout is None:
            return {"name": name, "axes": axes, "lanes": None, "registers": None}
        rows, columns = np.indices(layout.shape)
        found = layout.locate(rows, columns)
        tables = {f"{key}s": (found.get(key, 0) + 0 * rows).tolist() for key in ("lane", "register")}
        return {"name": name, "axes": axes, **tables}

    atom, order = program.atom, -1 if program.strategy.swap else 1
    a, b = (
        None if each.route == "shared" else own
        for each, own in zip(program.operands, (atom.first, atom.second)[::order], strict=True)
    )
    sums = atom.accumulator.transposed() if program.strategy.swap else atom.accumulator
    return [holders("A", "mk", a), holders("B", "nk", b), holders("accumulator", "mn", sums)]


def _banks(read: SharedRead) -> Data:
    def lanes_by_bank(phase: Sequence[int]) -> list[list[list[int]]]:
        """For each bank, each word that it has to deliver, as the lanes that want it."""
        words = defaultdict(list)
        for lane, more in itertools.product(phase, range(max(read.width // 4, 1))):
            words[read.addresses[lane] // 4 + more].append(lane)
        return [[lanes for word, lanes in words.items() if word % read.banks == bank] for bank in range(read.banks)]

    return {
        "operand": read.operand,
        "instruction": read.instruction,
        "bytes": read.width,
        "conflict_degree": conflict_degree(np.array(read.addresses), read.width, read.banks, read.phases),
        "phases": list(map(lanes_by_bank, read.phases)),
    }
