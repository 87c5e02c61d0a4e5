"""Counts what the main loop of an AMD GEMM does, from its assembly alone."""

import math
import re
from collections import Counter

KINDS = {
    "matrix": "v_mfma|v_wmma",
    "memory": "buffer_|global_|ds_|scratch_|tensor_",
    "waits, barriers, nops, branches": "s_wait|s_barrier|[sv]_nop|s_delay_alu|s_clause|s_setprio|s_cbranch",
    "bank switches": "s_set_vgpr_msb",
    "vector ALU": "v_",
    "scalar ALU": "s_",
}
ALU = ("vector ALU", "scalar ALU", "bank switches")
DRAIN = r"vmcnt\(0\)|s_wait_(load|tensor)cnt(_dscnt)? (0x)?0+$"
UNIT = 1 << 20  # multiply-adds of one wave: 128 instructions of 16×16×32


def main_loop(assembly: str, work: str = KINDS["matrix"]) -> list[str]:
    """The first function's first stretch, from a label to a branch back to it, that holds `work`."""
    lines = [line.partition(";")[0].strip() for line in assembly.partition(".size")[0].splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    branches = ((labels.get(line.split()[-1], end), end) for end, line in enumerate(lines) if "branch" in line)
    loops = ([line for line in lines[start : end + 1] if re.match(r"[a-z]\w+\b(?!:)", line)] for start, end in branches)
    return next(loop for loop in loops if any(re.match(work, line) for line in loop))


def census(assembly: str, tile: tuple[int, int, int]) -> dict[str, float]:
    """For each UNIT of bf16 multiply-adds. Every element of the tiles is written to LDS once, by whatever route."""
    loop = main_loop(assembly)
    counts = Counter(next(kind for kind, start in KINDS.items() if re.match(start, line)) for line in loop)
    shapes = re.findall(r"^v_(?:mfma|wmma)\w+_(\d+)x(\d+)x(\d+)", "\n".join(loop), re.MULTILINE)
    units = sum(math.prod(map(int, shape)) for shape in shapes) / UNIT
    reads = re.findall(r"^ds_(?:read|load)(2|_2addr)?\w*?_b(\d+)", "\n".join(loop), re.MULTILINE)
    lanes = 32 if "v_wmma" in assembly else 64
    read = sum(int(bits) // 8 * (2 if double else 1) for double, bits in reads) * lanes / units
    return {kind: counts[kind] / units for kind in KINDS} | {
        "all ALU": sum(counts[kind] for kind in ALU) / units,
        "neither matrix nor memory": (len(loop) - counts["matrix"] - counts["memory"]) / units,
        "waits for all global loads": sum(bool(re.search(DRAIN, line)) for line in loop) / units,
        "LDS KiB": (read + 2 * UNIT * (1 / tile[0] + 1 / tile[1])) / 1024,
        "spill instructions": len(re.findall(r"^\s*scratch_", assembly, re.MULTILINE)),
    }


def dual_issued(assembly: str) -> float:
    """The share of the main loop's f32 FMAs that are half of a dual issue."""
    fmas = re.findall(r"v_(dual_)?fmac?_f32", "\n".join(main_loop(assembly, "v_(dual_)?fmac?_f32")))
    return sum(map(bool, fmas)) / len(fmas)
