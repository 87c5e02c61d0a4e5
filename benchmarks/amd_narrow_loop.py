"""gfx950's MXFP4, MXFP8 and fp8 main loops beside Triton's best configuration: counted, and modelled. No chip ran them.

python benchmarks/amd_narrow_loop.py

Both read the same plain layout, rcr with a row's scales side by side. Triton's best is the configuration with the
fewest ALU instructions of those that fit LDS and do not spill. Its kernels serve only multiples of the tile's depth
and aligned scales; ours serve any. Ours are shown as planned, which regroups the scales in a launch before the loop,
and with `edges=bounds`, which reads them in place as Triton does.

Then the modelled loops of block-scaled fp8 and of 4-bit weights, on four chips.
"""

import functools
import itertools

import triton
import triton.language as tl
from amd_census import UNIT, census
from rich.console import Console
from rich.table import Table

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, Problem, Shape
from gemmforge.core.scaling import MX_SCALING, Scaling, implied
from gemmforge.core.strategy import parse_wishes
from gemmforge.core.types import BF16, E2M1, E4M3, E4M3FNUZ, F16, F32, U4, U8, dtype
from gemmforge_amd_common.arguments import pack
from gemmforge_amd_common.cycles import model

ARCH, SHAPE = "gfx950", Shape(4096, 4096, 8192)
TILES = ((256, 256, 128), (256, 256, 64), (256, 128, 128), (128, 128, 128), (128, 128, 256))  # the depth is in bytes
COUNTS = ("matrix", "memory", "vector ALU", "scalar ALU", "all ALU", "spill instructions")


@triton.jit
def gemm(a, sa, b, sb, d, m, n, k, lda, ldb, lds, TILE: tl.constexpr, CODES: tl.constexpr, SCALED: tl.constexpr):
    """TILE's depth and the leading dimensions are in bytes."""
    DEPTH: tl.constexpr = TILE[2] * (2 if CODES == "e2m1" else 1)
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    depths, blocks = tl.arange(0, TILE[2]), tl.arange(0, DEPTH // 32)
    in_a, in_b = (rows % m)[:, None] * lda + depths[None, :], (columns % n)[None, :] * ldb + depths[:, None]
    in_sa, in_sb = (rows % m)[:, None] * lds + blocks[None, :], (columns % n)[:, None] * lds + blocks[None, :]
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for _ in range(0, k, DEPTH):
        x, y = tl.load(a + in_a), tl.load(b + in_b)
        if SCALED:
            total = tl.dot_scaled(x, tl.load(sa + in_sa), CODES, y, tl.load(sb + in_sb), CODES, total)
        else:
            total = tl.dot(x, y, total)
        a += TILE[2]
        b += TILE[2]
        sa += DEPTH // 32
        sb += DEPTH // 32
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16), inside)


def column(assembly, tile, threads, **more):
    own = assembly[assembly.index(f"\n{more['kernel']}:") :] if "kernel" in more else assembly
    counts, loop = census(own, tile), model(assembly, ARCH, threads, **more)
    modelled = {"matrix unit busy, %": 100 * loop.multiplying, "bank conflict cycles": loop.conflict_cycles}
    return {name: counts[name] for name in COUNTS} | modelled


def theirs(name):
    codes, scaled = dtype(name).name, bool(implied(name))
    element = "*u8" if codes == "e2m1" else "*fp8e4nv"
    signature = {"a": element, "sa": "*u8", "b": element, "sb": "*u8", "d": "*bf16"}
    signature |= dict.fromkeys(("m", "n", "k", "lda", "ldb", "lds"), "i32")
    hints = {(i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (i < 5) for i in range(len(signature))}
    for tile, waves, side in itertools.product(TILES, (4, 8), (16, 32)):
        constants = {"TILE": tile, "CODES": codes, "SCALED": scaled}
        source = triton.compiler.ASTSource(gemm, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
        options = {"num_warps": waves, "num_stages": 2, "matrix_instr_nonkdim": side}
        kernel = triton.compile(source, triton.backends.compiler.GPUTarget("hip", ARCH, 64), options)
        assembly, lds = kernel.asm["amdgcn"], kernel.metadata.shared
        counts = census(assembly, tile)
        if lds <= registry.target(ARCH).shared_bytes and not counts["spill instructions"]:
            title = f"Triton {tile[0]}x{tile[1]}x{dtype(name).elements(tile[2])}, {waves} waves, {side}x{side}"
            yield counts["all ALU"], title, functools.partial(column, assembly, tile, 64 * waves, dynamic_lds=lds)


def built(arch, problem, wishes=""):
    """The kernel, its strategy, and the model's options for its GEMM on dense arrays."""
    backend = registry.backend(arch)
    build = functools.partial(planner.build_entry, backend, problem, ALIGNED)
    kernel = planner.first_built(backend, problem, ALIGNED, parse_wishes(wishes), build)
    (entry,), arrays = kernel.entries, ["a", "b", "workspace"]
    call = problem.dense_call() | {"units": backend.target.units, "alpha": 1}
    for name, rows, scaling in zip("ab", problem.shape, problem.scaling, strict=False):
        for part in scaling.parts if scaling else ():
            arrays.append(f"{name}_{part}")
            call[f"ld{name}_{part}"] = scaling.extents(rows, problem.shape.k)[scaling.layout == "r"]
    call |= {array: number << 40 for number, array in enumerate(arrays, 1)}
    launch = next(each for each in entry.launches if each.function.endswith("aligned"))
    options = {"kernel": launch.function, "arguments": pack(launch.bind(call)), "workgroups": 1}
    return kernel.module.assembly, entry.strategy, launch.threads, options


def ours(name, wishes=""):
    problem = Problem(dtype(name), dtype(name), BF16, shape=SHAPE, scaling=(implied(name),) * 2)
    assembly, strategy, threads, options = built(ARCH, problem, wishes)
    title = f"gemmforge {'x'.join(map(str, strategy.tile))}, {strategy.edges[0]}"
    return title, column(assembly, strategy.tile, threads, **options)


def others():
    """Block-scaled fp8 as DeepSeek has it, and 4-bit weights against 16 rows."""
    blocks = (Scaling((1, 128), F32), Scaling((128, 128), F32))
    weights = {f"{each} × u4": (each, U4, Scaling((1, 128), each, U8, "c")) for each in (F16, BF16)}
    weights["bf16 × mxfp4"] = (BF16, E2M1, MX_SCALING)
    table = Table("", "block fp8: busy", "by the core's promotion", *(f"{each}: of memory's rate" for each in weights))
    for arch, codes in (("gfx950", E4M3), ("gfx942", E4M3FNUZ), ("gfx1201", E4M3), ("gfx1250", E4M3)):

        def loop(problem, way, arch=arch):
            assembly, _, threads, options = built(arch, problem, f"scales={way}/plain")
            return model(assembly, arch, threads, **options)

        problem, target = Problem(codes, codes, shape=SHAPE, scaling=blocks), registry.target(arch)
        shares = [loop(problem, f"{way}/{way}").multiplying for way in ("operand", "promotion")]
        for a, b, scaling in weights.values():
            rate = loop(Problem(a, b, shape=Shape(16, 16384, 8192), scaling=(None, scaling)), "plain/operand").rate
            shares.append(rate / 16 / b.packing * target.units / target.costs.memory)
        table.add_row(arch, *(f"{share:.0%}" for share in shares))
    Console().print(table)


if __name__ == "__main__":
    for name in ("mxfp4", "mxfp8", "e4m3"):
        columns = dict([ours(name), ours(name, "edges=bounds")])
        _, best, measure = min(theirs(name), key=lambda each: each[0])
        peer = measure()
        table = Table(f"{name}, for {UNIT} multiply-adds", *columns, best)
        for row in peer:
            table.add_row(row, *(f"{each[row]:.4g}" for each in (*columns.values(), peer)))
        table.add_row("ALU over Triton's", *(f"{each['all ALU'] / peer['all ALU']:.2f}" for each in columns.values()))
        Console().print(table)
    print("wanted: at most 0.5 of Triton's ALU instructions, and a matrix unit that is 90% busy")
    others()
