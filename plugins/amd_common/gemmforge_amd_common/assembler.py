"""Assembles and links a code object with the LLVM inside the `ziglang` wheel, so that no ROCm is needed."""

import importlib.metadata
import importlib.util
import subprocess
import tempfile
from pathlib import Path

from gemmforge.errors import CheckFailed, Refusal, Unavailable


def version() -> str:
    return f"ziglang {importlib.metadata.version('ziglang')}"


def assemble(assembly: str, arch: str) -> bytes:
    """The loadable code object for `assembly`."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise Unavailable("AMD kernels are assembled by the ziglang package: pip install ziglang")
    zig = Path(package.origin).with_name("zig")
    with tempfile.TemporaryDirectory(prefix="gemmforge-") as folder:
        Path(folder, "kernel.s").write_text(assembly, encoding="utf-8")
        for arguments in (
            ["clang", "-target", "amdgcn-amd-amdhsa", f"-mcpu={arch}", "-c", "kernel.s", "-o", "kernel.o"],
            ["ld.lld", "-shared", "kernel.o", "-o", "kernel.hsaco"],
        ):
            done = subprocess.run([zig, *arguments], cwd=folder, capture_output=True, text=True, check=False)
            if "branch size exceeds" in done.stderr:
                raise Refusal(
                    "its code is too long for a branch to cross; a smaller tile or fewer edge cases is shorter"
                )
            if done.returncode:
                raise CheckFailed(f"LLVM rejects the generated {arch} assembly:\n{done.stderr[:2000]}")
        return Path(folder, "kernel.hsaco").read_bytes()
