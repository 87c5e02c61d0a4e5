"""The cycle model: against figures worked by hand, against spoiled schedules, and on our default loops."""

import re
from functools import cache

import attrs
import pytest

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import Facts
from gemmforge.errors import CheckFailed, RequestError
from gemmforge.explain.report import loop_cycles
from gemmforge.runtime import options
from gemmforge_amd_common.cycles import TIMINGS, model
from gemmforge_amd_common.cycles.timing import cost_of
from gemmforge_amd_common.listing.chips import CHIPS
from gemmforge_amd_common.listing.instruction import decode

BRANCH = 32


def mfma(count=1):
    return [f"v_mfma_f32_16x16x32_bf16 a[{n % 8 * 4}:{n % 8 * 4 + 3}], v[8:11], v[12:15], 0" for n in range(count)]


def listing(body, before=(), arch="gfx950"):
    """v1 is 16 bytes for each work-item, and s[4:7] a buffer."""
    opening = ["v_lshlrev_b32 v1, 4, v0", "s_mov_b64 s[4:5], 0", *before]
    fields = ["next_free_vgpr 128", "next_free_sgpr 16", *["accum_offset 64"] * arch.startswith("gfx9")]
    lines = ["k:", *opening, "again:", *body, "s_cbranch_scc1 again", "s_endpgm", ".amdhsa_kernel k"]
    return "\n".join([*lines, *(f".amdhsa_{field}" for field in fields), ".end_amdhsa_kernel"])


def modelled(body, before=(), arch="gfx950", threads=256, workgroups=1, **changes):
    timing = attrs.evolve(TIMINGS[CHIPS[arch].family], **changes)
    return model(listing(body, before, arch), arch, threads, workgroups=workgroups, timing=timing)


def test_multiplies_alone_lose_only_the_branch_and_a_second_wave_hides_that():
    loop = modelled(mfma(64))
    assert loop.cycles == 63 * 16 + 4 + BRANCH
    assert loop.multiply_adds == 4 * 64 * 16 * 16 * 32
    assert loop.idle == {"branches": pytest.approx(1 - loop.multiplying)}
    assert modelled(mfma(64), threads=512).multiplying == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("filler", "cycles"),
    [
        (["s_mov_b32 s8, 0"] * 3, 16),
        (["s_mov_b32 s8, 0"] * 4, 20),
        (["v_mov_b32 v2, 0"] * 2, 16),
        (["v_mov_b32 v2, 0"] * 3, 20),  # the second slot takes no vector instruction
        (["v_pk_add_f32 v[2:3], v[4:5], v[4:5]"], 20),
        (["v_exp_f32 v2, v3"], 24),
        (["s_nop 7"], 36),
    ],
)
def test_what_fits_a_shadow(filler, cycles):
    assert modelled([*mfma(), *filler] * 8 + mfma()).cycles == 8 * cycles + 4 + BRANCH


def test_a_wmma_hides_vector_instructions_only_on_gfx1250():
    def extra(arch, multiply):
        bare, filled = ([multiply, *more] * 16 + [multiply] for more in ((), ["v_mov_b32 v2, 0"] * 2))
        return modelled(filled, arch=arch, threads=128).cycles - modelled(bare, arch=arch, threads=128).cycles

    assert extra("gfx1201", "v_wmma_f32_16x16x16_bf16 v[32:39], v[8:11], v[12:15], 0") == 32
    assert extra("gfx1250", "v_wmma_f32_16x16x32_bf16 v[32:39], v[8:15], v[16:23], 0") == 0


def test_a_conversion_of_eight_takes_four_turns_at_the_vector_unit():
    """As LLVM's `SISchedule.td` has it."""
    multiply = "v_wmma_f32_16x16x32_bf16 v[32:39], v[8:15], v[16:23], 0"
    conversions = [f"v_cvt_scale_pk8_bf16_fp4 v[{n}:{n + 3}], v2, v3" for n in (24, 28)]
    few, many = (modelled([multiply, *conversions * n], arch="gfx1250", threads=128).cycles for n in (16, 32))
    assert many - few == 32 * 4


def test_a_loop_on_the_vector_unit_feels_its_latency():
    def loop(chains):
        return modelled([f"v_fmac_f32 v{2 + n % chains}, v20, v21" for n in range(320)], arch="gfx1100", threads=128)

    assert loop(8).multiplier == "vector" and loop(8).cycles == 320 + BRANCH
    assert loop(1).multiplying == pytest.approx(1 / 5, abs=0.01) and next(iter(loop(1).idle)) == "dependences"


READ = "ds_read_b128 v[16:19], v1"


@pytest.mark.parametrize(("shift", "ways"), [(4, 1), (5, 2), (8, 16)])
def test_bank_conflicts_cost_their_cycles(shift, ways):
    """With a read in each shadow LDS is just full, so the loop takes as many times as long as a conflict has ways."""
    before = [f"v_lshlrev_b32 v1, {shift}, v0"]
    loop = modelled([*mfma(), READ] * 128, before)
    assert loop.conflict_cycles == 128 * 16 * (ways - 1)
    assert loop.cycles == pytest.approx(128 * 16 * ways, rel=0.02)


def test_bunched_reads_and_early_waits_are_penalized():
    wait = "s_waitcnt lgkmcnt(0)"  # the barriers keep the waves from drifting out of each other's way
    good = modelled([READ, *mfma(2)] * 32 + [*mfma(16), wait, "s_barrier"])
    bunched = modelled([READ] * 32 + [*mfma(80), wait, "s_barrier"])
    early = modelled([READ, wait, *mfma(2)] * 32 + mfma(16))
    assert good.multiplying > 0.95
    assert bunched.multiplying < 0.8 and next(iter(bunched.idle)) == "LDS queue full"
    assert early.multiplying < 0.45 and next(iter(early.idle)) == "waiting for LDS"


LOAD = ["buffer_load_dwordx4 v[16:19], v1, s[4:7], 0 offen", "s_add_u32 s4, s4, 0x100000"]


def test_bunched_loads_early_waits_and_straddled_lines_are_penalized():
    spread = ["s_barrier"] + [*LOAD, *mfma(8)] * 16
    assert modelled([*spread, "s_waitcnt vmcnt(16)"]).multiplying > 0.97
    assert modelled(["s_barrier", *LOAD * 16, *mfma(128), "s_waitcnt vmcnt(16)"]).multiplying < 0.7
    early = modelled([*spread, "s_waitcnt vmcnt(0)"])
    assert early.multiplying < 0.72 and next(iter(early.idle)) == "waiting for memory"

    def rows(pitch):
        """Of 128 bytes, eight lanes to each."""
        lanes = ["v_and_b32 v1, 0x70, v1", "v_lshrrev_b32 v2, 3, v0", f"v_mul_u32_u24 v2, {pitch}, v2"]
        return modelled(spread, [*lanes, "v_add_u32 v1, v1, v2"])

    assert rows(8192).multiplying > 0.97 and rows(8190).multiplying < 0.75


def test_a_barrier_holds_waves_until_the_last_arrives():
    """The two halves of a workgroup take turns at being slow."""
    before = ["v_readfirstlane_b32 s8, v0"]

    def body(barrier):
        halves = [
            [f"s_cmp_{test}_u32 s8, 128", f"s_cbranch_scc1 {test}", *mfma(32), f"{test}:", *barrier]
            for test in ("lt", "ge")
        ]
        return halves[0] + halves[1]

    free, held = modelled(body([]), before), modelled(body(["s_barrier"]), before)
    assert free.multiply_adds == held.multiply_adds == 4 * 32 * 16 * 16 * 32
    assert free.multiplying > 0.85 and held.multiplying < 0.5 and next(iter(held.idle)) == "barriers"


def test_addresses_that_depend_on_loaded_data_are_reported():
    loop = modelled([*mfma(), READ], ["ds_read_b32 v1, v0", "v_lshlrev_b32 v1, 8, v1"])
    assert (loop.guessed, loop.conflict_cycles) == (1, 0)


def test_as_many_workgroups_as_fit_share_a_unit():
    text = listing(mfma(8))
    assert [model(text, "gfx950", 256, dynamic_lds=size << 10).workgroups for size in (0, 64, 160)] == [4, 2, 1]


def test_what_cannot_be_modelled_is_named():
    assert modelled(["s_nop 0"]) is None
    with pytest.raises(RequestError, match="does not fit"):
        model(listing(mfma()), "gfx950", 256, dynamic_lds=161 << 10)
    with pytest.raises(RequestError, match="block for other"):
        model(listing(mfma()), "gfx950", 256, kernel="other")
    with pytest.raises(CheckFailed, match="no rate"):
        modelled(["v_mfma_f32_16x16x8_xf32 a[0:3], v[8:9], v[12:13], 0"])


@pytest.mark.parametrize(
    ("arch", "name", "formats", "cycles"),
    [
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "cbsz:4 blgp:4", 16),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "cbsz:2 blgp:4", 16),
        ("gfx950", "v_mfma_scale_f32_16x16x128_f8f6f4", "cbsz:4", 32),
        ("gfx950", "v_mfma_f32_16x16x16_bf16", "", 16),
        ("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4", "matrix_a_fmt:MATRIX_FMT_FP4 matrix_b_fmt:MATRIX_FMT_FP4", 4),
        ("gfx1250", "v_wmma_scale_f32_16x16x128_f8f6f4", "matrix_a_fmt:MATRIX_FMT_FP6 matrix_b_fmt:MATRIX_FMT_FP4", 8),
    ],
)
def test_narrow_formats_set_the_rate(arch, name, formats, cycles):
    chip = CHIPS[arch]
    instruction = decode(f"{name} v[0:3], v[8:11], v[12:15], 0 {formats}", chip)
    assert cost_of(instruction, chip, TIMINGS[chip.family]).busy == cycles


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"])
def test_its_rates_agree_with_the_generator_s_atoms(arch):
    chip = CHIPS[arch]
    plain = [atom for atom in registry.target(arch).atoms if re.fullmatch(r"v_(mfma|wmma)\w+", atom.name)]
    assert plain
    for atom in plain:
        words = atom.shape[0] * atom.shape[1] * max(atom.types[2].bits, 32) // 32 // chip.lanes
        instruction = decode(f"{atom.name} v[0:{words - 1}], v[32:35], v[36:39], 0", chip)
        assert cost_of(instruction, chip, TIMINGS[chip.family]).busy == atom.cycles, atom.name


@cache
def built(arch, layout="rcr", size=4096):
    backend, problem = registry.backend(arch), options.problem("bf16", layout=layout, shape=f"{size}x{size}x{size}")
    call = problem.dense_call()
    facts = Facts.of(problem, call)
    kernel = planner.first_built(
        backend, problem, facts, {}, lambda each: planner.build_entry(backend, problem, facts, each)
    )
    return backend, kernel, call


def rate(*arguments):
    loop = loop_cycles(*built(*arguments))
    return loop["multiply_adds"] / loop["cycles"]


@pytest.mark.parametrize("layout", ["rcr", "crr"])
def test_the_default_gfx950_loop_keeps_the_matrix_unit_busy(layout):
    loop = loop_cycles(*built("gfx950", layout))
    assert loop["multiplying"] >= 0.95 and loop["conflict_cycles"] == loop["guessed"] == 0


def bunch(pattern):
    def spoil(lines):
        first, *others = (at for at, line in enumerate(lines) if re.search(pattern, line))
        moved = [lines[at] for at in others]
        return lines[:first] + moved + [line for at, line in enumerate(lines) if at >= first and at not in others]

    return spoil


def wait_after(pattern, wait):
    return lambda lines: [each for line in lines for each in (line, *[wait] * bool(re.search(pattern, line)))]


def conflict(lines):
    return ["v_mbcnt_lo_u32_b32 v0, -1, 0", "v_lshlrev_b32 v0, 8, v0"] + [
        re.sub(r"(ds_read\w+ \S+) v\d+", r"\1 v0", line) for line in lines
    ]


@pytest.mark.parametrize(
    "spoil",
    [
        bunch("buffer_load|m0"),
        bunch("ds_read"),
        wait_after("s_barrier", "s_waitcnt vmcnt(0)"),
        wait_after("ds_read", "s_waitcnt lgkmcnt(0)"),
        conflict,
    ],
    ids=["bunched loads", "bunched reads", "early memory waits", "early LDS waits", "bank conflicts"],
)
def test_spoiling_the_default_loop_costs_a_tenth_or_more(spoil):
    backend, kernel, call = built("gfx950", "rcr")
    good, lines = loop_cycles(backend, kernel, call), kernel.module.assembly.splitlines()
    body = slice(good["lines"][0] - 1, good["lines"][1] - 1)
    lines[body] = spoil(lines[body])
    spoiled = attrs.evolve(kernel, module=attrs.evolve(kernel.module, assembly="\n".join(lines)))
    assert loop_cycles(backend, spoiled, call)["cycles"] > 1.1 * good["cycles"]


@pytest.mark.parametrize(("arch", "layout"), [("gfx950", "crr"), ("gfx942", "rcr")])
def test_the_loop_for_odd_strides_is_close_to_the_aligned_one(arch, layout):
    assert rate(arch, layout) / rate(arch, layout, 4095) <= 1.3


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
def test_it_reads_a_peer_s_loop_without_its_arguments():
    pytest.importorskip("triton")
    from triton_gemms import compiled

    theirs = compiled("gfx950", (64, 64, 64), MASK_K=True)
    loop = model(theirs.asm["amdgcn"], "gfx950", 256, dynamic_lds=theirs.metadata.shared)
    assert loop.multiply_adds == 64**3 * loop.workgroups and loop.guessed == 0
    assert loop.multiplying <= 0.36  # 16 KiB for 128 cycles of multiplying, at 44 KiB in 1,000 cycles
