"""f32, tf32 and f64 on the emulated H100."""

import functools
import itertools
import re

import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.layout import conflict_degree
from gemmforge.core.problem import ALIGNED, UNALIGNED, Problem
from gemmforge.core.strategy import parse_wishes
from gemmforge.core.types import BF16, F16, F32, F64, TF32
from gemmforge.verify import Case, Placement, Values, check
from gemmforge_nvidia_hopper.emulator import EmulatedHopper, access

PADDED, ODD = Placement.PADDED, Placement.ODD
TILES = {F32: "32x32x16", F64: "64x32x16", TF32: "64x64x32"}
LAYOUTS = ["".join(letters) for letters in itertools.product("rc", repeat=3)]


def problem(dtype, layout, d=None):
    d = d or dtype.stored
    return Problem(dtype, dtype, d, d, d, dtype.stored, layout)


def run(case, strategy):
    strategy = f"tile={TILES[case.problem.a]},cluster=1x1,{strategy}"
    return check(case, EmulatedHopper(), functools.partial(gemmforge.matmul, strategy=strategy)).error


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", TILES)
def test_every_layout_with_c_and_bias(dtype, layout):
    aligned = layout.count("c") % 2
    shape = (68, 36, 41) if aligned else (67, 35, 41)
    case = Case(problem(dtype, layout), shape, c=None, values=Values.POISONED, alpha=2.0, beta=-3.0)
    assert run(case.placed(PADDED if aligned else ODD), "split=1") == 0


@pytest.mark.parametrize("m", [9, 17, 41])
@pytest.mark.parametrize(
    ("dtype", "layout", "edge"), [(TF32, "ccc", "realign"), (TF32, "ccr", "shift"), (BF16, "rcr", "shift")]
)
def test_a_warp_stores_the_rows_that_it_was_dealt_however_few_there_are(dtype, layout, edge, m):
    strategy = f"tile=64x8x32,swap=no,split=1,cluster=1x1,edges={edge}/realign/predicate"
    case = Case(Problem(dtype, dtype, d=F32, layout=layout), (m, 5, 57)).placed(ODD)
    assert check(case, EmulatedHopper(), functools.partial(gemmforge.matmul, strategy=strategy)).error == 0


@pytest.mark.parametrize(
    ("dtype", "layout", "d", "strategy"),
    [
        (F32, "rcr", BF16, "edges=shift/transpose/auto,split=1"),
        (F32, "rrr", F64, "edges=interleave/realign/auto,split=1"),
        (F32, "ccr", F32, "split=3,resident=0"),  # a part of K without steps skips the loop
        (F64, "crc", F16, "edges=shift/shift/auto,split=1,atom=mma.m16n8k4.f64"),
        (F64, "rcr", F32, "split=2,atom=mma.m16n8k16.f64"),
        (TF32, "crr", BF16, "edges=shift/transpose/auto,split=1,swap=no"),
        (TF32, "rrr", F32, "edges=interleave/shift/auto,split=1,swap=yes"),
    ],
)
def test_forced_strategies_on_unaligned_rows(dtype, layout, d, strategy):
    assert run(Case(problem(dtype, layout, d), (67, 35, 21), values=Values.RANDOM).placed(ODD), strategy) <= 1


@pytest.mark.parametrize(
    ("kind", "named", "wanted"),
    [(np.float32, None, 1 + 2.0**-23), (np.float32, "tf32", 1), (np.float64, None, 1 + 2.0**-52)],
)
def test_the_last_bit_counts_unless_tf32_is_named(kind, named, wanted):
    a = np.full((4, 4), 1 + np.finfo(kind).eps, kind)
    assert (gemmforge.matmul(a, np.eye(4, dtype=kind), dtype=named, device="emulator:sm90") == wanted).all()


@pytest.mark.parametrize("layout", ["rcr", "crr"])
@pytest.mark.parametrize("dtype", TILES)
def test_reads_of_shared_memory_meet_in_no_bank(dtype, layout, monkeypatch):
    degrees, read = [], access._read_shared

    def watched(warps, lanes, addresses, width):
        phases = np.arange(len(lanes)).reshape(-1, 128 // width)
        degrees.append(conflict_degree(addresses.astype(int), width, 32, phases))
        return read(warps, lanes, addresses, width)

    monkeypatch.setattr(access, "_read_shared", watched)
    edges = {F32: "rows/rows/auto", F64: "tma/tma/auto", TF32: "tma/auto/tma,routes=direct/shared"}[dtype]
    case = Case(problem(dtype, layout), (64, 64, 32)).placed(PADDED)
    assert run(case, f"tile=64x64x32,swap=no,split=1,edges={edges}") == 0
    assert set(degrees) == {1}


def test_copies_in_the_workspace_are_read_as_aligned_rows():
    backend, wishes = registry.backend("sm90"), parse_wishes("tile=64x64x32,edges=transpose/realign/auto")
    strategy = planner.rank(backend, problem(F32, "rrr"), UNALIGNED, wishes).candidates[0].strategy
    entry, _ = planner.write(backend, problem(F32, "rrr"), UNALIGNED, strategy)
    assert {"A edges: transpose then rows", "B edges: realign then rows"} <= set(entry.decisions)


@pytest.mark.parametrize(("dtype", "tile", "opcode"), [(F32, "128x256x16", "fma"), (F64, "128x128x16", "mma")])
def test_a_whole_step_of_a_large_tile_only_reads_and_multiplies(dtype, tile, opcode):
    backend, large = registry.backend("sm90"), problem(dtype, "rrr")
    build = functools.partial(planner.build_entry, backend, large, ALIGNED)
    kernel = planner.first_built(backend, large, ALIGNED, parse_wishes(f"tile={tile},split=1"), build)
    step = max(re.split(r"bra\.uni|:\n", kernel.module.assembly), key=lambda block: block.count(f" {opcode}."))
    assert set(re.findall(r"^    (\w+)\.", step, re.MULTILINE)) == {"ld", opcode}


def test_shifted_tf32_into_a_transposed_16_bit_result():
    case = Case(Problem(TF32, TF32, F16, layout="rcc"), (65, 17, 53), Placement.BY_4, Placement.BY_4, ODD)
    assert run(case, "swap=no,split=1,edges=shift/realign/shift") == 0


@pytest.mark.parametrize("dtype", [F32, F64])
def test_lanes_finish_reading_a_slot_before_they_release_it(dtype):
    """On an H100, TMA overwrote a slot ahead of reads that only the barrier's own ordering covered."""
    text = gemmforge.kernel_for(*np.ones((2, 64, 64), dtype.numpy), device="emulator:sm90").assembly
    consumers = text[text.index("// consumers") :]
    release = re.search(r"mbarrier\.arrive\.shared", consumers).start()
    assert consumers.rindex("ld.", 0, release) < consumers.rindex("fence.proxy.async", 0, release)
