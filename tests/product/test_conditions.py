"""An entry's condition is asked of every call, and must turn down those that break the entry's own promises."""

import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.expr import evaluate
from gemmforge.core.problem import ALIGNED, MAX_SIZE, Batching, Problem, Shape
from gemmforge.core.scaling import Scaling
from gemmforge.core.types import BF16, E4M3, U4, U8
from gemmforge.runtime import dense

WEIGHTS = {"b": U4, "scaling": (None, Scaling((1, 128), BF16, U8))}  # which a pass expands to bf16 first


@pytest.mark.parametrize(
    ("arch", "fields", "edge"),
    [
        ("gfx942", {"layout": "crr"}, "shift-pointer"),
        ("gfx950", {}, "reline"),
        ("gfx950", WEIGHTS, "reline"),
        ("sm90", {"a": E4M3, "b": E4M3, "layout": "crr"}, "transpose"),
    ],
)
def test_an_entry_that_copies_stacks_turns_other_calls_down(arch, fields, edge):
    backend, problem = registry.backend(arch), Problem(batching=Batching(1), shape=Shape(512, 512, 512), **fields)
    ranked = planner.rank(backend, problem, ALIGNED, {"edges": ("auto", edge, "auto")} if edge != "reline" else {})
    strategy = next(x for x, _ in ranked if x.edges[1] == edge and (problem.b != U4 or x.scales[1] == "bf16"))
    entry, _ = planner.write(backend, problem, ALIGNED, strategy)
    call = dense.dense_call(problem) | {"units": backend.target.units}
    changes = [{"b_stride0": call["b_stride0"] + 4}, {"ldb": call["ldb"] + 2}, {"ldb": 1 << 33}, {"b": 4}]
    changes += [dict.fromkeys("mnk", MAX_SIZE)]
    assert [evaluate(entry.condition, call | each) for each in ({}, *changes)] == [1, 0, 0, 0, 0, 0]


def test_a_generated_kernel_serves_a_stack_whose_matrices_are_unaligned():
    strategy = "tile=64x64x32,edges=shift-pointer/shift-pointer/auto"
    kernel = gemmforge.generate("gfx942", dtype="f16", batch=2, layout="crr", strategy=strategy)
    room = np.random.default_rng(0).integers(-2, 3, (2, 16 * 24 + 2)).astype(np.float16)
    b = room[:, :-2].reshape(2, 16, 24)
    np.testing.assert_array_equal(kernel(b.swapaxes(1, 2), b, device="emulator:gfx942"), b.swapaxes(1, 2) @ b)
