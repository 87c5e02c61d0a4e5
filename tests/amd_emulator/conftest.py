import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

PRELUDE = """
#define VECTOR(type, count) type __attribute__((ext_vector_type(count)))
typedef unsigned short ushort; typedef unsigned uint; typedef unsigned long ulong;
#define BARRIER __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); \\
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup")
"""


@pytest.fixture(scope="session")
def clang():
    """Compiles OpenCL C to assembly, with LLVM's own waits and nops."""

    @cache
    def compile_(source, arch):
        zig = Path(find_spec("ziglang").origin).with_name("zig")
        flags = "-x cl -cl-std=CL2.0 -cl-no-stdinc -nogpulib -target amdgcn-amd-amdhsa -O2 -w -S - -o -"
        command = [zig, "clang", f"-mcpu={arch}", *flags.split()]
        done = subprocess.run(command, input=PRELUDE + source, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return compile_


@pytest.fixture(scope="session")
def listing():
    """Wraps instructions, separated by semicolons, as a kernel `k` whose first instruction is on line 1."""

    def wrap(body, arch, **fields):
        fields = {
            "next_free_vgpr": 128,
            "next_free_sgpr": 32,
            "user_sgpr_kernarg_segment_ptr": 1,
            "group_segment_fixed_size": 8192,
            "float_denorm_mode_32": 3,
            **({"accum_offset": 64} if arch.startswith("gfx9") else {}),
            **({"user_sgpr_count": 15} if arch == "gfx1100" else {}),
            **fields,
        }
        block = "".join(f".amdhsa_{name} {value}\n" for name, value in fields.items())
        return "k: " + body.replace(";", "\n") + f"\ns_endpgm\n.rodata\n.amdhsa_kernel k\n{block}.end_amdhsa_kernel\n"

    return wrap
