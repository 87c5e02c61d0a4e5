"""Wave32 kernels, checked and emulated: routes, strategies, what the fast loops must look like, and each hazard."""

import functools
import itertools
import re

import attrs
import numpy as np
import pytest
from amd_census import census, dual_issued, main_loop

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, Problem
from gemmforge.core.strategy import parse_wishes
from gemmforge.core.types import BF16, C64, F16, F32, I8, I32, U8
from gemmforge.errors import Refusal
from gemmforge.verify import Case, Placement, Values, check
from gemmforge_amd_common.emulator import AmdEmulator
from gemmforge_conformance.plugin import Selection

SMALL = "tile=64x64x32"
SIBLINGS = ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1200"]


def run(arch, strategy, problem, shape, placement=Placement.PADDED, **more):
    """Returns the cycles lost to LDS bank conflicts."""
    device = AmdEmulator(arch, units=1, profile=True)
    case = Case(problem, shape, **more).placed(placement)
    check(case, device, functools.partial(gemmforge.matmul, strategy=strategy))
    return sum(sum(launch.conflict_cycles.values()) for launch in device.statistics)


@functools.cache
def aligned_entry(arch, wishes="", problem=Problem()):  # noqa: B008
    backend = registry.backend(arch)
    build = functools.partial(planner.build_entry, backend, problem, ALIGNED)
    kernel = planner.first_built(backend, problem, ALIGNED, parse_wishes(wishes), build)
    assert backend.assembler.check(kernel.module) == []
    return kernel


@pytest.mark.parametrize("arch", SIBLINGS)
def test_siblings_multiply_and_pass_their_own_checkers(arch):
    aligned_entry(arch, SMALL)
    assert run(arch, SMALL, Problem(), (72, 136, 165)) == 0


def test_only_the_full_suite_emulates_siblings_unasked():
    def archs(**options):
        return {device.arch for device in Selection(**options).open()}

    assert archs(full=True) - archs() == set(SIBLINGS)
    assert archs(devices=("emulator:gfx1103",)) == {"gfx1103"}


@pytest.mark.parametrize("layout", ["rrr", "crc"])
def test_tensor_loads_take_odd_rows_without_bank_conflicts(layout):
    problem = Problem(F16, F16, F32, c=F16, bias=BF16, layout=layout)
    assert run("gfx1250", "tile=64x64x64", problem, (67, 75, 597), Placement.LAST, beta=0.5) == 0


@pytest.mark.parametrize(
    ("arch", "wishes"),
    [
        ("gfx1100", f"{SMALL},unroll=4,resident=1"),
        ("gfx1151", f"{SMALL},unroll=0,swap=no"),
        ("gfx1201", f"{SMALL},stages=3,prefetch=2,remainders=general"),
        ("gfx1250", "tile=64x64x96"),
        ("gfx1250", f"{SMALL},routes=staged/direct,lookahead=2/4"),
    ],
)
def test_strategies(arch, wishes):
    run(arch, wishes, Problem(), (70, 72, 357))


def test_a_tile_fills_all_four_banks_of_registers():
    kernel = aligned_entry("gfx1250", "tile=384x256x64")
    assert [each["vgprs"] for each in kernel.module.resources.values()] == [1024]
    check(Case(Problem(), (392, 40, 549)).placed(Placement.PADDED), AmdEmulator("gfx1250"), gemmforge.Kernel(kernel))


@pytest.mark.parametrize(
    ("arch", "alu", "lds"),
    [
        ("gfx90a", 16, 64),
        ("gfx942", 10, 64),
        ("gfx950", 42, 48),
        ("gfx1100", 20, 152),
        ("gfx1151", 20, 144),
        ("gfx1201", 20, 80),
        ("gfx1250", 29.75, 48),
    ],
)
def test_the_default_main_loop_keeps_its_budget(arch, alu, lds):
    """Half the ALU instructions of Triton 3.9's best loop, and its LDS traffic: on gfx1100, with the same tile."""
    kernel = aligned_entry(arch)
    counts = census(kernel.module.assembly, kernel.entries[0].strategy.tile)
    assert counts["all ALU"] <= alu and counts["LDS KiB"] <= lds


def test_taller_waves_read_less_from_lds():
    kernel = aligned_entry("gfx1100", "tile=320x128x32,waves=4x2")
    assert census(kernel.module.assembly, (320, 128, 32))["LDS KiB"] < 144
    check(Case(Problem(), (328, 40, 165)).placed(Placement.PADDED), AmdEmulator("gfx1100"), gemmforge.Kernel(kernel))


def test_gfx1250_is_fed_by_tensor_loads_and_prefetches():
    names = {line.split()[0] for line in main_loop(aligned_entry("gfx1250").module.assembly)}
    assert {name for name in names if re.match("buffer|global|tensor", name)} == {
        "tensor_load_to_lds",
        "global_prefetch_b8",
    }


def test_neighbouring_wmmas_share_a_factor_within_each_step_of_k():
    loop = main_loop(aligned_entry("gfx1201").module.assembly)
    factors = [set(line.split(", ")[1:3]) for line in loop if line.startswith("v_wmma")]
    steps = [factors[first : first + 16] for first in range(0, len(factors), 16)]
    assert steps and all(one & other for step in steps for one, other in itertools.pairwise(step))


def test_the_f32_loop_is_dual_issued_from_four_banks():
    assembly = aligned_entry("gfx1100", problem=Problem(F32, F32, F32)).module.assembly
    assert dual_issued(assembly) >= 0.9
    pairs = [re.findall(r", v(\d+)", line) for line in main_loop(assembly, "v_dual") if "::" in line]
    assert pairs and all({int(factor) % 4 for factor in pair} == {0, 1, 2, 3} for pair in pairs)


def test_dual_issue_adds_each_sum_in_order():
    """So a result has the same bits wherever its row and column fall in a tile."""
    a, b = (np.random.default_rng(seed).standard_normal((67, 67), np.float32) for seed in (0, 1))
    multiply = functools.partial(gemmforge.matmul, device="emulator:gfx1100", strategy="tile=64x64x16")
    np.testing.assert_array_equal(multiply(a[1:], b[:, 1:]), multiply(a, b)[1:, 1:])


def test_complex_products_are_dual_issued_too():
    problem = Problem(C64, C64, C64, accumulate=C64, conjugate="b")
    run("gfx1201", "tile=64x64x8", problem, (67, 35, 29), values=Values.RANDOM)


def test_gfx1250_transposes_bytes_as_it_reads_them():
    problem = Problem(I8, U8, I32, accumulate=I32, layout="crr")
    kernel = aligned_entry("gfx1250", "tile=64x64x128", problem)
    assert "ds_load_tr8_b64" in kernel.module.assembly
    check(Case(problem, (80, 48, 421)).placed(Placement.PADDED), AmdEmulator("gfx1250"), gemmforge.Kernel(kernel))


@pytest.mark.parametrize(
    ("arch", "dropped", "finding"),
    [
        ("gfx1201", r"s_wait_alu 0xfffe", "sa_sdst"),
        ("gfx1201", r"s_wait_alu 0xf1ff", "va_sdst"),
        ("gfx1250", r"s_wait_xcnt 0", "replayed"),
        ("gfx1100", r"\.amdhsa_user_sgpr_count \d+", "erratum"),
    ],
)
def test_each_hazard_is_covered_because_it_must_be(arch, dropped, finding):
    module = aligned_entry(arch).module
    findings = registry.backend(arch).assembler.check(
        attrs.evolve(module, assembly=re.sub(dropped, "", module.assembly))
    )
    assert any(finding in each for each in findings)


@pytest.mark.parametrize(
    ("arch", "wishes", "reason"),
    [
        ("gfx1100", "tile=256x256x32,waves=2x2", "accumulators take 512"),
        ("gfx1102", "tile=256x256x32,resident=2", "of the 128 that a wave has"),
        ("gfx1201", "tile=64x64x32,unroll=3", "does not go round 2 stages"),
        ("gfx1201", "tile=64x64x32,lookahead=0/4", "no instructions for Prefetch"),
        ("gfx1201", "edges=shift-pointer/auto/auto", "gfx1201: shift-pointer cannot reach A: [^;]*along m or n$"),
        ("gfx1201", "routes=direct", "no edge strategy 'tensor'"),
        ("gfx1250", "tile=64x64x96,routes=direct", "by powers of two"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_reason(arch, wishes, reason):
    with pytest.raises(Refusal, match=reason):
        aligned_entry(arch, wishes)
