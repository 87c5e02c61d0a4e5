"""Counts the main loops of the default Xe kernels beside those that Intel's compiler makes of xe_gemm.cl.

Both sides have the same tile, threads, prefetch distance and unrolling, and are read by the same decoder. Nothing is
timed. For odd strides the like-for-like rows are those that read both operands in place. The default first copies them
to aligned workspace and then runs an aligned loop: its count leaves out that pass, so it gets no peer's beside it.
"""

from collections import Counter
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from xe_peers import Peer

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.problem import ALIGNED, UNALIGNED, Batching, Facts, Problem
from gemmforge.core.strategy import Route, Strategy, Wishes, parse_wishes
from gemmforge.core.types import F32
from gemmforge_intel_xe.checks.banks import conflicts
from gemmforge_intel_xe.reader.zebin import Kernel, read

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

    def counts(self, strategy: Strategy) -> list[str]:
        """For one step along k."""
        return [f"{count / steps(strategy):g}" for count in self[:4]]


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


def features(arch: str) -> list[str]:
    """DPAS and other instructions, with each of FEATURES."""
    found = (built(arch, Problem(**fields), ALIGNED, parse_wishes(wishes)) for fields, wishes in FEATURES.values())
    return [" + ".join(loop.counts(strategy)[:2]) for strategy, loop in found]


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


def main() -> None:
    columns = ("arch", "layout", "strides", "tile", "A/B edges", "DPAS", "others", "moves", "conflicts", "modelled")
    table = Table(*columns, box=None)
    table.caption = (
        "For one step of one thread: gemmforge / ocloc. * leaves out the pass that realigns, a launch of its own.\n"
        f"Modelled: the planner's estimate of the time at {Problem().shape}, with that pass, over the aligned time."
    )
    for arch in ("xe-hpc", "xe2", "xe-hpg"):
        for layout in ("rcr", "rrr"):
            for what, edges in (("aligned", "auto"), ("odd, in place", "masks"), ("odd, default", "auto")):
                aligned = what == "aligned"
                strategy, loop = ours(arch, layout, aligned, edges)
                if "realign" in strategy.edges:
                    counts = [f"{own}*" for own in loop.counts(strategy)]
                else:
                    other = theirs(arch, layout, aligned, strategy)
                    counts = list(map("{} / {}".format, loop.counts(strategy), other.counts(strategy)))
                tile, time = "x".join(map(str, strategy.tile)), 1 if aligned else modelled(arch, layout, strategy)
                table.add_row(arch, layout, what, tile, "/".join(strategy.edges[:2]), *counts, f"{time:.2f}")
    others = Table("arch", *FEATURES, box=None, caption="DPAS + other instructions in one step, for aligned rcr.")
    for arch in ("xe-hpc", "xe2", "xe-hpg"):
        others.add_row(arch, *features(arch))
    Console(width=130).print(table, others)


if __name__ == "__main__":
    main()
