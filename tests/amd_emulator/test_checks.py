"""Each rule of the checkers: a listing that trips it, and the nearest one that does not."""

import pytest

from gemmforge_amd_common.checks import check

MFMA = "v_mfma_f32_16x16x16_f16 v[8:11], v[0:1], v[2:3], v[8:11]"
WMMA = {
    "gfx1100": "v_wmma_f32_16x16x16_f16 v[{0}:{1}], v[{2}:{3}], v[{2}:{3}], v[{0}:{1}]",
    "gfx1250": "v_wmma_f32_16x16x32_f16 v[{0}:{1}], v[{2}:{3}], v[{2}:{3}], v[{0}:{1}]",
}
LOAD = "global_load_dword v{}, v0, s[0:1]"


def wmma(arch, d, a):
    return WMMA[arch].format(d, d + 7, a, a + 7)


@pytest.fixture
def findings(listing):
    """Runs the checkers on a body, after writing the registers that it may read."""

    def run(body, arch, **fields):
        start = [f"v_mov_b32 v{n}, 0" for n in range(1, 48)] + [f"s_mov_b32 s{n}, 0" for n in range(2, 16)]
        return check(listing(";".join([*start, "s_mov_b32 m0, 0;s_nop 4", body]), arch, **fields), arch)

    return run


@pytest.mark.parametrize(
    ("arch", "first", "second", "states"),
    [
        ("gfx90a", MFMA, "v_mov_b32 v20, v8", 11),
        ("gfx942", MFMA, "v_mov_b32 v8, 0", 7),
        ("gfx950", MFMA, "ds_write_b32 v0, v8", 8),
        ("gfx950", MFMA, "v_mfma_f32_16x16x16_f16 v[12:15], v[8:9], v[2:3], 0", 8),
        ("gfx950", MFMA, "v_mfma_f32_16x16x16_f16 v[20:23], v[0:1], v[2:3], v[10:13]", 6),
        ("gfx950", "v_mfma_f32_16x16x16_f16 v[8:11], v[0:1], v[2:3], v[12:15]", "v_mov_b32 v12, 0", 3),
        ("gfx950", "v_mfma_f32_32x32x16_f16 v[16:31], v[0:3], v[4:7], 0", "v_mov_b32 v1, v31", 12),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4 v[16:19], v[0:7], v[0:7], 0", "v_mov_b32 v1, v16", 12),
        ("gfx950", "v_mfma_f32_16x16x128_f8f6f4 v[16:19], v[0:3], v[0:3], 0 cbsz:4 blgp:4", "v_mov_b32 v1, v16", 8),
        ("gfx942", "v_mfma_f32_16x16x4_f32 v[8:11], v0, v1, 0", "v_mov_b32 v1, v8", 10),
        ("gfx942", "v_mfma_f64_16x16x4_f64 v[8:15], v[0:1], v[2:3], 0", "global_store_dword v0, v8, s[0:1]", 18),
        ("gfx950", "v_mfma_f64_16x16x4_f64 v[8:15], v[0:1], v[2:3], 0", "v_mov_b32 v1, v8", 19),
        ("gfx942", *["v_mfma_f32_4x4x4_16b_f16 v[8:11], v[0:1], v[2:3], v[8:11]"] * 2, 2),
        ("gfx942", "v_mfma_f64_16x16x4_f64 v[8:15], v[0:1], v[2:3], 0", "v_fmac_f64 v[4:5], v[0:1], v[2:3]", 2),
        ("gfx90a", "v_dot4c_i32_i8 v1, v2, v3;v_dot4c_i32_i8 v1, v2, v3", "v_mov_b32 v4, v1", 3),
        ("gfx90a", "v_dot4c_i32_i8 v1, v2, v3", "v_dot2c_f32_f16 v1, v2, v3", 3),
        ("gfx90a", "v_cmpx_eq_u32 vcc, 0, v0", LOAD.format(1), 5),
        ("gfx90a", "v_mov_b32 v1, 0", MFMA, 2),
        ("gfx950", "v_cmpx_eq_u32 vcc, 0, v0", MFMA, 4),
        ("gfx950", "s_mov_b32 m0, 0", "buffer_load_dword v0, s[4:7], 0 offen lds", 1),
        ("gfx90a", "v_readfirstlane_b32 s4, v0", "buffer_load_dword v1, v0, s[4:7], 0 offen", 5),
        ("gfx942", "v_cmp_eq_u32 vcc, 0, v0", "v_cndmask_b32 v1, v2, v3, vcc", 2),
        ("gfx90a", "v_readfirstlane_b32 s4, v0", "v_readlane_b32 s5, v0, s4", 4),
        ("gfx942", "v_mov_b32 v1, 0", "v_readfirstlane_b32 s4, v1", 1),
        ("gfx950", "v_rcp_f32 v1, v2", "v_mul_f32 v3, v1, v1", 1),
        ("gfx950", "v_or_b32_sdwa v1, v2, v2 dst_sel:WORD_1", "v_mov_b32 v3, v1", 1),
        ("gfx90a", "v_mov_b32 v1, 0", "v_mov_b32_dpp v2, v1 row_shr:1", 2),
        ("gfx950", "v_mov_b32 v1, 0", "v_permlane32_swap_b32 v2, v1", 2),
        ("gfx950", "buffer_store_dwordx4 v[4:7], v0, s[4:7], s8 offen", "v_mov_b32 v5, 0", 2),
        ("gfx90a", "global_store_dwordx4 v0, v[4:7], s[0:1]", "v_mov_b32 v5, 0", 1),
        ("gfx1100", wmma("gfx1100", 8, 0), wmma("gfx1100", 16, 8), 1),
        ("gfx1100", "v_rcp_f32 v1, v2", "v_mul_f32 v3, v1, v1", 6),
        ("gfx1100", "v_cmpx_eq_u32 0, v0", "v_permlanex16_b32 v1, v2, s4, s5", 1),
        ("gfx1250", wmma("gfx1250", 8, 0), wmma("gfx1250", 16, 8), 5),
        ("gfx1250", wmma("gfx1250", 8, 0), "v_mov_b32 v20, v8", 4),
        ("gfx1250", "v_wmma_i32_16x16x64_iu8 v[8:15], v[0:7], v[0:7], 0", "v_mov_b32 v1, 0", 8),
        ("gfx1250", "v_rcp_f32 v1, v2", "v_mul_f32 v3, v1, v1", 1),
        ("gfx1250", "v_rcp_f32 v1, v2", "v_mov_b32 v2, 0", 1),
    ],
)
def test_a_hazard_needs_exactly_its_wait_states(findings, arch, first, second, states):
    filler = "s_nop 0;" if arch.startswith("gfx9") else "v_nop;s_nop 0;"
    assert findings(f"{first};{filler * states}{second}", arch) == []
    (finding,) = findings(f"{first};{filler * (states - 1)}{second}", arch)
    assert f"`{second}`: hazard" in finding
    assert "1 more wait states" in finding


@pytest.mark.parametrize(
    ("arch", "body", "wrong", "right", "finding"),
    [
        # Hazards along branches, and those that a wait closes.
        ("gfx950", f"top: {{}};v_mov_b32 v20, v8;s_nop 1;{MFMA};s_cbranch_scc1 top", "s_nop 5", "s_nop 6", "hazard"),
        ("gfx950", f"{MFMA};{{}};s_nop 7;out: v_mov_b32 v20, v8", "s_cbranch_scc1 out", MFMA, "hazard"),
        ("gfx1100", "v_rcp_f32 v1, v2;s_waitcnt_depctr {};v_mov_b32 v3, v1", "0xfffe", "0x0fff", "transcendental"),
        ("gfx1201", "v_mov_b32 v1, s5;s_mov_b32 s4, 1;s_wait_alu {};s_mov_b32 s6, s4", "0xf1ff", "0xfffe", "sa_sdst"),
        ("gfx1201", "v_mov_b32 v1, {};s_mov_b32 s4, 1;s_mov_b32 s8, s4", "s5", "s6", "sa_sdst"),
        ("gfx1201", "v_readlane_b32 s4, v1, s5;s_wait_alu {};v_mov_b32 v1, s4", "0xfffe", "0xf1ff", "va_sdst"),
        (
            "gfx1201",
            "s_mov_b32 vcc_lo, 0;v_add_co_ci_u32 v1, vcc_lo, v1, v1, vcc_lo;"
            "s_wait_alu {};v_cndmask_b32 v1, v2, v3, vcc_lo",
            "0xf1ff",
            "0xfffd",
            "va_vcc",
        ),
        # Waits.
        ("gfx950", f"{LOAD.format(1)};{LOAD.format(2)};s_waitcnt vmcnt({{}});v_mov_b32 v3, v1", 2, 1, "v1 may still"),
        ("gfx950", f"{LOAD.format(1)};s_waitcnt {{}}(0);v_mov_b32 v1, 0", "lgkmcnt", "vmcnt", "v1 may still"),
        (
            "gfx950",
            f"{LOAD.format(1)};{{}} v1, v0{{}}",
            ("ds_read_b32", ""),
            ("global_load_dword", ", s[0:1]"),
            "v1 may",
        ),
        ("gfx1201", f"{LOAD.format(1)};{LOAD}", 1, 2, "v1 may still"),
        (
            "gfx1100",
            f"{LOAD.format(1)};{{}};s_waitcnt vmcnt(1);v_mov_b32 v3, v1",
            "global_store_b32 v0, v0, s[0:1]",
            LOAD.format(2),
            "v1 may",
        ),
        (
            "gfx950",
            f"{LOAD.format(1)};{{}};{LOAD.format(2)};out: s_waitcnt vmcnt(1);v_mov_b32 v3, v1",
            "s_cbranch_scc1 out",
            "",
            "v1 may",
        ),
        ("gfx950", f"top: s_waitcnt vmcnt({{}});v_mov_b32 v3, v1;{LOAD.format(1)};s_cbranch_scc1 top", 1, 0, "v1 may"),
        (
            "gfx950",
            "s_load_dword s4, s[0:1], 0;s_load_dword s5, s[0:1], 4;s_waitcnt lgkmcnt({});s_mov_b32 s6, s4",
            1,
            0,
            "s4 may",
        ),
        (
            "gfx950",
            "{};ds_read_b32 v1, v0;ds_read_b32 v2, v0;s_waitcnt lgkmcnt(1);v_mov_b32 v3, v1",
            "s_load_dword s4, s[0:1], 0",
            "",
            "v1 may",
        ),
        ("gfx1201", "ds_load_b32 v1, v0;s_wait_loadcnt_dscnt {};v_mov_b32 v3, v1", "0x001", "0x100", "v1 may"),
        ("gfx1250", "global_store_b32 v0, v1, s[0:1];s_wait_{} 0;v_mov_b32 v0, 0", "loadcnt", "xcnt", "replayed"),
        # Allocation.
        ("gfx950", "v_mov_b32 v{}, 0", 64, 63, "v64 is beyond"),
        ("gfx950", "v_accvgpr_write_b32 a{}, 0", 64, 63, "a64 is beyond"),
        ("gfx950", "s_mov_b32 s{}, 0", 32, 31, "s32 is beyond"),
        ("gfx1250", "s_set_vgpr_msb {};v_mov_b32 v1, 0", 0x40, 0x04, "v257 is beyond"),
        ("gfx1250", "s_cbranch_scc1 out;s_set_vgpr_msb {};out: v_mov_b32 v1, 0", 0x04, 0, "different `s_set_vgpr_msb`"),
        ("gfx950", "ds_read_b64 v[{}], v0", "3:4", "2:3", "aligned to 2"),
        ("gfx1100", "s_load_b128 s[{}], s[0:1], 0", "6:9", "8:11", "aligned to 4"),
        ("gfx950", "v_mov_b32 v1, v{}", 48, 47, "v48 is read before"),
        ("gfx950", "ds_write_b128 v0, v[{}]", "46:49", "44:47", "v48 is read before"),
        # What the assembler lets through.
        ("gfx950", "buffer_load_dword v1, v0, s[4:7], 0 offen offset:{}", 4096, 4095, "offset must be"),
        ("gfx950", "global_load_dword v1, v0, s[0:1] offset:{}", -4097, -4096, "offset must be"),
        ("gfx950", "ds_read_b32 v1, v0 offset:{}", 65536, 65535, "offset must be"),
        ("gfx1250", "s_setreg_imm32_b32 hwreg(HW_REG_WAVE_SCHED_MODE, 0, 2), {}", 2, 0, "scheduling mode"),
        ("gfx950", "s_nop {}", 16, 15, "4 bits"),
        ("gfx950", "s_waitcnt lgkmcnt({})", 16, 15, "4 bits"),
        ("gfx1201", "s_wait_loadcnt {}", 64, 63, "6 bits"),
        ("gfx1250", "v_wmma_f32_16x16x{} v[8:15], v[0:7], v[0:7], 0", "16_f16", "32_f16", "no such matrix"),
        ("gfx1100", "{}", wmma("gfx1100", 8, 4), wmma("gfx1100", 8, 0), "must not overlap"),
        ("gfx1100", "v_wmma_f32_16x16x16_f16 v[8:15], v[0:7], v[0:7], v[{}]", "12:19", "16:23", "C and D"),
        ("gfx1100", "v_dual_mov_b32 v1, 0 :: v_dual_mov_b32 v{}, 0", 3, 2, "even and the other odd"),
        ("gfx1100", "v_dual_fmac_f32 v1, v4, v8 :: v_dual_fmac_f32 v2, v5, v{}", 12, 13, "one register bank"),
        ("gfx950", "s_branch {};out: s_nop 0", "nowhere", "out", "no instruction has this label"),
        ("gfx950", "{}_load_dword v1, v[2:3], off", "flat", "global", "unknown instruction"),
        # Constants.
        ("gfx950", "v_add3_u32 v1, v2, v3, {}", 65, 64, "takes no literal"),
        ("gfx950", "v_mul_lo_u32 v1, {}, v2", -17, -16, "takes no literal"),
        ("gfx950", "v_add3_u32 v1, v2, s4, s{}", 5, 4, "reads 2 scalar values"),
        ("gfx950", "s_mov_b64 vcc, 0;v_cndmask_b32 v1, {}, v2, vcc", 100, 10, "reads 2 scalar values"),
        ("gfx1100", "v_add3_u32 v1, s4, s5, {}", 100, 10, "reads 3 scalar values"),
        ("gfx950", "s_add_u32 s4, 100, {}", 101, 100, "one literal"),
        ("gfx950", "s_mov_b64 s[4:5], {}", 2**32, 2**32 - 32, "32 bits"),
        ("gfx950", "s_mov_b64 s[4:5], {}", -17, -16, "not sign-extended"),
        ("gfx950", "v_mul_f32 v1, {}, v2", "2", "2.0", "1 is not 1.0"),
        ("gfx950", "v_mfma_f32_16x16x4_f32 v[8:11], v0, v1, {}", "3.0", "1.0", "no literal"),
    ],
)
def test_a_rule_tells_wrong_from_right(findings, arch, body, wrong, right, finding):
    wrong, right = (body.format(*each) if isinstance(each, tuple) else body.format(each) for each in (wrong, right))
    assert findings(right, arch) == []
    found = findings(wrong, arch)
    assert found
    assert finding in found[0]


@pytest.mark.parametrize(
    ("arch", "field", "wrong", "right", "finding"),
    [
        ("gfx942", "group_segment_fixed_size", 65540, 65536, "bytes of LDS"),
        ("gfx950", "next_free_vgpr", 321, 320, "more registers"),
        ("gfx950", "next_free_sgpr", 103, 102, "more registers"),
        ("gfx950", "float_denorm_mode_32", 0, 3, "denormals"),
        ("gfx1100", "user_sgpr_count", 14, 15, "erratum"),
    ],
)
def test_the_descriptor_is_checked(findings, arch, field, wrong, right, finding):
    assert findings("", arch, **{field: right}) == []
    assert finding in findings("", arch, **{field: wrong})[0]


def test_a_finding_names_its_line(listing):
    assembly = listing("s_nop 0;;s_nop 16 // why", "gfx950")
    assert check(assembly, "gfx950") == ["line 3 `s_nop 16`: s_nop's field has 4 bits"]
    assert "runs past" in check(listing("s_nop 0", "gfx950").replace("s_endpgm", ""), "gfx950")[0]
    assert check("s_endpgm", "gfx950") == ["the listing has no `.amdhsa_kernel`"]
