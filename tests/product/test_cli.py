"""The commands, with the real generator and emulators."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import cli


@pytest.fixture
def command(capsys):
    def run(line, *more):
        with pytest.raises(SystemExit) as stopped:
            cli.main([*line.split(), *map(str, more)])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("arch", ["mi355x", "h100"])
def test_a_generated_kernel_loads_and_runs(command, tmp_path, arch):
    status, out, _ = command(f"generate --arch {arch} --shape 200x200x256 --epilogue bias --json -o", tmp_path / "a b")
    (report,) = json.loads(out)["kernels"]
    kernel = gemmforge.load(report["manifest"])
    assert status == 0 and kernel == gemmforge.generate(arch, shape=(200, 200, 256), epilogue="bias")
    assert Path(report["binary"]).read_bytes() == kernel.binary and kernel.binary.startswith(b"\x7fELF")
    assert Path(report["assembly"]).read_text() == kernel.assembly and report["strategy"] == str(kernel.strategy)

    draw = np.random.default_rng(0)
    a, b, bias = (draw.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((33, 37), (37, 19), 19))
    got = kernel(a, b, bias=bias, device=f"emulator:{arch}")
    np.testing.assert_array_equal(got.astype(float), a.astype(float) @ b.astype(float) + bias.astype(float))
    status, out, _ = command(f"run --device emulator:{arch} --shape 40x24x72 --beta 2 --manifest", report["manifest"])
    assert status == 0 and "passed" in out and "emulated" in out


def test_run_reports_a_right_and_a_wrong_result(command, toy):
    line = "run --device toy:0 --shape 5x6x7 --dtype float16 --layout crc --beta 2 --epilogue bias --json"
    status, out, _ = command(line)
    assert status == 0 and 0 < json.loads(out)["error"] <= 1 and toy.chip.calls[0]["layout"] == "crc"
    toy.chip.error = 1
    status, out, err = command(line)
    assert status == 1 and not json.loads(out)["passed"] and "30 of 30 elements are wrong" in err


def test_listings(command):
    assert "mi355x" in command("archs")[1] and "emulator:gfx950" in command("devices")[1]
    support = {each["name"]: each["support"] for each in json.loads(command("archs --json")[1])["archs"]}
    assert (support["gfx950"]["mxfp4"], support["gfx90a"]["mxfp4"]) == ("matrix", "bf16")
    assert "run: " in next(line for line in command("archs")[1].splitlines() if line.startswith("sm90"))
    devices = json.loads(command("devices --json")[1])
    assert {"emulator:gfx90a", "emulator:sm90"} <= {device["name"] for device in devices["devices"]}
    assert all(each["reason"] for each in devices["unavailable"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --arch gfx951", "did you mean gfx950"),
        ("generate --arch gfx950 --dtype bf17", "the types are"),
        ("generate --arch gfx950 --dtype tf32", "convert exactly to f32"),
        ("generate --arch gfx950 --layout nt", "such as rcr"),
        ("generate --arch gfx950 --shape 12x12", "MxNxK"),
        ("generate --arch gfx950 --shape 1x1x9999999999", "out of range"),
        ("generate --arch gfx950 --epilogue bias,nonsense", "its words are bias, relu"),
        ("generate --arch gfx950 --strategy tile=8", "3 values"),
        ("run --device emulator:gfx950 --shape 2000000x2000000x8", "GiB"),
        ("run --device emulator:gfx950 --shape 1x1x1 --manifest absent.json", "cannot read absent.json"),
        ("run --device emulator:gfx950 --shape 1x1x1 --alpha 1e39", "finite in f32"),
        ("run --device cuda:99 --shape 1x1x1", "cuda:99"),
        ("conform --device emulator:nothing", "gfx950"),
    ],
)
def test_a_request_that_cannot_be_served_gets_a_line_and_status_2(command, line, message):
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_start_up_imports_no_array_library():
    script = "import sys, gemmforge.cli; assert not {'numpy', 'torch', 'rich', 'pluggy'} & set(sys.modules)"
    script += "; gemmforge.generate, gemmforge.registry.backend('gfx950'); import gemmforge.runtime.trial"
    script += "; gemmforge.verify.ranges.limits(gemmforge.core.types.F16); assert 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", ["generate", "run", "conform", "tune", "bench"])
def test_commands_that_hold_arrays_collect_as_usual(command, monkeypatch):
    raised = []
    monkeypatch.setattr("sys.argv", ["gemmforge", command, "--help"])
    monkeypatch.setattr("gc.set_threshold", raised.append)
    monkeypatch.setattr("atexit.register", lambda _: None)
    with pytest.raises(SystemExit):
        cli.main()
    assert bool(raised) == (command == "generate")
