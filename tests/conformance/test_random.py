"""`gemmforge conform --random`: a slice of it, its counts, and what it has found."""

import shlex

import attrs
import numpy as np
import pytest

import gemmforge
import gemmforge_conformance
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import UNALIGNED
from gemmforge.core.types import BF16, I32
from gemmforge.runtime import dispatch, options
from gemmforge.runtime.reading import Reading
from gemmforge.runtime.views import View
from gemmforge.verify import Case, Guarded, Placement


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


@pytest.mark.parametrize(("types", "scales"), [("f16,u4", None), ("bf16,i8", "none,1x32:bf16")])
def test_the_origin_of_k_stays_beside_packed_codes_and_blocks_of_scales(types, scales):
    wishes = options.wishes("tile=32x64x64,swap=yes,edges=interleave/shift32/auto")
    wishes["scales"] = ("plain", "operand" if scales else "plain", "plain")
    ranking = planner.rank(registry.backend("sm90"), options.problem(types, scales=scales), UNALIGNED, wishes)
    assert not ranking.candidates and any("it moves" in reason for reason in ranking.refusals.values())


def test_blocks_and_sums_of_an_empty_k():
    codes, sums = np.zeros((2, 0), np.int8), np.zeros((2, 0), np.int32)
    a = gemmforge.Quantized("i8", codes, np.zeros((2, 0), np.float32), block=(1, 48), sums=sums)
    assert a.block == (1, 48)
    assert Reading().usable("a_sums", {"a_sums": View(0, sums.shape, sums.strides, I32)})


def test_a_stack_is_piled_for_an_entry_that_takes_it_as_one_matrix():
    problem, backend = options.problem("bf16", batch=3), registry.backend("sm90")
    wishes = options.wishes("tile=64x8x64,edges=shift32/realign/shift")
    entry, _ = planner.write(
        backend, problem, UNALIGNED, planner.rank(backend, problem, UNALIGNED, wishes).candidates[0][0]
    )
    case = Case(problem, (5, 6, 7)).fitted(entry)
    assert case.piled and case.served(entry) and not attrs.evolve(case, piled=False).served(entry)


@pytest.mark.parametrize("arch", ["gfx1100", "sm90"])
def test_an_empty_sum_is_zero_under_any_scale(arch):
    scales = np.array([[np.nan], [np.inf], [2]], np.float32)
    b = gemmforge.Quantized("i8", np.zeros((3, 0), np.int8), scales, block=(1, None))
    found = gemmforge.matmul(np.zeros((2, 0), np.float16), b.T, device=f"emulator:{arch}")
    assert found.tolist() == [[0, 0, 0]] * 2


def test_a_gate_of_one_column_is_widened_for_an_entry_that_takes_its_halves_as_one_matrix():
    problem, backend = options.problem("bf16", layout="ccc", epilogue="gated,silu"), registry.backend("sm90")
    wishes = options.wishes("tile=64x64x64,swap=yes,split=0,edges=realign/shift32/shift")
    entry, _ = planner.write(
        backend, problem, UNALIGNED, planner.rank(backend, problem, UNALIGNED, wishes).candidates[0][0]
    )
    assert Case(problem, (10, 1, 29)).fitted(entry).shape.n > 1
