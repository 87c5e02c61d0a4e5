"""Each rule of the emulator, on listings of a few instructions."""

import struct

import numpy as np
import pytest

from gemmforge.emulation import GlobalMemory
from gemmforge.emulation.memory import poisoned
from gemmforge.errors import CheckFailed
from gemmforge_amd_common.emulator import launch

LANE = np.arange(64)
# s[4:7] describes the input and s[8:9] points to the output; v1 and v2 are 4 and 16 times the work-item's index.
START = """s_load_dwordx2 s[4:5], s[0:1], 0;s_load_dwordx2 s[8:9], s[0:1], 8;s_mov_b32 s6, 1024;s_mov_b32 s7, {};
v_lshlrev_b32 v1, 2, v0;v_lshlrev_b32 v2, 4, v0;s_mov_b32 m0, 0;s_waitcnt lgkmcnt(0);"""
FORMATS = {"gfx950": 0x20000, "gfx942": 0x20000, "gfx90a": 0x20000, "gfx1250": 0}
DMA = "buffer_load_dword v1, s[4:7], 0 offen lds"
STORE = "global_store_dword v1, v3, s[8:9]"


@pytest.fixture
def run(listing):
    """The input's word n is n. Returns what each work-item has in v3 at the end, or the statistics of a profile."""

    def run_(body, arch="gfx950", items=64, groups=1, profile=False, end=STORE, **fields):
        memory, source, result = GlobalMemory(), poisoned(1024).view(np.uint32), np.zeros(items, np.uint32)
        source[:] = np.arange(256)
        arguments = struct.pack("2Q", memory.map(source, "input"), memory.map(result, "output", writable=True))
        text = f"{START.format(FORMATS.get(arch, 0x31004000))}{body};s_waitcnt 0;{end}"
        statistics = launch(
            listing(text, arch, **fields), arch, "k", (groups, 1, 1), (items, 1, 1), arguments, memory, profile=profile
        )
        return statistics if profile else result

    return run_


@pytest.mark.parametrize(
    ("body", "wrong", "right", "finding"),
    [
        ("global_load_dword v4, v1, s[4:5];s_waitcnt vmcnt({});v_mov_b32 v3, v4", 1, 0, "v4 is still in flight"),
        ("ds_read_b32 v4, v1;s_waitcnt lgkmcnt({});v_mov_b32 v4, 0", 1, 0, "v4 is still in flight"),
        (
            "{};ds_read_b32 v4, v1;ds_read_b32 v5, v1;s_waitcnt lgkmcnt(1);v_mov_b32 v3, v4",
            "s_load_dword s12, s[0:1], 0",
            "",
            "in flight",
        ),
        (f"{DMA};s_waitcnt vmcnt({{}});ds_read_b32 v3, v1", 1, 0, "wave 0 reads .* by wave 0's direct load"),
        (f"ds_read_b32 v3, v1;s_waitcnt lgkmcnt({{}});{DMA}", 1, 0, "direct load overwrites .* read by wave 0"),
        (
            "ds_write_b32 v1, v0;v_xor_b32 v4, 256, v1;s_waitcnt lgkmcnt(0);{};ds_read_b32 v3, v4",
            "",
            "s_barrier",
            "race",
        ),
        ("ds_write_b32 v1, v0;v_xor_b32 v4, 256, v1;s_waitcnt lgkmcnt({});s_barrier;ds_read_b32 v3, v4", 1, 0, "race"),
        ("ds_read_b32 v3, v1;v_xor_b32 v4, 256, v1;s_waitcnt lgkmcnt({});s_barrier;ds_write_b32 v4, v0", 1, 0, "race"),
        ("ds_read_b32 v3, v1 offset:{}", 7684, 7680, "beyond 8192 bytes"),
        ("ds_read_b64_tr_b16 v[4:5], v2 offset:{}", 4, 8, "aligned to 8"),
        ("s_mov_b32 exec_lo, {};ds_read_b64_tr_b16 v[4:5], v2", -2, -1, "EXEC to be all ones"),
        ("global_load_dword v3, v1, s[4:5] offset:{}", 516, 512, "outside the 64-byte blocks .* of input"),
        ("global_store_dword v1, v0, s[{}]", "4:5", "8:9", "outside the result"),
        ("v_xor_b32 v4, 256, v1;global_store_dword v4, v0, s[8:9];{}", "", "s_barrier", "both store"),
        ("global_atomic_smax v1, v0, s[8:9] offset:{}", -2, 0, "atomic must be aligned"),
        ("global_atomic_add_f32 v1, v0, s[{}]", "4:5", "8:9", "outside the result"),
        ("s_load_dword s12, s[0:1], {}", 2, 4, "aligned to 4"),
        (f"{DMA} offset:{{}}", 2, 4, "unaligned"),
        ("s_mov_b32 s12, {};buffer_load_dword v3, v1, s[4:7], s12 offen", 516, 512, "documents disagree"),
        ("v_mov_b32 v4, {};buffer_load_dword v3, v4, s[4:7], 0 offen offset:16", -4, 2**31, "documents disagree"),
        ("s_mov_b32 s7, {};buffer_load_dword v3, v1, s[4:7], 0 offen", 0, 0x27000, "raw buffer"),
        ("s_or_b32 s5, s5, {};buffer_load_dword v3, v1, s[4:7], 0 offen", 0x10000, 0, "no stride"),
        ("s_mov_b64 s[4:5], s[8:9];s_mov_b32 s6, {};buffer_store_dword v0, v1, s[4:7], 0 offen", 6, 8, "straddles"),
        ("s_mov_b64 s[12:13], {}", -17, -16, "not established"),
        ("v_{}_u32 v3, v0, v0", "frobnicate", "add", "unknown instruction"),
        ("v_mul_f32 v3, v0, v0 {}", "mul:2", "", "unknown modifier"),
        ("v_mfma_f32_16x16x32_f16 v[4:7], v[{0}], v[{0}], 0", "8:9", "8:11", "takes 4 vector registers"),
        ("v_mov_b32 v{}, 0", 64, 63, "beyond the declared"),
    ],
)
def test_a_rule_tells_wrong_from_right(run, body, wrong, right, finding):
    if "lds" in body:  # each wave gets its own part of LDS
        body = f"v_readfirstlane_b32 s13, v1;s_mov_b32 m0, s13;{body}"
    run(body.format(right), items=128)
    with pytest.raises(CheckFailed, match=rf"line \d+ `.*`: .*{finding}"):
        run(body.format(wrong), items=128)


@pytest.mark.parametrize(
    ("arch", "body", "finding"),
    [
        ("gfx942", "buffer_load_dwordx4 v2, s[4:7], 0 offen lds", "cannot load 16 bytes"),
        ("gfx1100", "v_mov_b32 v8, v0;v_wmma_f32_16x16x16_f16 v[16:23], v[8:15], v[8:15], 0", "must repeat"),
        ("gfx1250", "s_mov_b32 exec_lo, 1;v_wmma_f32_16x16x32_f16 v[16:23], v[8:15], v[8:15], 0", "all ones"),
        ("gfx1250", "global_load_async_to_lds_b32 v1, v1, s[4:5];ds_load_b32 v3, v1", "asynchronous load"),
        ("gfx1250", "v_mov_b32 v4, -4;global_load_b32 v3, v4, s[4:5]", "signed"),
        ("gfx1201", "s_barrier_wait -1", "never released"),
        ("gfx1201", "s_barrier_signal -1;s_barrier_signal -1", "signalled again"),
        ("gfx1201", "global_load_tr_b128 v[4:7], v2, s[4:5]", "not established"),
    ],
)
def test_rules_of_other_chips(run, arch, body, finding):
    with pytest.raises(CheckFailed, match=finding):
        run(body, arch, items=32)


def test_a_split_barrier_publishes_only_what_preceded_its_signal(run):
    write, rest = "ds_store_b32 v1, v0;s_wait_dscnt 0", "s_barrier_wait -1;v_xor_b32 v4, 128, v1;ds_load_b32 v3, v4"
    assert (run(f"{write};s_barrier_signal -1;{rest}", "gfx1201") == LANE ^ 32).all()
    with pytest.raises(CheckFailed, match="race"):
        run(f"s_barrier_signal -1;{write};{rest}", "gfx1201")


def test_waves_that_part_meet_again_at_the_barrier(run):
    body = """v_readfirstlane_b32 s12, v0;s_cmp_eq_u32 s12, 64;s_cbranch_scc0 on;ds_write_b32 v1, v0;s_waitcnt 0;
    s_endpgm;on: s_barrier;ds_read_b32 v3, v1 offset:256"""
    assert (run(body, items=128)[:64] == LANE + 64).all()


def test_two_workgroups_must_not_store_one_element(run):
    with pytest.raises(CheckFailed, match=r"workgroup 0 and .* workgroup 1 both store"):
        run("", groups=2)


def test_a_launch_beyond_the_chip_is_refused(run):
    with pytest.raises(CheckFailed, match="2 waves of 320 registers do not fit"):
        run("", items=512, next_free_vgpr=320)


@pytest.mark.parametrize("body", ["", "ds_read_b32 v3, v1", "v_accvgpr_read_b32 v3, a5", "v_mov_b32 v3, s20"])
def test_registers_and_lds_start_poisoned(run, body):
    words = run(body)
    assert np.isnan(words.view(np.float32)).all()
    assert np.isnan(words.view(np.float16)).all()


@pytest.mark.parametrize(("arch", "straddling"), [("gfx950", 0xFFFFFFFF), ("gfx1100", 0)])
def test_a_buffer_is_checked_dword_by_dword(run, arch, straddling):
    body = "s_mov_b32 s6, 42;buffer_load_dwordx4 v[4:7], v2, s[4:7], 0 offen;s_waitcnt 0;v_mov_b32 v3, v{}"
    assert run(body.format(5), arch)[:4].tolist() == [1, 5, 9, 0]
    assert run(body.format(6), arch)[:4].tolist() == [2, 6, straddling, 0]


def test_a_load_into_lds_writes_zeros_out_of_range_and_nothing_for_idle_lanes(run):
    body = f"s_mov_b32 s6, 16;s_mov_b64 exec, 7;{DMA} offset:8;s_mov_b64 exec, -1;s_waitcnt 0;ds_read_b32 v3, v1"
    assert run(body)[1:6].tolist() == [0xFFFFFFFF, 2, 3, 0, 0xFFFFFFFF]


@pytest.mark.parametrize(
    ("arch", "body", "expected"),
    [
        ("gfx950", "v_mov_b32 v3, 99;v_mov_b32_dpp v3, v0 row_shr:2", np.where(LANE % 16 < 2, 99, LANE - 2)),
        ("gfx950", "v_mov_b32_dpp v3, v0 row_shl:1 bound_ctrl:1", np.where(LANE % 16 == 15, 0, LANE + 1)),
        ("gfx950", "v_mov_b32_dpp v3, v0 quad_perm:[1,0,3,2]", LANE ^ 1),
        ("gfx950", "ds_bpermute_b32 v3, v1, v0 offset:8", (LANE + 2) % 64),
        ("gfx950", "ds_swizzle_b32 v3, v0 offset:0x401f", LANE ^ 16),
        ("gfx950", "v_mov_b32 v3, v0;v_permlane32_swap_b32 v3, v2", np.where(LANE < 32, LANE, 16 * (LANE - 32))),
        ("gfx950", "v_mbcnt_lo_u32_b32 v3, -1, 0;v_mbcnt_hi_u32_b32 v3, -1, v3", LANE),
        ("gfx950", "v_readlane_b32 s12, v1, 9;v_mov_b32 v3, 0;v_writelane_b32 v3, s12, 2", 36 * (LANE == 2)),
        ("gfx1100", "v_permlanex16_b32 v3, v0, 0x76543210, 0xfedcba98", LANE ^ 16),
        (
            "gfx1100",
            "v_mov_b32 v3, v0;v_dual_mov_b32 v3, v2 :: v_dual_mov_b32 v2, v3;v_add_nc_u32 v3, v3, v2",
            17 * LANE,
        ),
        ("gfx950", "s_mov_b32 s12, 0x0d0c0400;v_perm_b32 v3, v1, v0, s12", 0xFF000000 + 1025 * LANE),
    ],
)
def test_lanes_trade_values(run, arch, body, expected):
    np.testing.assert_array_equal(run(body, arch), expected)


@pytest.mark.parametrize(
    ("arch", "address", "access", "cycles"),
    [
        ("gfx950", "v_mov_b32 v4, v2", "ds_read_b128 v[8:11], v4", 0),
        ("gfx950", "v_mov_b32 v4, 0", "ds_read_b128 v[8:11], v4", 0),
        ("gfx950", "v_lshlrev_b32 v4, 7, v0", "ds_read_b128 v[8:11], v4", 4 * 7),
        ("gfx942", "v_lshlrev_b32 v4, 7, v0", "ds_read_b128 v[8:11], v4", 8 * 7),
        ("gfx950", "v_lshlrev_b32 v4, 4, v0", "ds_read_b64 v[8:9], v4", 2),
        ("gfx950", "v_lshlrev_b32 v4, 4, v0", "ds_write_b64 v4, v[0:1]", 4),
        # Lanes 0-7 and 16-23 read the same banks at other addresses, and gfx942 serves 0-3 with 20-23.
        ("gfx942", "v_and_b32 v4, 16, v0;v_lshlrev_b32 v4, 2, v4;v_xor_b32 v4, v4, v2", "ds_read_b128 v[8:11], v4", 8),
    ],
)
def test_bank_conflicts_are_counted_by_line(run, arch, address, access, cycles):
    statistics = run(f"{address};{access}", arch, profile=True)
    ((line, counted),) = statistics.conflict_cycles.items()
    assert (counted, statistics.executed[line]) == (cycles, 1)


def tensor_load(count=1, wait=0):
    """Two rows of four words, 16 words apart, of a tensor that is three words wide; a word of padding follows each."""
    first = [count, 0, "s4", 0]
    second = [2 << 16 | 1 << 20 | 1 << 22, 3 << 16, 2 << 16, 4 << 16, 2, 16, 0, 0]
    moves = "".join(f"s_mov_b32 s{12 + n}, {word};" for n, word in enumerate(first + second))
    load = f"s_or_b32 s15, s5, 0x80000000;tensor_load_to_lds s[12:15], s[16:23];s_wait_tensorcnt {wait}"
    return f"{moves}{load};ds_load_b32 v3, v1"


def test_a_tensor_load_fills_zeros_and_skips_padding(run):
    assert run(tensor_load(), "gfx1250", 32)[:10].tolist() == [0, 1, 2, 0, 0xFFFFFFFF, 16, 17, 18, 0, 0xFFFFFFFF]
    with pytest.raises(CheckFailed, match="write by wave 0's tensor load"):
        run(tensor_load(wait=1), "gfx1250", 32)
    with pytest.raises(CheckFailed, match="count 1"):
        run(tensor_load(count=2), "gfx1250", 32)


def test_a_scale_belongs_to_the_lane_of_its_row_and_block(run):
    """Only lanes 16 to 31 hold data in registers 0 to 3, which is k from 16 to 31: block 0, scaled by lanes 0 to 15."""
    zeros = "".join(f"v_mov_b32 v{n}, 0;" for n in range(8, 16))
    ones = "s_mov_b64 exec, 0xffff0000;v_mov_b32 v8, 0x38383838;s_mov_b64 exec, -1"
    scales = "v_lshrrev_b32 v4, 4, v0;v_add_u32 v4, 128, v4;v_mov_b32 v5, 127"
    product = "v_mfma_scale_f32_16x16x128_f8f6f4 v[16:19], v[8:15], v[8:15], 0, v4, v5;v_mov_b32 v3, v16"
    assert (run(f"{zeros}{ones};{scales};{product}").view(np.float32) == 4 * 2).all()


def test_every_lane_of_every_workgroup_counts_in_an_atomic(run):
    body = "v_and_b32 v1, 4, v1;v_mov_b32 v3, 1.0"
    assert run(body, groups=3, end="global_atomic_add_f32 v1, v3, s[8:9]").view(np.float32)[:3].tolist() == [96, 96, 0]
    assert run(f"{body};v_sub_u32 v3, 9, v0", end="global_atomic_smax v1, v3, s[8:9]")[:3].tolist() == [9, 8, 0]
    with pytest.raises(CheckFailed, match="device scope"):
        run(body, "gfx1201", end="global_atomic_add_f32 v1, v3, s[8:9]")


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [("v_rcp_f32 v3, 0x400000", np.inf), ("v_rcp_f32 v3, 0x7f000000", 0), ("v_sqrt_f32 v3, 0x400000", 0)],
)
def test_transcendentals_flush_denormals(run, instruction, expected):
    assert run(instruction).view(np.float32)[0] == expected
