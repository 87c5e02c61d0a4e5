"""The HIP device through the real hip-python, against a stand-in for the runtime library."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gemmforge_amd_common import hip

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("hip"), reason="needs the extra `hip`")


def build(source, library):
    """Without libc, which zig would take half a minute to build."""
    library.parent.mkdir(parents=True, exist_ok=True)
    zig, compiled = [sys.executable, "-m", "ziglang"], library.with_suffix(".o")
    subprocess.run([*zig, "clang", "-fPIC", "-fno-stack-protector", "-c", source, "-o", compiled], check=True)
    subprocess.run([*zig, "ld.lld", "-shared", compiled, "-o", library], check=True)
    return library


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Named and placed as in a ROCm build of torch, where hip-python would not look."""
    return build(HERE / "standin.c", tmp_path_factory.mktemp("site") / "torch" / "lib" / "libamdhip64.so")


@pytest.mark.parametrize("scenario", ["session", "radeon", "experts", "failing_chip", "no_gpu"])
def test_scenario(scenario, library, tmp_path):
    (tmp_path / "rocm" / "lib").mkdir(parents=True)
    shutil.copy(library, tmp_path / "rocm" / "lib")  # a second runtime, whose null handler ends whoever calls it
    environment = os.environ | {"GEMMFORGE_CACHE_DIR": str(tmp_path), "ROCM_PATH": str(tmp_path / "rocm")}
    command = [sys.executable, HERE / "scenarios.py", scenario, library]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_the_runtime_that_torch_will_load_is_taken(library, monkeypatch):
    if hip._shared_runtime():
        pytest.skip("this machine has a HIP runtime")
    (library.parents[1] / "__init__.py").touch()
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(library.parents[2])
    assert hip._shared_runtime() == str(library)


def test_without_a_runtime_the_reason_is_given():
    try:
        names = hip.HIP.names()
    except hip.Unavailable as error:
        assert "install ROCm" in str(error) or "finds no GPU" in str(error)
    else:
        pytest.skip(f"this machine has {names}")
