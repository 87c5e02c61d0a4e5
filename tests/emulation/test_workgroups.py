"""Every emulator shuffles workgroups, and objects where two of one launch meet in global memory without an atomic."""

import numpy as np
import pytest

import gemmforge
from gemmforge import CheckFailed, registry
from gemmforge.core import lanes, planner
from gemmforge.core.expr import equal, variable
from gemmforge.core.formula import integer
from gemmforge.core.ir import WORKGROUP
from gemmforge.core.problem import MAX_ADDRESS, Problem
from gemmforge.core.types import BF16, F32, I32
from gemmforge.emulation import GlobalMemory, Owners
from gemmforge.runtime.host import HostArrays
from gemmforge.runtime.job import Job

ARCHES = ("gfx942", "gfx1250", "xe2", "sm90")
WORDS, FIRST, GROUPS = variable("d", hi=MAX_ADDRESS, divisor=4), equal(lanes.thread(), 0), 4
OWN, NEXT, TOTAL = WORDS + 4 * WORKGROUP, WORDS + 4 * ((WORKGROUP + 1) % GROUPS), WORDS + 4 * GROUPS


def leave(state):
    lanes.put(state, I32, OWN, [integer(WORKGROUP + 1)], FIRST)


def collect(state):
    state.emit(lanes.Atomic("max", *lanes.fetch(state, I32, NEXT), TOTAL, FIRST))


def update_the_next(state):
    state.emit(lanes.Atomic("max", integer(WORKGROUP), NEXT, FIRST))


def read_the_total(state):
    lanes.put(state, I32, TOTAL + 4 + 4 * WORKGROUP, lanes.fetch(state, I32, TOTAL), FIRST)


def collect_without_an_atomic(state):
    lanes.put(state, I32, TOTAL, lanes.fetch(state, I32, NEXT), FIRST)


def run(arch, *launches):
    def work(state):
        for number, steps in enumerate(launches):
            with state.after(f"pass{number}", GROUPS) as body:
                for step in steps:
                    step(body)

    device, words = registry.device(f"emulator:{arch}"), np.zeros(2 * GROUPS + 1, np.int32)
    kernel = planner.build_passes(registry.backend(arch), Problem(F32, F32, F32), work)
    HostArrays(device).run(Job.of(device, kernel, {}), {"d": words}, 1, 0)
    return words.tolist()


@pytest.mark.parametrize("arch", ARCHES)
def test_workgroups_may_meet_in_a_later_launch(arch):
    assert run(arch, [leave], [collect], [read_the_total]) == [1, 2, 3, 4, 4, 4, 4, 4, 4]


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("launches", "finding"),
    [
        ([[leave, collect]], r"workgroup \d reads .* that workgroup \d stores"),
        ([[leave], [collect, read_the_total]], "reads .* that an atomic updates"),
        ([[leave, update_the_next]], r"updates .* that workgroup \d stores"),
        ([[leave], [collect_without_an_atomic]], "both store"),
    ],
)
def test_a_lost_boundary_or_atomic_is_a_race(arch, launches, finding):
    with pytest.raises(CheckFailed, match=finding):
        run(arch, *launches)


@pytest.mark.parametrize("arch", ARCHES)
def test_a_product_whose_result_is_its_operand_is_a_race(arch):
    """Through the copy engines and block loads. `matmul` itself would copy."""
    device, (a, b) = registry.device(f"emulator:{arch}"), np.zeros((2, 128, 128), BF16.numpy)
    tile = "32x64x32,resident=0" if arch == "xe2" else "64x64x64,resident=1"
    kernel = gemmforge.kernel_for(a, b.T, device=device, strategy=f"tile={tile},split=1,stream=no").built
    call = dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldd"), 128) | {"ldc": 0, "reads_c": 0}
    with pytest.raises(CheckFailed, match=r"race: workgroup \d+ reads"):
        HostArrays(device).run(Job.of(device, kernel, call), {"a": a, "b": b.T, "d": a}, 1, 0)


def test_a_wide_read_is_a_race_only_if_some_of_its_bytes_are_anothers():
    def finding(start, width, reader):
        memory = GlobalMemory()
        base, owners = memory.allocate(64, "D"), Owners(memory)
        owners.record(base + np.array([0, 8, 12, 16]), 4, np.array([0, 0, 1, 0]), np.array(0), 0, 1)
        owners.load(np.array([base + start]), width, reader, 2)
        return owners.clash()

    assert not any(finding(*each) for each in ((0, 12, 0), (4, 4, 1), (12, 4, 1), (16, 16, 0)))
    assert all(finding(*each) for each in ((0, 13, 0), (8, 12, 0), (3, 1, 1), (15, 2, 0)))


def test_each_launch_has_another_order():
    first, second = (Owners(GlobalMemory(turn)).order(9).tolist() for turn in (0, 1))
    assert sorted(first) == sorted(second) not in (first, second) and first != second
