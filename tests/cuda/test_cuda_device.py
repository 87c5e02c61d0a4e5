"""The CUDA device, through the real binding, against a stand-in driver library."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmforge
from gemmforge_nvidia_hopper.cuda_launch import patches

HERE = Path(__file__).parent


def test_against_the_stand_in(tmp_path):
    """A process loads one libcuda for good, so the checks run in a process of their own."""
    pytest.importorskip("cuda.bindings")
    library = tmp_path / "libcuda.so.1"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, HERE / "libcuda.c", "-o", library], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "stand_in_checks.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("m", "n", "k"), [(255, 255, 255), (2048, 4099, 256), (2047, 2048, 2047)])
def test_generated_launches_can_be_patched(m, n, k):
    """One that cannot is still right, but is evaluated and encoded again in every call."""
    a, b = np.empty((m, k), np.float16), np.empty((n, k), np.float16).T
    (entry,) = gemmforge.kernel_for(a, b, device="emulator:sm90").entries
    assert all(map(patches, entry.launches))
