"""CDNA kernels, checked and emulated: each route, depth and remainder mode, and what the fast loop must look like."""

import functools
import re

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.expr import evaluate
from gemmforge.core.problem import ALIGNED, MAX_SIZE, NOTHING, Problem, Shape
from gemmforge.core.strategy import parse_wishes
from gemmforge.core.types import BF16, F16, F32, I8, I32
from gemmforge.errors import Refusal
from gemmforge.verify import Case, Placement, Values, check
from gemmforge_amd_common.emulator import AmdEmulator

LAYOUTS = ["rcr", "rrr", "crc", "ccr", "rrc", "rcc", "crr", "ccc"]
SMALL, RELINED = "tile=64x64x64", "edges=reline/reline/bounds"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMFORGE_CACHE_DIR", str(tmp_path))


def run(arch, strategy, problem, shape, placement, **more):
    """Returns the cycles lost to LDS bank conflicts. One unit makes the workgroup take every tile."""
    device = AmdEmulator(arch, units=1, profile=True)
    case = Case(problem, shape, **more).placed(placement)
    check(case, device, functools.partial(gemmforge.matmul, strategy=strategy))
    return sum(sum(launch.conflict_cycles.values()) for launch in device.statistics)


def aligned_entry(arch, wishes=""):
    backend, problem = registry.backend(arch), Problem(c=BF16)
    build = functools.partial(planner.build_entry, backend, problem, ALIGNED)
    kernel = planner.first_built(backend, problem, ALIGNED, parse_wishes(wishes), build)
    assert backend.assembler.check(kernel.module) == []
    return kernel


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_free_of_bank_conflicts_on_gfx950(layout):
    assert run("gfx950", SMALL, Problem(layout=layout), (72, 136, 165), Placement.PADDED) == 0


@pytest.mark.parametrize("arch", ["gfx950", "gfx942", "gfx90a"])
@pytest.mark.parametrize(
    ("problem", "placement"),
    [
        (Problem(c=BF16, bias=F32, layout="rrr"), Placement.ODD),
        (Problem(F16, F16, F32, c=F16, bias=F16, layout="ccc"), Placement.LAST),
        (Problem(F16, F16, F16, c=F32, layout="crr"), Placement.PADDED),
    ],
)
def test_unaligned_rows_and_epilogues(arch, problem, placement):
    run(arch, SMALL, problem, (67, 75, 149), placement, alpha=2.0, beta=0.5)


@pytest.mark.parametrize("edges", ["predicate", "shift-pointer/shift-pointer/auto"])
def test_a_forced_edge_strategy_brings_the_route_that_it_needs(edges):
    run("gfx950", f"edges={edges}", Problem(layout="crr"), (35, 41, 70), Placement.PADDED)


def test_forced_predicates_bring_a_tile_that_their_registers_hold():
    run(
        "gfx942",
        "atom=v_mfma_i32_32x32x16_i8,edges=predicate",
        Problem(I8, I8, I32, accumulate=I32),
        (35, 41, 70),
        Placement.ODD,
    )


@pytest.mark.parametrize("arch", ["gfx950", "gfx90a"])
def test_rows_gigabytes_apart_and_rounding(arch):
    run(arch, None, Problem(c=BF16), (5, 37, 41), Placement.FAR, values=Values.RANDOM)


@pytest.mark.parametrize(
    ("arch", "wishes", "placement"),
    [
        ("gfx950", "prefetch=0,stages=1", Placement.PADDED),
        ("gfx950", "prefetch=1,stages=1", Placement.PADDED),
        ("gfx950", "prefetch=1,stages=2,resident=0", Placement.PADDED),
        ("gfx950", "prefetch=2,stages=3,remainders=halving", Placement.PADDED),
        ("gfx950", "remainders=general,routes=direct/staged", Placement.PADDED),
        ("gfx950", "remainders=known,waves=1x2,swap=no", Placement.PADDED),
        ("gfx950", "atom=v_mfma_f32_32x32x16_bf16", Placement.PADDED),
        ("gfx950", "routes=direct,edges=realign/realign/bounds", Placement.ODD),
        ("gfx950", RELINED, Placement.PADDED),
        ("gfx942", "edges=realign/realign/predicate,routes=staged", Placement.FAR),
        ("gfx942", "routes=direct", Placement.BY_4),
        ("gfx90a", "routes=direct,atom=v_mfma_f32_32x32x8bf16_1k", Placement.PADDED),
    ],
)
def test_strategies(arch, wishes, placement):
    run(arch, f"{SMALL},{wishes}", Problem(), (70, 72, 293), placement)


@pytest.mark.parametrize(
    ("shape", "a", "b", "launches"),
    [
        ((70, 72, 192), Placement.DENSE, Placement.DENSE, 1),
        ((70, 72, 200), Placement.DENSE, Placement.DENSE, 2),
        ((70, 72, 192), Placement.DENSE, Placement.WIDE, 2),
        ((70, 72, 24), Placement.DENSE, Placement.DENSE, 1),  # the copy's would be off them too
        ((2065, 8, 24), Placement.WIDE, Placement.DENSE, 1),  # past 4 GiB, in place
        ((2065, 8, 64), Placement.WIDE, Placement.DENSE, 2),  # and copied
    ],
)
def test_only_rows_off_the_cache_lines_are_copied(shape, a, b, launches):
    device, case = AmdEmulator("gfx950", profile=True), Case(Problem(), shape, a=a, b=b)
    check(case, device, functools.partial(gemmforge.matmul, strategy=f"{SMALL},{RELINED},split=1,stream=no"))
    assert len(device.statistics) == launches


@pytest.mark.parametrize(("pitches", "launches"), [((192, 192), 1), ((200, 192), 2), ((192, 200), 2)])
def test_each_stack_is_copied_or_left_by_its_own_pitch(pitches, launches):
    random, device = np.random.default_rng(0), AmdEmulator("gfx950", profile=True)
    a, b = (random.integers(-2, 3, (3, 40, pitch)).astype(np.float16)[..., :150] for pitch in pitches)
    multiply = functools.partial(gemmforge.matmul, device=device, strategy=f"{SMALL},{RELINED},split=1,stream=no")
    np.testing.assert_array_equal(multiply(a[:, None], b.swapaxes(1, 2)), a[:, None] @ b.swapaxes(1, 2))
    assert len(device.statistics) == launches
    np.testing.assert_array_equal(multiply(a[0, :1], b[0].T), a[0, :1] @ b[0].T)
    assert len(device.statistics) == launches + 1 + (pitches[1] == 200), "a single row is never copied"


def test_a_generated_kernel_that_copies_stacks_passes_other_calls_on():
    kernel = gemmforge.generate("gfx950", dtype="f16", batch=2, strategy=f"{SMALL},{RELINED}")
    assert kernel.entries[0].strategy.edges[:2] == ("reline", "reline")
    for pitch, gap in ((128, 0), (72, 0), (72, 2), (77, 0), (1 << 20, 0)):
        room = np.zeros((2, 3 * pitch + gap), np.float16)
        a = room[:, : 3 * pitch].reshape(2, 3, pitch)[..., :72]
        a[...] = np.random.default_rng(0).integers(-2, 3, a.shape)
        b = np.tile(a, (1, 8, 1)).swapaxes(1, 2)
        np.testing.assert_array_equal(kernel(a, b, device="emulator:gfx950"), a @ b)


@pytest.mark.parametrize(
    ("shape", "edge"),
    [
        ((8192, 8192, 8176), "reline"),
        ((8192,) * 3, "bounds"),
        ((512, 512, 8176), "bounds"),
        ((4096, 4096, 1000), "bounds"),  # where the copy would only break even
    ],
)
def test_the_planner_copies_such_rows_for_large_products(shape, edge):
    ranking = planner.rank(registry.backend("gfx950"), Problem(shape=Shape(*shape)), ALIGNED)
    assert ranking.strategies[ranking.seconds.argmin()].edges[:2] == (edge, edge)


@pytest.mark.parametrize(("tile", "layout"), [("320x320x64", "rcr"), ("320x288x64", "crr")])
def test_the_largest_tiles_fit_double_buffered_with_a_tail(tile, layout):
    wishes = f"tile={tile},stages=2,prefetch=2"
    assert run("gfx950", wishes, Problem(layout=layout), (328, 40, 165), Placement.PADDED) == 0


def test_the_default_main_loop_keeps_its_budget():
    assembly = aligned_entry("gfx950").module.assembly
    text = re.search(r"; main loop\n(.*?s_cbranch_scc1)", assembly, re.DOTALL)[1]
    names = [line.split()[0] for line in text.splitlines()]
    assert names.count("v_mfma_f32_16x16x32_bf16") == 128
    assert (names.count("ds_read_b128"), text.count(" lds\n")) == (32, 16)
    assert len(names) - 128 - 32 - 16 <= 49
    assert "vmcnt(0)" not in text
    assert set(re.findall(r"buffer_store\w+", assembly)) == {"buffer_store_dwordx4"}


def test_steps_of_the_tail_past_the_end_are_skipped():
    def executed(k):
        device, case = AmdEmulator("gfx950", profile=True), Case(Problem(), (64, 64, k)).placed(Placement.PADDED)
        check(case, device, functools.partial(gemmforge.matmul, strategy=f"{SMALL},prefetch=1"))
        return sum(device.statistics[0].executed.values())

    assert executed(64) < executed(65) == executed(96) < executed(97)


@pytest.mark.parametrize(
    ("wishes", "reason"),
    [
        ("tile=256x256x64,stages=3", "196608 bytes of LDS"),
        ("tile=256x256x64,waves=1x1", "accumulators take 1024"),
        ("tile=384x320x32,subtile=0x0", "runs out of"),
        ("cluster=2x1", "no clusters"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_reason(wishes, reason):
    with pytest.raises(Refusal, match=reason):
        aligned_entry("gfx950", wishes)


@pytest.mark.parametrize("dtype", ["f64", "c64", "c128"])
def test_elements_wider_than_a_load_into_lds_are_refused_that_route(dtype):
    with pytest.raises(Refusal, match=f"less than one {dtype}"):
        gemmforge.generate("gfx90a", dtype=dtype, strategy="routes=direct/direct")


@pytest.mark.parametrize("facts", [ALIGNED, NOTHING])
def test_the_longest_matrices_fit_one_launch(facts):
    backend, problem = registry.backend("gfx950"), Problem(shape=Shape(MAX_SIZE, 8, 8))
    write = functools.partial(planner.write, backend, problem, facts)
    entry, (program,) = planner.first_built(backend, problem, facts, {}, write)
    threads = 64 * entry.strategy.waves[0] * entry.strategy.waves[1]
    assert evaluate(program.grid, problem.dense_call() | {"units": backend.target.units}) * threads < 2**32


def test_assembling_leaves_a_function_as_it_was():
    backend, problem = registry.backend("gfx942"), Problem()
    strategy = next(iter(planner.rank(backend, problem, ALIGNED, parse_wishes(SMALL)))).strategy
    _, (program,) = planner.write(backend, problem, ALIGNED, strategy)
    function = backend.allocate(backend.select(attrs.evolve(program, name="twice")))
    first, second = (backend.assembler.assemble([function]) for _ in range(2))
    assert first == second and first.binary.startswith(b"\x7fELF")
