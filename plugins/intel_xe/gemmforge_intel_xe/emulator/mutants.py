"""Binaries that lack one kind of synchronization, for the conformance suite to show that each is caught."""

from collections.abc import Callable, Collection, Iterator

import attrs

from gemmforge.core.kernel import Module
from gemmforge_intel_xe.reader.instruction import Instruction
from gemmforge_intel_xe.reader.zebin import WORD, Kernel, read

_NOP = 0x60


def _sends(instruction: Instruction, target: str, operation: str) -> bool:
    return bool(
        instruction.message and (instruction.message.target, instruction.message.operation) == (target, operation)
    )


def _shares(kernel: Kernel) -> bool:
    """Otherwise a barrier only keeps threads in step, and the result does not depend on it."""
    return any(_sends(each, "slm", "store") for each in kernel.instructions.values())


def _is_distance(instruction: Instruction, kernel: Kernel) -> bool:
    return bool(instruction.annotation.distance) and not instruction.annotation.use and instruction.function != "bar"


def _is_wait(instruction: Instruction, kernel: Kernel) -> bool:
    waits = instruction.annotation.use in ("src", "dst") or instruction.function in ("allrd", "allwr")
    return waits and instruction.function != "bar"


def _is_barrier(instruction: Instruction, kernel: Kernel) -> bool:
    return (instruction.function == "bar" or _sends(instruction, "gateway", "barrier")) and _shares(kernel)


def _is_fence(instruction: Instruction, kernel: Kernel) -> bool:
    return _sends(instruction, "slm", "fence") and bool(kernel.stated("barrier_count"))


_KINDS: dict[str, Callable[[Instruction, Kernel], bool]] = {
    "distances": _is_distance,
    "waits for tokens": _is_wait,
    "barriers": _is_barrier,
    "fences": _is_fence,
}


def mutants(module: Module, functions: Collection[str]) -> Iterator[tuple[str, Module]]:
    kernels = [kernel for kernel in read(module.binary, module.assembly).values() if kernel.name in functions]
    for kind, chosen in _KINDS.items():
        binary = bytearray(module.binary)
        for kernel in kernels:
            field = (0x3FF if kernel.chip.wide else 0xFF) << 8  # the scoreboard's
            for at, instruction in kernel.instructions.items():
                if chosen(instruction, kernel):
                    place = slice(kernel.position + at * WORD, kernel.position + (at + 1) * WORD)
                    dropped = instruction.opcode == "sync" or instruction.annotation.use == "set"
                    bits = _NOP if dropped else int.from_bytes(binary[place], "little") & ~field
                    binary[place] = bits.to_bytes(WORD, "little")
        if binary != module.binary:
            yield kind, attrs.evolve(module, binary=bytes(binary))
