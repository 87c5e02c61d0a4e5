"""Runs Intel's assembler and compiler, from where `.ci/intel-tools` puts them."""

import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("GEMMFORGE_INTEL_TOOLS") or _CACHE / "gemmforge-intel-tools") / "bin"
MISSING = "" if (FOLDER / "ocloc").exists() else "needs Intel's iga64 and ocloc: run .ci/intel-tools"
PLATFORMS = {"xe-hpg": "xehpg", "xe-hpc": "xehpc", "xe2": "xe2"}
DEVICES = {"xe-hpg": "dg2", "xe-hpc": "pvc", "xe2": "bmg"}


def run(tool: str, *arguments: str, given: bytes = b"", check: bool = True) -> tuple[str, dict[str, bytes]]:
    """Runs a tool in a folder that holds the file `given`. Returns what it printed, and the files there by name."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "given").write_bytes(given)
        done = subprocess.run([FOLDER / tool, *arguments], cwd=folder, capture_output=True, text=True, check=False)
        if check and done.returncode:
            raise RuntimeError(f"{tool} failed:\n{done.stdout}{done.stderr}")
        files = {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        return done.stdout + done.stderr, files


@cache
def assemble(text: str, arch: str, *options: str) -> bytes:
    """Machine code from IGA syntax; only instructions marked `{Compacted}` are compacted."""
    return run("iga64", "-a", f"-p={PLATFORMS[arch]}", *options, "given", "-o", "out", given=text.encode())[1]["out"]


def disassemble(code: bytes, arch: str, *options: str) -> str:
    return run("iga64", "-d", f"-p={PLATFORMS[arch]}", *options, "given", "-o", "out", given=code)[1]["out"].decode()


@cache
def compile_opencl(source: str, arch: str, options: str = "") -> bytes:
    """The zebin of an OpenCL C program."""
    flags = ("-device", DEVICES[arch], "-options", f"-cl-std=CL3.0 {options}", "-output", "out", "-output_no_suffix")
    return run("ocloc", "compile", "-file", "given", *flags, given=source.encode())[1]["out.bin"]


def dump(zebin: bytes, arch: str) -> tuple[str, dict[str, bytes]]:
    """What `ocloc disasm` says of a zebin, and its sections by name, such as `.text.NAME.asm` and `.ze_info`."""
    return run("ocloc", "disasm", "-file", "given", "-device", DEVICES[arch], "-dump", "sections", given=zebin)
