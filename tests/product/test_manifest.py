"""Saved kernels: they come back whole, and a damaged one is refused with its cause."""

import json
from pathlib import Path

import numpy as np
import pytest

import gemmforge


@pytest.fixture
def kernel(toy):
    return gemmforge.generate("toy", dtype="f16", out_dtype="f32", layout="crc", shape="3x4x5", epilogue="bias")


def test_a_kernel_survives_moving_and_reformatting(kernel, tmp_path):
    paths = kernel.write(tmp_path / "a folder")
    paths["manifest"].write_text(json.dumps(json.loads(paths["manifest"].read_text()), indent=1), "utf-16")
    paths["assembly"].write_text(kernel.assembly, "utf-8-sig", newline="\r\n")
    moved = (tmp_path / "a folder").rename(tmp_path / "elsewhere")
    assert gemmforge.load(moved / paths["manifest"].name) == kernel


def test_files_of_version_1_open_and_run(toy):
    kernel = gemmforge.load(Path(__file__).with_name("version_1") / "kernel.json")
    a, b = np.ones((3, 5), np.float16), np.ones((5, 2), np.float16)
    assert kernel.strategy.tile == (16, 8, 8) and (kernel(a, b, bias=b[0], device="toy:0") == 6).all()


def test_different_kernels_do_not_overwrite_each_other(kernel, tmp_path):
    other = gemmforge.generate("toy", dtype="f16", out_dtype="f32", layout="crc", epilogue="bias", strategy="stages=3")
    assert [gemmforge.load(path) for path in [kernel.save(tmp_path), other.save(tmp_path)]] == [kernel, other]


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("manifest", lambda data: data[:99], "not a kernel's manifest"),
        ("manifest", lambda data: b"[]", "not a kernel's manifest"),
        ("manifest", lambda data: b"[" * 100_000, "not a kernel's manifest"),
        ("manifest", lambda data: data.replace(b'"version": 1', b'"version": 2'), "upgrade gemmforge"),
        ("manifest", lambda data: data.replace(b'"crc"', b'"rrr"'), "values have changed"),
        ("binary", lambda data: data[:-1], "hsaco has changed"),
        ("assembly", lambda data: data + b"nop", r"\.s has changed"),
        ("binary", None, "cannot read .*hsaco"),
    ],
)
def test_damage_is_named(kernel, tmp_path, part, damage, message):
    paths = kernel.write(tmp_path)
    if damage:
        paths[part].write_bytes(damage(paths[part].read_bytes()))
    else:
        paths[part].unlink()
    with pytest.raises(gemmforge.RequestError, match=message):
        gemmforge.load(paths["manifest"])


def test_a_name_is_a_c_identifier(kernel, tmp_path):
    assert kernel.save(tmp_path, "my_gemm") == tmp_path / "my_gemm.json"
    with pytest.raises(gemmforge.RequestError, match="not a C identifier"):
        kernel.save(tmp_path, "../up")
