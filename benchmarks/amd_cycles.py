"""The AMD main loops in the cycle model. Every figure is modelled; none comes from a chip.

python benchmarks/amd_cycles.py [--dtype TYPE] [--size N] [ARCH ...]

First gfx950's default bf16 loop beside Triton's, and then the loops for odd strides over the aligned ones. Loops of
different tiles compare by their cycles for one multiply-add.
"""

import argparse
import itertools

import attrs
from amd_peer import compile_triton
from rich.console import Console
from rich.table import Table

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import Facts
from gemmforge.errors import Refusal
from gemmforge.explain.report import loop_cycles
from gemmforge.runtime import options
from gemmforge_amd_common.arguments import pack
from gemmforge_amd_common.cycles import TIMINGS, model
from gemmforge_amd_common.listing.chips import CHIPS

BUSY, RATIO = 0.95, 1.3  # the targets
DOUBTS = {
    "as published": {},
    "memory latency 1,250": {"memory_latency": 1250},
    "LDS latency 128": {"lds_latency": 128},
    "barriers take 32": {"barrier": 32},
}


def built(arch, dtype, layout, size, in_place=False):
    """The kernel that `matmul` builds for dense square matrices, and that call."""
    backend, problem = registry.backend(arch), options.problem(dtype, layout=layout, shape=f"{size}x{size}x{size}")
    call = problem.dense_call()
    facts = Facts.of(problem, call)

    def build(strategy):
        if in_place and "realign" in strategy.edges:
            raise Refusal("it realigns")
        return planner.build_entry(backend, problem, facts, strategy)

    return backend, planner.first_built(backend, problem, facts, {}, build), call


def name(tile):
    return "x".join(map(str, tile))


def beside_triton(size):
    def shares(assembly, threads, **more):
        timings = (attrs.evolve(TIMINGS["cdna4"], **changes) for changes in DOUBTS.values())
        loops = [model(assembly, "gfx950", threads, timing=timing, **more) for timing in timings]
        return *(f"{loop.multiplying:.1%}" for loop in loops), next(iter(loops[0].idle), "")

    table = Table(f"gfx950 bf16: the matrix unit's busy share (wanted: {BUSY:.0%})", *DOUBTS, "idle mostly for")
    for layout in ("rcr", "rrr", "crr", "ccr"):
        backend, kernel, call = built("gfx950", "bf16", layout, size)
        (entry,) = kernel.entries
        bound = entry.launches[0].bind(call | {"a": 1 << 40, "b": 2 << 40, "units": backend.target.units, "alpha": 1})
        row = shares(kernel.module.assembly, bound.launch.threads, arguments=pack(bound), workgroups=1)
        table.add_row(f"gemmforge {layout} {name(entry.strategy.tile)}", *row)
    for tile, waves, stages in itertools.product(((256, 256, 64), (256, 128, 64), (128, 128, 64)), (4, 8), (2, 3)):
        if 2 * sum(tile[:2]) * tile[2] * stages <= backend.target.shared_bytes:
            theirs = compile_triton(False, "gfx950", tile, waves, stages=stages)
            row = shares(theirs.asm["amdgcn"], 64 * waves, dynamic_lds=theirs.metadata.shared)
            table.add_row(f"Triton rcr {name(tile)}, {waves} waves, {stages} stages", *row)
    Console().print(table)


def odd_strides(arch, dtype, size):
    """Returns the worst ratios: of the defaults, and of the loops that read in place."""
    table = Table(f"{arch} {dtype}", "aligned", "busy", "odd, in place", "ratio", "its code alone", "default", "ratio")
    ratios = []
    for layout in map("".join, itertools.product("rc", repeat=3)):
        aligned, default = (built(arch, dtype, layout, each) for each in (size, size - 1))
        edges = zip("AB", default[1].entries[0].strategy.edges, strict=False)
        realigned = [matrix for matrix, edge in edges if edge == "realign"]
        in_place = built(arch, dtype, layout, size - 1, in_place=True) if realigned else default
        # The same code on aligned matrices straddles no cache lines.
        loops = [loop_cycles(*each) for each in (aligned, in_place, (*in_place[:2], aligned[2]), default)]
        base, *others = (loop["cycles"] / loop["multiply_adds"] for loop in loops)
        odd, alone, chosen = (other / base for other in others)
        ratios.append((chosen, odd))
        tiles = [name(kernel.entries[0].strategy.tile) for _, kernel, _ in (aligned, in_place)]
        how = f"realigns {' and '.join(realigned)}" if realigned else "in place"
        cells = (f"{loops[0]['multiplying']:.1%}", tiles[1], f"{odd:.2f}", f"{alone:.2f}", how, f"{chosen:.2f}")
        table.add_row(layout, tiles[0], *cells)
    Console().print(table)
    return map(max, zip(*ratios, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", nargs="*", default=list(CHIPS), metavar="ARCH")
    parser.add_argument("--dtype", default="bf16", help="of the loops for odd strides")
    parser.add_argument("--size", type=int, default=4096, help="of the aligned matrices; the odd ones are one less")
    given = parser.parse_args()
    if "gfx950" in given.archs:
        beside_triton(given.size)
    worst = {arch: odd_strides(arch, given.dtype, given.size) for arch in given.archs}
    for arch, (chosen, odd) in worst.items():
        print(f"{arch}: odd over aligned at most {chosen:.2f} by default and {odd:.2f} in place (wanted: {RATIO})")
