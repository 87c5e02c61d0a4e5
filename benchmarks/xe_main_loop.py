"""Counts the main loops of the default Xe kernels beside those that Intel's compiler makes of xe_gemm.cl.

Both sides have the same tile, threads and prefetch distance, and both are read by the same decoder. Nothing is timed.
For odd strides the planner may realign an operand in a launch of its own, which no count shows; the rows with `masks`
read both operands in place.
"""

from collections import Counter
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from xe_peers import Peer

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, UNALIGNED, Problem
from gemmforge.core.strategy import Route, Strategy
from gemmforge_intel_xe.checks.banks import conflicts
from gemmforge_intel_xe.reader.zebin import Kernel, read


class Loop(NamedTuple):
    dpas: int
    others: int
    moves: int  # of more than a scalar
    conflicts: int
    opcodes: Counter


def main_loop(kernel: Kernel) -> Loop:
    """The loop that holds the most DPAS."""
    code = kernel.instructions
    ends = ((at + min(each.jumps), at) for at, each in code.items() if each.jumps)
    loops = ([each for at, each in code.items() if start <= at <= end] for start, end in ends)
    body = max(loops, key=lambda loop: sum(each.is_dpas for each in loop))
    dpas = sum(each.is_dpas for each in body)
    moves = sum(each.opcode == "mov" and each.lanes > 1 for each in body)
    clashes = sum(conflicts(each, kernel.chip) for each in body)
    return Loop(dpas, len(body) - dpas, moves, clashes, Counter(each.opcode for each in body))


def ours(arch: str, layout: str, aligned: bool, edges: str = "auto") -> tuple[Strategy, Loop]:
    backend, problem, facts = registry.backend(arch), Problem(layout=layout), ALIGNED if aligned else UNALIGNED
    wishes = {"edges": (edges, edges, "auto")}
    built = planner.first_built(
        backend, problem, facts, wishes, lambda s: planner.build_entry(backend, problem, facts, s)
    )
    (entry,) = built.entries
    return entry.strategy, main_loop(read(built.module.binary)[entry.launches[-1].function])


def peer(arch: str, layout: str, aligned: bool, strategy: Strategy) -> Peer:
    name = "blocks" if aligned and Route.STAGED not in strategy.routes else "staged"
    (m, n, k), (down, across) = strategy.tile, strategy.waves
    tile = (m // down, n // across, k)
    return Peer(name, arch, tile, (down, across), layout[1] == "c", strategy.lookahead[0], aligned=aligned)


def theirs(arch: str, layout: str, aligned: bool, strategy: Strategy) -> Loop:
    rival = peer(arch, layout, aligned, strategy)
    rival.multiply(72, 80, 96, odd=not aligned)  # raises unless it is right
    return main_loop(rival.kernel)


def main() -> None:
    table = Table("arch", "layout", "strides", "tile", "A/B edges", "DPAS", "others", "moves", "conflicts", box=None)
    table.caption = "for one trip of one thread: gemmforge / ocloc"
    for arch in ("xe-hpc", "xe2", "xe-hpg"):
        for layout in ("rcr", "rrr"):
            for aligned, edges in ((True, "auto"), (False, "auto"), (False, "masks")):
                strategy, loop = ours(arch, layout, aligned, edges)
                counts = zip(loop[:4], theirs(arch, layout, aligned, strategy), strict=False)
                what = (
                    "aligned" if aligned else "odd",
                    "x".join(map(str, strategy.tile)),
                    "/".join(strategy.edges[:2]),
                )
                table.add_row(arch, layout, *what, *(f"{own} / {other}" for own, other in counts))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
