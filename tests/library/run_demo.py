"""Runs the CMake example's `main` here, where the stand-in runtimes live: ARCH RUNTIME DEMO KERNELS SHAPE..."""

import ctypes
import os
import runpy
import sys
from pathlib import Path

arch, library, demo, kernels, *shapes = sys.argv[1:]
tests = Path(__file__).parents[1]
if arch.startswith("gfx"):
    runtime = runpy.run_path(tests / "hip" / "standin.py")["Runtime"](library, [arch])
    runtime.sources = {path.read_bytes(): path.with_suffix(".s").read_text() for path in Path(kernels).glob("*.hsaco")}
else:
    os.environ["OCL_ICD_VENDORS"] = library
    lunar_lake = 20 << 22 | 4 << 14 | 4  # a sibling of the die that the binaries name
    runtime = runpy.run_path(tests / "intel" / "opencl" / "standin.py")["Driver"](library, [lunar_lake])
words = [word.encode() for word in ("demo", *shapes)]
status = ctypes.CDLL(demo).main(len(words), (ctypes.c_char_p * (len(words) + 1))(*words))
assert not runtime.complaints, "\n".join(runtime.complaints)
assert runtime.launches
sys.exit(status)
