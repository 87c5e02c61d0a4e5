"""An engineer's whole path, outside the checkout: shapes, a library, CMake, and a run on a stand-in runtime."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SHAPES = ["8x64x256", "37x21x75x3", "5x6x0"]


@pytest.mark.parametrize("arch", ["gfx950", "xe2"])
def test_from_shapes_to_a_program(arch, tmp_path, succeed):
    project = Path(shutil.copytree(HERE.parents[1] / "examples" / "cmake", tmp_path / "my project"))
    command = ["generate", "--arch", arch, "--from", "shapes.csv", "-o", "generated", "--tolerance", 50, "--json"]
    report = json.loads(succeed("gemmforge", *command, cwd=project))
    assert len(report["problems"]) == 3 and not report["unserved"]

    runtime, stand_ins = tmp_path / "libstandin.so", HERE / "stand_ins"
    if arch == "gfx950":
        source, options = HERE.parent / "hip", [f"-Dhip_DIR={stand_ins}", f"-DSTAND_IN={runtime}"]
    else:
        pytest.importorskip("pyopencl")
        (loader,) = Path(importlib.util.find_spec("pyopencl").origin).parent.glob(".libs/libOpenCL*")
        source = HERE.parent / "intel" / "opencl"
        options = [f"-DOpenCL_INCLUDE_DIR={stand_ins}", f"-DOpenCL_LIBRARY={loader}"]
    succeed("cc", "-shared", "-fPIC", source / "standin.c", "-o", runtime)
    # The stand-ins answer from Python, so the program is linked as a library that Python can load.
    options += ["-DCMAKE_C_FLAGS=-fPIC -Wall -Wextra -Werror", "-DCMAKE_EXE_LINKER_FLAGS=-shared"]
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    succeed(cmake, "-S", ".", "-B", "build", *options, cwd=project)
    succeed(cmake, "--build", "build", cwd=project)

    kernels = project / "generated" / "gemmlib_kernels"
    lines = succeed(sys.executable, HERE / "run_demo.py", arch, runtime, project / "build" / "demo", kernels, *SHAPES)
    assert [line.rpartition(": ")[2] for line in lines.splitlines()] == ["0 wrong"] * len(SHAPES)
    assert len({line.split()[4] for line in lines.splitlines()}) > 1, "the sizes take different kernels"
