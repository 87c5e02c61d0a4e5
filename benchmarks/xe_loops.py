"""Counts the main loops of the default Xe kernels beside those that Intel's compiler makes of xe_gemm.cl.

Both sides have the same tile, threads, prefetch distance and unrolling, and are read by the same decoder. Nothing is
timed. Both take ragged sizes in their aligned loops. For odd strides both read the operands in place; the default at
4096³ copies them to aligned workspace first, which only the planner's estimate covers.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rows import Row
from xe_peers import Peer

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.problem import ALIGNED, UNALIGNED, Batching, Facts, Problem
from gemmforge.core.strategy import Route, Strategy, Wishes, parse_wishes
from gemmforge.core.types import F32
from gemmforge_intel_xe.checks.banks import conflicts
from gemmforge_intel_xe.reader.zebin import Kernel, read

ARCHS = ("xe-hpc", "xe2", "xe-hpg")
_TILE = "tile=256x256x32"
FEATURES = {  # fields of the problem, and of the strategy
    "plain": ({}, _TILE),
    "batch": ({"batching": Batching(2)}, _TILE),
    "pointers": ({"batching": Batching(1, pointers=True)}, _TILE),
    "groups": ({"batching": Batching(groups=True)}, _TILE),
    "split": ({}, f"{_TILE},split=2"),
    "stream": ({}, f"{_TILE},stream=yes"),
    "gated": ({"epilogue": Epilogue.record(compose("silu", gated=True), F32, gated=True)}, _TILE),
}


class Loop(NamedTuple):
    dpas: int
    others: int
    moves: int  # of more than a scalar
    conflicts: int
    opcodes: Counter


def steps(strategy: Strategy) -> int:
    return strategy.unroll or 1


def main_loop(kernel: Kernel) -> Loop:
    """The innermost loop that holds the most DPAS."""
    code = kernel.instructions
    spans = [(at + min(each.jumps), at) for at, each in code.items() if each.jumps and min(each.jumps) <= 0]
    ends = [(start, end) for start, end in spans if not any(start <= x and y < end for x, y in spans)]
    loops = ([each for at, each in code.items() if start <= at <= end] for start, end in ends)
    body = max(loops, key=lambda loop: sum(each.is_dpas for each in loop))
    dpas = sum(each.is_dpas for each in body)
    moves = sum(each.opcode == "mov" and each.lanes > 1 for each in body)
    clashes = sum(conflicts(each, kernel.chip) for each in body)
    return Loop(dpas, len(body) - dpas, moves, clashes, Counter(each.opcode for each in body))


def built(arch: str, problem: Problem, facts: Facts, wishes: Wishes) -> tuple[Strategy, Loop]:
    backend = registry.backend(arch)
    kernel = planner.first_built(
        backend, problem, facts, wishes, lambda s: planner.build_entry(backend, problem, facts, s)
    )
    (entry,) = kernel.entries
    (name,) = (each.function for each in entry.launches if each.function.endswith(entry.name))
    return entry.strategy, main_loop(read(kernel.module.binary)[name])


def ours(arch: str, layout: str, aligned: bool, edges: str = "auto") -> tuple[Strategy, Loop]:
    return built(arch, Problem(layout=layout), ALIGNED if aligned else UNALIGNED, {"edges": (edges, edges, "auto")})


def peer(arch: str, layout: str, aligned: bool, strategy: Strategy) -> Peer:
    name = "blocks" if aligned and Route.STAGED not in strategy.routes else "staged"
    (m, n, k), (down, across) = strategy.tile, strategy.waves
    tile = (m // down, n // across, k)
    columns, ahead = layout[1] == "c", strategy.lookahead[0]
    return Peer(name, arch, tile, (down, across), columns, ahead, aligned=aligned, steps=steps(strategy))


def theirs(arch: str, layout: str, aligned: bool, strategy: Strategy) -> Loop:
    rival = peer(arch, layout, aligned, strategy)
    rival.multiply(72, 80, 32 * (2 + steps(strategy)), odd=not aligned)  # raises unless it is right
    return main_loop(rival.kernel)


def modelled(arch: str, layout: str, strategy: Strategy) -> float:
    """The planner's time for odd strides with these edge strategies, over its time for aligned ones."""
    backend, problem = registry.backend(arch), Problem(layout=layout)
    odd = planner.rank(backend, problem, UNALIGNED, {"edges": strategy.edges})
    return float(odd.seconds.min() / planner.rank(backend, problem, ALIGNED).seconds.min())


def beside(arch: str, layout: str, aligned: bool) -> Iterator[Row]:
    strategy, loop = ours(arch, layout, aligned, "auto" if aligned else "masks")
    what, other = (
        f"{arch} bf16 `{layout}` {'aligned or ragged' if aligned else 'odd'}",
        theirs(arch, layout, aligned, strategy),
    )
    assert loop.dpas <= other.dpas and not loop.conflicts and not (aligned and loop.moves), what
    counts, wanted = (each.others / steps(strategy) for each in (loop, other)), (arch != "xe-hpg") * (2 - aligned)
    yield Row(
        f"{what}, counted: other instructions to {loop.dpas // steps(strategy)} DPAS", *counts, "ocloc", wanted=wanted
    )
    if not aligned:
        times = modelled(arch, layout, ours(arch, layout, False)[0])
        yield Row(f"{what}, the planner's estimate of its default", times, 1, "our aligned kernel", "×")


def features(arch: str) -> Row:
    found = {name: built(arch, Problem(**x), ALIGNED, parse_wishes(wishes)) for name, (x, wishes) in FEATURES.items()}
    counts = {name: 32 * loop.others / loop.dpas for name, (_, loop) in found.items()}
    plain, worst = counts.pop("plain"), max(counts, key=counts.get)
    return Row(
        f"{arch} bf16, counted: other instructions with the worst feature, {worst}",
        counts[worst],
        plain,
        "our plain loop",
    )


def rows(seed: int) -> Iterator[Row]:
    """A loop does not depend on the sizes, so none is drawn."""
    for arch in ARCHS:
        for aligned, layout in itertools.product((True, False), ("rcr", "rrr")):
            yield from beside(arch, layout, aligned)
        yield features(arch)
