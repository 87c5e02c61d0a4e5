"""Counts the instructions of the gfx950 bf16 main loop, ours and Triton's, from the assembly.

python benchmarks/amd_main_loop.py
"""

import re
from collections import Counter

import ml_dtypes
import numpy as np
from amd_peer import compile_triton
from rich.console import Console
from rich.table import Table

import gemmforge
from gemmforge_amd_common.emulator import AmdEmulator

KINDS = {
    "MFMA": "v_mfma",
    "memory": "buffer_|global_|ds_|scratch_",
    "vector": "v_",
    "waits, barriers, nops": "s_waitcnt|s_barrier|s_nop",
    "scalar": "s_",
}


def main_loop(assembly: str) -> list[str]:
    """The shortest stretch from a label to a branch back to it that holds an MFMA, in the first function."""
    lines = [line.partition(";")[0].strip() for line in assembly.partition(".size")[0].splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    branches = ((labels.get(line.split()[-1], end), end) for end, line in enumerate(lines) if "branch" in line)
    loops = ([line for line in lines[start : end + 1] if re.match(r"[a-z]\w+\b(?!:)", line)] for start, end in branches)
    return min((loop for loop in loops if any(line.startswith("v_mfma") for line in loop)), key=len)


def census(assembly: str) -> dict[str, float]:
    loop = main_loop(assembly)
    counts = Counter(next(kind for kind, start in KINDS.items() if re.match(start, line)) for line in loop)
    scaled = {kind: counts[kind] * 128 / counts["MFMA"] for kind in KINDS}
    return scaled | {
        "neither MFMA nor memory": sum(scaled.values()) - scaled["MFMA"] - scaled["memory"],
        "waits that drain all loads": sum("vmcnt(0)" in line for line in loop),
        "spill instructions (whole kernel)": len(re.findall(r"^\s*scratch_", assembly, re.MULTILINE)),
    }


def conflict_cycles(kernel: gemmforge.Kernel) -> int:
    device, operand = AmdEmulator("gfx950", profile=True), np.ones((256, 256), ml_dtypes.bfloat16)
    kernel(operand, operand.T, device=device)
    return sum(sum(launch.conflict_cycles.values()) for launch in device.statistics)


def main() -> None:
    ours = gemmforge.generate("gfx950")
    columns = {
        "gemmforge (any k)": census(ours.assembly),
        "Triton (k % 16 = 0)": census(compile_triton(mask_k=True).asm["amdgcn"]),
        "Triton (k % 64 = 0)": census(compile_triton(mask_k=False).asm["amdgcn"]),
    }
    table = Table("per 128 MFMAs of 16×16×32", *columns)
    for row in next(iter(columns.values())):
        table.add_row(row, *(f"{column[row]:g}" for column in columns.values()))
    Console().print(table)
    print(f"strategy: {ours.strategy}")
    print(f"LDS bank conflict cycles of ours, emulated: {conflict_cycles(ours)}")


if __name__ == "__main__":
    main()
