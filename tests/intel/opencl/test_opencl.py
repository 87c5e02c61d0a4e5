"""The OpenCL device through the real pyopencl and ICD loader, against a stand-in for Intel's driver."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("pyopencl"), reason="needs the extra `opencl`")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library, zig = tmp_path_factory.mktemp("driver") / "standin.so", [sys.executable, "-m", "ziglang"]
    subprocess.run([*zig, "clang", "-fPIC", "-c", HERE / "standin.c", "-o", f"{library}.o"], check=True)
    subprocess.run([*zig, "ld.lld", "-shared", f"{library}.o", "-o", library], check=True)
    return library


@pytest.mark.parametrize("scenario", ["session", "lists", "failing_chip", "other_gpu", "no_driver"])
def test_scenario(scenario, library, tmp_path):
    environment = os.environ | {"GEMMFORGE_CACHE_DIR": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, HERE / "scenarios.py", scenario, library]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.full
@pytest.mark.parametrize(("product", "engines"), [("dg2", "8x4x16"), ("pvc", "8x8x8"), ("bmg", "5x4x8")])
def test_intels_own_driver_loads_and_queues(product, engines, intel):
    """Its debug keys give it a chip that runs nothing. It needs a newer C library than the host may have."""
    libraries = intel.FOLDER.parent / "root/usr/lib/x86_64-linux-gnu"
    keys = {"NEOReadDebugKeys": "1", "SetCommandStreamReceiver": "5"}
    keys |= {"ProductFamilyOverride": product, "HardwareInfoOverride": engines}
    off = ("UseAubStream", "EnableTimestampWaitForQueues", "EnableTimestampWaitForEvents", "NEO_CACHE_PERSISTENT")
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, sys.executable, HERE / "on_intel.py"]
    keys |= dict.fromkeys(off, "0") | {"OCL_ICD_VENDORS": str(libraries / "intel-opencl/libigdrcl.so")}
    done = subprocess.run(command, env=os.environ | keys, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
