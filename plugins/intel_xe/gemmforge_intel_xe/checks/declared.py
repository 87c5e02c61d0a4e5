"""Compares a kernel's code with what `.ze_info` declares for it."""

from collections.abc import Iterator

from gemmforge_intel_xe.checks.footprints import footprint
from gemmforge_intel_xe.reader.instruction import FILES
from gemmforge_intel_xe.reader.zebin import Kernel


def header(kernel: Kernel) -> Iterator[str]:
    chip = kernel.chip
    if kernel.stated("grf_count") not in (128, 256):
        yield "grf_count is 128 or 256"
    if kernel.stated("simd_size") not in (chip.grf // 4, 16, 32):
        yield f"{chip.name} does not dispatch a simd_size of {kernel.stated('simd_size')}"
    if kernel.stated("slm_size") > chip.slm:
        yield f"a workgroup has {chip.slm} bytes of shared memory at most"
    if kernel.stated("offset_to_skip_per_thread_data_load") % 64:
        yield "the second entry point is not at a multiple of 64 bytes"
    if kernel.stated("inline_data_payload_size") not in (0, 32):
        yield "inline data is 32 bytes"


def check(kernel: Kernel) -> Iterator[tuple[int, str]]:
    count, grf = kernel.stated("grf_count"), kernel.chip.grf
    for at, instruction in kernel.instructions.items():
        message = instruction.message
        if max(footprint(instruction, kernel.chip)).bit_length() > FILES["r"] + count * grf:
            yield at, f"the kernel has only {count} registers"
        if instruction.is_dpas and not kernel.stated("has_dpas"):
            yield at, "the kernel does not declare has_dpas"
        if message and message.is_atomic and not kernel.stated("has_global_atomics"):
            yield at, "the kernel does not declare has_global_atomics"
        if message and message.operation == "barrier" and not kernel.stated("barrier_count"):
            yield at, "the kernel declares no barrier"
        # Intel's compiler wants the last 16 registers, and oneDNN uses r127 in both modes.
        if instruction.end and instruction.sources[0].register(grf) < count - 16:
            yield at, "a thread ends from one of its last 16 registers"
