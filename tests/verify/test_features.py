"""The reference beyond plain products: it agrees with the textbook, and objects to a call that is slightly wrong."""

import math

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge import CheckFailed, registry
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.types import F32
from gemmforge.verify import Case, Placement, arguments, build, check, ranges
from gemmforge.verify.ranges import Range
from gemmforge_conformance.blends import Blend

DEVICE = registry.device("emulator:gfx942")
X = np.linspace(-30, 30, 961)
TEXTBOOK = {
    "relu": np.where(X > 0, X, 0),
    "silu": X / (1 + np.exp(-X)),
    "gelu": X * (1 + np.array([math.erf(x / math.sqrt(2)) for x in X])) / 2,
    "gelu_tanh": X * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3))) / 2,
}


def allowed(function, x):
    with np.errstate(all="ignore"):
        return ranges.through(Epilogue.record(function, F32), [x])


@pytest.mark.parametrize("name", TEXTBOOK)
def test_a_recorded_activation_has_a_narrow_range_round_the_textbooks_value(name):
    found = allowed(compose(name), Range.point(X))
    assert found.loosened(2e-6, 1e-14).holds(TEXTBOOK[name]).all()
    assert (found.high - found.low <= 2e-5 * abs(X)).all()


def test_a_branch_that_rounding_could_turn_allows_both_and_a_pole_anything():
    x = Range(np.array([-2.0, -1.0, 1.0]), np.array([-1.0, 1.0, 2.0]))
    step = allowed(lambda value: gemmforge.math.where(value < 0, 5.0, 7.0), x)
    assert (step.low.tolist(), step.high.tolist()) == ([5, 5, 7], [5, 7, 7])
    assert allowed(lambda value: 1 / value, x).free.tolist() == [False, True, False]


def test_scales_differ_from_block_to_block_and_have_0xff_or_nothing_behind_them():
    case = Case(Blend("bf16", operands="mxfp4").problem, (33, 5, 100))
    scale = build(case.placed(Placement.ODD))["a_scale"]
    codes = scale.view.view(np.uint8)
    assert codes.shape == (33, 4) and np.diff(codes, axis=0).all() and np.diff(codes, axis=1).all()
    assert np.count_nonzero(scale.frame != 0xFF) == codes.size
    last = build(case)["b_scale"].view
    assert (last.ctypes.data + last.nbytes) % 1024 == 0


def test_a_stack_can_lie_past_4_gib():
    case = Case(Blend("bf16", work="batch").problem, (2, 3, 4), apart="d")
    assert arguments(case, build(case))["out"].strides[0] > 2**32


def changed(**changes):
    def multiply(a, b, **keywords):
        given = {"a": a, "b": b, **keywords}
        return gemmforge.matmul(**given | {name: change(given[name]) for name, change in changes.items()})

    return multiply


def spoiled(keyword, spoil):
    def multiply(a, b, **keywords):
        gemmforge.matmul(a, b, **keywords)
        spoil(keywords[keyword])

    return multiply


def rolled(part, axis):
    return lambda operand: operand.replace(**{part: np.roll(getattr(operand, part), 1, axis)})


def double(array):
    array *= 2


def bump(array):
    array += 1


def in_turn(a, b, *, out, **keywords):
    gemmforge.matmul(a[::-1], b, out=out, **keywords)


ROUTED = {"work": "routed", "epilogue": "gated"}
FAULTS = {
    "a neighbour's scale": ({"operands": "mxfp4"}, changed(b=rolled("scale", -1)), "are wrong"),
    "a neighbour's zero point": ({"operands": "f16.ordered"}, changed(b=rolled("zero_point", 0)), "are wrong"),
    "another order": ({"operands": "f16.ordered"}, changed(b=rolled("order", -1)), "are wrong"),
    "another matrix of the batch": ({"work": "batch"}, in_turn, "are wrong"),
    "a row in the next group": (ROUTED, changed(offsets=lambda x: np.append(x[:-1] - 1, x[-1])), "are wrong"),
    "a row past the last group": ({"work": "groups"}, changed(offsets=lambda x: x + (x == x[-1])), "get no result"),
    "a stray row that is clamped": (ROUTED, changed(gather=lambda x: x.clip(0, 3 + 18)), "are wrong"),
    "the other triangle too": ({"work": "lower"}, changed(triangle=lambda _: None), "get no result"),
    "another gate": (ROUTED, changed(gate=lambda _: "interleaved"), "are wrong"),
    "GELU by tanh": (
        {"epilogue": "gelu", "output": "f32"},
        changed(epilogue=lambda _: gemmforge.math.gelu_tanh),
        "are wrong",
    ),
    "rounding to the nearest": ({"output": "u8.seeded"}, changed(seed=lambda _: None), "rounded upward"),
    "another zero point": ({"output": "u8.seeded"}, changed(out_zero_point=lambda x: x + 1), "are wrong"),
    "a wrong amax": ({"output": "e4m3.amax"}, spoiled("amax", double), r"amax\[0, 0\]"),
    "a wrong sum": ({"output": "sums"}, spoiled("b_sums", bump), "b_total"),
    "a wrong MX scale": ({"output": "mxfp4"}, spoiled("out", lambda out: bump(out.scale.view("u1"))), "d_scale"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_right_call_passes_and_a_slightly_wrong_one_does_not(fault):
    fields, multiply, message = FAULTS[fault]
    case = Case(Blend("bf16", **fields).problem, (19, 64, 70), alpha=0.75).tempered()
    check(case, DEVICE, gemmforge.matmul)
    with pytest.raises(CheckFailed, match=message):
        check(case, DEVICE, multiply)


@pytest.mark.parametrize("output", ["i8", "sums"])
def test_routed_results_have_scales_by_their_own_rows_and_sums_by_those_of_a(output):
    problem = Blend("bf16", work="routed", output=output).problem
    problem = attrs.evolve(problem, batching=attrs.evolve(problem.batching, scatter=output == "i8"))
    check(Case(problem, (9, 5, 24)).tempered(), DEVICE, gemmforge.matmul)


def test_a_guard_of_many_conditions_keeps_its_first_so_a_stray_row_writes_no_scale():
    """AMD's selector keeps few masks, and has to hold one while it works out the next."""
    check(
        Case(Blend("bf16", "routed", "mxfp8.mxfp4", "gated", "u4.blocks").problem, (35, 128, 139)),
        DEVICE,
        gemmforge.matmul,
    )
