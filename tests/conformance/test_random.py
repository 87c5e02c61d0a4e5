"""`gemmforge conform --random`: a slice of it, its counts, and what it has found."""

import shlex

import numpy as np
import pytest

import gemmforge
import gemmforge_conformance
from gemmforge import registry
from gemmforge.core.types import BF16
from gemmforge.runtime import dispatch, options
from gemmforge.verify import Guarded, Placement


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(registry, "is_installed", lambda: False)  # so that it runs in this process
    return lambda arch, **more: gemmforge_conformance.run([f"emulator:{arch}"], random=20, quiet=True, **more)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "xe2", "sm90"])
def test_a_slice(run, arch):
    report = run(arch, seed=1)
    assert not report["failures"]
    assert (report["products"], report["kernels"]) == (20, 1)


def test_a_traceback_is_no_refusal(run, monkeypatch):
    errors = [gemmforge.Refusal("too large"), gemmforge.Refusal("too small"), KeyError("unforeseen")]

    def build(*_):
        raise errors.pop(0)

    monkeypatch.setattr(dispatch, "entry_kernel", build)
    report = run("gfx1100", case="/drawn-few-units")
    (failure,) = report["failures"]
    assert not errors and report["refused"] >= 2 and not (report["products"] or report["kernels"])
    assert "KeyError: 'unforeseen'" in failure["message"] and "strategy: tile=" in failure["message"]
    assert shlex.split(failure["reproducer"])[6:] == ["--random", "20", "--case", "/random-1/drawn-few-units"]


def test_slack_keeps_a_placement_s_alignment():
    view = Guarded(BF16, (3, 5), False, Placement.BY_4, slack=(2, 3)).view
    assert (view.ctypes.data % 256, view.strides[0]) == (12, 24)


def test_an_integer_epilogue_reads_no_floats():
    assert options.problem("i8", groups=2, epilogue="row_scale").batching.row_scale.numpy == np.int32
    with pytest.raises(gemmforge.RequestError, match="would lose its fraction"):
        options.problem("i8", epilogue=lambda value, factor: value * factor, inputs=("f32:n",))
