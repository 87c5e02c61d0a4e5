"""Assembles and links a code object with the LLVM inside the `ziglang` wheel, so that no ROCm is needed."""

import importlib.metadata
import importlib.util
from pathlib import Path

from gemmforge.errors import CheckFailed, Refusal, Unavailable
from gemmforge.machine import toolchain


def version() -> str:
    return f"ziglang {importlib.metadata.version('ziglang')}"


def assemble(assembly: str, arch: str) -> bytes:
    """The loadable code object for `assembly`."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise Unavailable("AMD kernels are assembled by the ziglang package: pip install ziglang")
    zig = str(Path(package.origin).with_name("zig"))
    commands = (
        [zig, "clang", "-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", "-c", "kernel.s", "-o", "kernel.o"],
        [zig, "ld.lld", "-shared", "kernel.o", "-o", "kernel.hsaco"],
    )
    binary, log = toolchain.run("kernel.s", assembly, commands, "kernel.hsaco")
    if "branch size exceeds" in log:
        raise Refusal("its code is too long for a branch to cross; a smaller tile or fewer edge cases is shorter")
    if binary is None:
        raise CheckFailed(f"LLVM rejects the generated {arch} assembly:\n{log[:2000]}")
    return binary
