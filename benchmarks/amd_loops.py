"""The main loops on each AMD target beside Triton's: counted in the assembly, and modelled. No chip ran them.

No chip says which of Triton's configurations is fastest. Of those that fit LDS and do not spill, counts are beside the
one with the fewest ALU instructions, and modelled rates beside the fastest. Its aligned kernels serve only multiples of
the tile's depth, and ours any k. A loop's *busy* share is its multiply-adds a cycle over the peak of our instruction.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import amd_census
import attrs
from amd_census import census, dual_issued
from rows import Row

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import Facts
from gemmforge.core.strategy import Strategy, parse_wishes
from gemmforge.errors import Refusal
from gemmforge.explain.report import loop_cycles
from gemmforge.runtime import cache, dense, options
from gemmforge_amd_common import cycles

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
SIZES = {"aligned": 4096, "ragged": 4080, "odd": 4095}  # Triton still knows that 16 divides the second
BLOCKS = "1x128,128x128"
NARROW = {  # types and scales
    "gfx942": (("e4m3fnuz", None), ("e4m3fnuz", BLOCKS)),
    "gfx950": (("e4m3", None), ("e4m3", BLOCKS), ("mxfp8", None), ("mxfp6", None), ("mxfp4", None)),
    "gfx1201": (("e4m3", None), ("e4m3", BLOCKS)),
    "gfx1250": (("e4m3", None), ("e4m3", BLOCKS), ("mxfp8", None), ("mxfp6", None), ("mxfp4", None)),
}
# Triton's. Unaligned rows cost it a register an element, so they need small tiles. Narrow ones' depth is in bytes.
TILES = ((128, 128, 64), (256, 128, 64), (256, 256, 32), (256, 256, 64), (256, 256, 128))
ODD_TILES = ((128, 128, 32), (128, 128, 64), (256, 128, 32))
NARROW_TILES = ((256, 256, 128), (256, 256, 64), (256, 128, 128), (128, 128, 128), (128, 128, 256))
CODES = {"e4m3": "*fp8e4nv", "e4m3fnuz": "*fp8e4b8", "e2m1": "*u8"}


class Loop(NamedTuple):
    name: str
    counts: dict[str, float]
    rate: float  # modelled multiply-adds a cycle on one compute unit
    busy: float
    conflicts: float
    strategy: Strategy | None = None


def copies(strategy: Strategy) -> bool:
    """Whether a launch before the loop copies operands or scales."""
    return any(edge.startswith(("realign", "regroup", "reline")) for edge in strategy.edges)


def built(arch, problem, wishes="", in_place=False):
    """The kernel that `matmul` builds for dense matrices."""
    backend, facts = registry.backend(arch), Facts.of(problem, dense.dense_call(problem))

    def build(strategy):
        if in_place and copies(strategy):
            raise Refusal("it copies first")
        return planner.build_entry(backend, problem, facts, strategy)

    return planner.first_built(backend, problem, facts, parse_wishes(wishes), build)


@functools.cache
def ours(arch, dtype="bf16", scales=None, layout="rcr", size=4096, wishes="", in_place=False) -> Loop:
    problem = options.problem(dtype, layout=layout, shape=(size,) * 3, scales=scales)
    if in_place and not copies((default := ours(arch, dtype, scales, layout, size, wishes)).strategy):
        return default
    kernel = built(arch, problem, wishes, in_place)
    (entry,), assembly = kernel.entries, kernel.module.assembly
    function = next(each.function for each in entry.launches if each.function.endswith(entry.name))
    counts = census(assembly[assembly.index(f"\n{function}:") :], entry.strategy.tile)
    loop, name = loop_cycles(registry.backend(arch), kernel, {}), "×".join(map(str, entry.strategy.tile))
    rate = loop["multiply_adds"] / loop["cycles"]
    return Loop(name, counts, rate, 100 * loop["multiplying"], loop["conflict_cycles"], entry.strategy)


def peer(arch, function, tile, waves, **more) -> Loop | None:
    """None if it spills or does not fit. What is found is kept in gemmforge's cache."""
    import triton
    import triton_gemms

    sources = (triton_gemms.__file__, amd_census.__file__, *sorted(Path(cycles.__file__).parent.glob("*.py")))
    digest = cache.digest(b"".join(Path(each).read_bytes() for each in sources))
    key, target = repr((triton.__version__, digest, arch, function, tile, waves, more)), registry.target(arch)
    if (found := cache.read(key)) is None:
        kernel, found = triton_gemms.compiled(arch, tile, waves, getattr(triton_gemms, function), **more), []
        assembly, lds = kernel.asm["amdgcn"], kernel.metadata.shared
        if lds <= target.shared_bytes and not (counts := census(assembly, tile))["spill instructions"]:
            arguments = triton_gemms.arguments(kernel, SIZES["odd" if more.get("odd") else "aligned"])
            loop = cycles.model(assembly, arch, waves * target.atoms[0].lanes, dynamic_lds=lds, arguments=arguments)
            found = [counts, loop.rate, 100 * loop.multiplying, loop.conflict_cycles]
        cache.write(key, found)
    return Loop(f"Triton {'×'.join(map(str, tile))}", *found) if found else None


def filling(arch, tiles, least=128) -> Iterator[tuple[tuple[int, int, int], int]]:
    """Tiles with numbers of waves that leave each lane a fair number of sums."""
    target = registry.target(arch)
    for tile, waves in itertools.product(tiles, (4, 8, 16)):
        if least <= tile[0] * tile[1] // (waves * target.atoms[0].lanes) < target.registers:
            yield tile, waves


def plain_peers(arch, layout, fit) -> list[Loop]:
    target, odd, found = registry.target(arch), fit == "odd", []
    for tile, waves in filling(arch, ODD_TILES, 64) if odd else filling(arch, TILES):
        room = target.shared_bytes // (2 * sum(tile[:2]) * tile[2])
        functions = ("gemm", "tensor_gemm") if arch == "gfx1250" else ("gemm",)
        for function, stages in itertools.product(functions * bool(room), (2, 3) if room > 2 and not odd else (2,)):
            more = {"LAYOUT": layout, "MASK_K": fit != "aligned" and function == "gemm"}
            found.append(peer(arch, function, tile, waves, stages=stages, odd=odd, **more))
    return list(filter(None, found))


def narrow_peers(arch, dtype, scales) -> list[Loop]:
    codes, found = options.operand_types(dtype)[0].name, []
    types = dict.fromkeys("ab", CODES.get(codes)) | dict.fromkeys(("sa", "sb"), "*fp32" if scales else "*u8")
    more = {} if scales else {"CODES": codes, "MX": dtype.startswith("mx")}
    tiles = [tile for tile in NARROW_TILES if codes in CODES and (tile[2] == 128 or not scales)]
    for (tile, waves), side in itertools.product(filling(arch, tiles, 32), (16, 32)[: 1 + arch.startswith("gfx9")]):
        found.append(peer(arch, "block_gemm" if scales else "narrow_gemm", tile, waves, side=side, types=types, **more))
    return list(filter(None, found))


def busy(what: str, loop: Loop, peers: list[Loop]) -> Row:
    what = f"{what}, modelled: matrix unit busy" + ", after a launch that copies" * copies(loop.strategy)
    if not peers:
        return Row(what, loop.busy, 100, "the peak", "%", True)
    best = max(peers, key=lambda each: each.rate)
    return Row(what, loop.busy, loop.busy * best.rate / loop.rate, best.name, "%", True)


def counted(what: str, loop: Loop, peers: list[Loop], wanted: dict[str, float]) -> Iterator[Row]:
    best = min(peers, key=lambda each: each.counts["all ALU"])
    for name, ratio in wanted.items():
        yield Row(f"{what}, counted: {name}", loop.counts[name], best.counts[name], best.name, wanted=ratio)


def faults(what: str, loops: list[Loop], kinds=("spill instructions",)) -> Row:
    total = sum(loop.conflicts + sum(loop.counts[kind] for kind in kinds) for loop in loops)
    return Row(f"{what}, counted: bank conflicts, {', '.join(kinds)}", total, 0, "the aim", wanted=1)


def plain(arch: str) -> Iterator[Row]:
    loop, what = ours(arch), f"{arch} bf16"
    wanted = {"all ALU": 2, "neither matrix nor memory": 2 * (arch == "gfx950"), "LDS KiB": 1}
    yield from counted(what, loop, plain_peers(arch, "rcr", "aligned"), wanted)
    yield faults(what, [loop], ("spill instructions", "waits for all global loads"))
    for layout, fit in (("rcr", "aligned"), ("rrr", "aligned"), ("rcr", "ragged"), ("rcr", "odd"), ("rrr", "odd")):
        own = ours(arch, "bf16", None, layout, SIZES[fit], "", True)
        yield busy(f"{what} `{layout}` {fit}", own, plain_peers(arch, layout, fit))
    yield from (odd_strides(arch, size) for size in (4096, 2048, 1024))


def odd_strides(arch: str, size: int) -> Row:
    layouts = map("".join, itertools.product("rc", repeat=3))
    pairs = {each: [ours(arch, "bf16", None, each, side, "") for side in (size - 1, size)] for each in layouts}
    layout, (odd, aligned) = min(pairs.items(), key=lambda each: each[1][0].rate / each[1][1].rate)
    title = f"{arch} bf16, modelled: odd strides at {size - 1}³ in the worst layout, `{layout}`"
    return Row(title, odd.busy, odd.busy * aligned.rate / odd.rate, "our aligned loop", "%", True, wanted=1 / 1.3)


def narrow(arch: str) -> Iterator[Row]:
    for dtype, scales in NARROW.get(arch, ()):
        loop, peers = ours(arch, dtype, scales), narrow_peers(arch, dtype, scales)
        what, promised = f"{arch} {dtype}" + " with block scales" * bool(scales), arch == "gfx950" and not scales
        yield from counted(what, loop, peers, {"all ALU": 2 * promised}) if peers else ()
        yield busy(what, loop, peers)
        if copies(loop.strategy):
            edge = "tensor-codes" if arch == "gfx1250" else "bounds"
            other = ours(arch, dtype, scales, wishes=f"scales=operand/operand/plain,edges={edge}/{edge}/bounds")
            yield busy(f"{what}, scales in place", other, peers)
        if promised and peers:
            yield Row(f"{what}, modelled: matrix unit busy", loop.busy, 90, "the aim", "%", True, wanted=1)
    if arch in NARROW:
        loops = [ours(arch, dtype, scales) for dtype, scales in NARROW[arch] if dtype != "mxfp6"]
        yield faults(f"{arch} narrow types but MXFP6", loops)


def late_memory(latency: int = 1250) -> float:
    """What gfx950's bf16 figure rests on."""
    usual = cycles.TIMINGS["cdna4"]
    cycles.TIMINGS["cdna4"] = attrs.evolve(usual, memory_latency=latency)
    try:
        return ours.__wrapped__("gfx950").busy
    finally:
        cycles.TIMINGS["cdna4"] = usual


def rows(seed: int) -> Iterator[Row]:
    """A loop does not depend on the sizes, so none is drawn."""
    for arch in ARCHS:
        yield from plain(arch)
        yield from narrow(arch)
    yield Row("gfx950 bf16, modelled: matrix unit busy", ours("gfx950").busy, 95, "the aim", "%", True, wanted=1)
    yield Row("the same, if memory's latency is 1,250 cycles and not 1,000", late_memory(), unit="%")
    share = 100 * dual_issued(built("gfx1100", options.problem("f32")).module.assembly)
    yield Row("gfx1100 f32, counted: FMAs that are dual-issued", share, 90, "the aim", "%", True, wanted=1)
