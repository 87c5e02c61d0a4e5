"""What a loader reads of a code object, beside what clang writes for a kernel with the same needs."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import gemmforge
from gemmforge import registry

SOURCE = b"kernel void k(global int *p) { p[__builtin_amdgcn_workitem_id_x()] = __builtin_amdgcn_workgroup_id_x(); }"
FLAGS = "-target amdgcn-amd-amdhsa -mcode-object-version=5 -nogpulib -cl-no-stdinc -O2 -x cl -c - -o -"
QUICK = ("gfx942", "gfx1100", "gfx1250")
OTHERS = ("gfx90a", "gfx950", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201")


def fields(binary):
    """All but the counts of registers and bytes."""
    elf = ELFFile(io.BytesIO(binary))
    third, first, second, enabled = struct.unpack_from("<44xIIIH", elf.get_section_by_name(".rodata").data())
    return {
        "abi": binary[7:9],
        "flags": elf["e_flags"],
        "modes": first >> 10,
        "inputs": (second, enabled),
        "padding": elf.get_section_by_name(".text").data()[-192:],
        "prefetches": bool(enabled & 0x400 and third >> 4 & 63),
    }


@pytest.mark.parametrize("arch", [*QUICK, *(pytest.param(each, marks=pytest.mark.full) for each in OTHERS)])
def test_the_header_and_the_descriptor_are_clangs(arch):
    clang = [sys.executable, "-m", "ziglang", "clang", f"-mcpu={arch}", *FLAGS.split()]
    wanted = fields(subprocess.run(clang, input=SOURCE, capture_output=True, check=True).stdout)
    if arch == "gfx90a":  # where clang always asks for the four SGPRs that describe scratch memory
        wanted["inputs"] = wanted["inputs"][0] - (4 << 1), wanted["inputs"][1] - 1
    a = np.ones((16, 32), np.float16)
    assert fields(gemmforge.kernel_for(a, a.T, device=f"emulator:{arch}").built.module.binary) == wanted


def test_gfx1250_starts_with_the_sequence_that_its_erratum_asks_for():
    """Later assemblers than ours warn of any other. A pass has few SGPRs of its own, and has to declare these too."""
    a = np.ones((16, 512), np.float16)
    module = gemmforge.kernel_for(a, a.T, device="emulator:gfx1250", strategy="split=2").built.module
    opening = "s_mov_b64 s[64:65], 0\n\tv_nop\n\tglobal_prefetch_b8 v0, s[64:65] scope:SCOPE_SE\n"
    assert len(module.resources) > 1 and registry.backend("gfx1250").assembler.check(module) == []
    for name in module.resources:
        assert f"{name}:\n\ts_setreg_imm32_b32 hwreg(HW_REG_WAVE_MODE, 25, 1), 1\n\t{opening}" in module.assembly
