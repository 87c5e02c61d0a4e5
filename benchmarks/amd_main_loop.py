"""Counts the instructions of the default bf16 main loop on each AMD target, beside Triton's best configuration.

python benchmarks/amd_main_loop.py [ARCH ...]

No chip says which of Triton's configurations is fastest, so its best is the one with the fewest ALU instructions of
those that fit LDS and do not spill. Its kernels serve only multiples of the tile's depth, and ours any k.
"""

import sys

import ml_dtypes
import numpy as np
from amd_census import UNIT, census, dual_issued
from amd_peer import compile_triton, gemm, tensor_gemm
from rich.console import Console
from rich.table import Table

import gemmforge
from gemmforge import registry
from gemmforge_amd_common.emulator import AmdEmulator

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250")
TILES = ((128, 128, 64), (256, 128, 64), (256, 256, 32), (256, 256, 64), (256, 256, 128))


def triton_loops(arch: str):
    target = registry.target(arch)
    lanes, functions = target.atoms[0].lanes, (gemm, tensor_gemm) if arch == "gfx1250" else (gemm,)
    for tile in TILES:
        for waves in (4, 8, 16):
            fills = 128 <= tile[0] * tile[1] // (waves * lanes) < target.registers
            for function in functions if fills and 2 * sum(tile[:2]) * tile[2] <= target.shared_bytes else ():
                kernel = compile_triton(False, arch, tile, waves, function)
                counts = census(kernel.asm["amdgcn"], tile)
                if kernel.metadata.shared <= target.shared_bytes and not counts["spill instructions"]:
                    yield f"{'x'.join(map(str, tile))}, {waves} waves{', tensors' * (function is tensor_gemm)}", counts


def conflict_cycles(arch: str, kernel: gemmforge.Kernel) -> int:
    device, operand = AmdEmulator(arch, profile=True), np.ones((256, 640), ml_dtypes.bfloat16)
    kernel(operand, operand.T, device=device)
    return sum(sum(launch.conflict_cycles.values()) for launch in device.statistics)


def compare(arch: str) -> None:
    kernel, theirs = gemmforge.generate(arch), dict(triton_loops(arch))
    tile = kernel.strategy.tile
    size, best = "x".join(map(str, tile)), min(theirs, key=lambda name: theirs[name]["all ALU"])
    columns = {f"gemmforge {size}": census(kernel.assembly, tile), f"Triton {best}": theirs[best]}
    if not best.startswith(f"{tile[0]}x{tile[1]}x"):
        alike = (name for name in theirs if name.startswith(f"{tile[0]}x{tile[1]}x"))
        columns |= {f"Triton {name}": theirs[name] for name in alike}
    table = Table(f"{arch}, for {UNIT} multiply-adds", *columns)
    for row in theirs[best]:
        table.add_row(row, *(f"{column[row]:.4g}" for column in columns.values()))
    Console().print(table)
    print(f"LDS bank conflict cycles of ours, emulated: {conflict_cycles(arch, kernel)}\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or ARCHS:
        compare(name)
    print(
        f"gfx1100 f32 FMAs that are dual-issued: {dual_issued(gemmforge.generate('gfx1100', dtype='f32').assembly):.1%}"
    )
