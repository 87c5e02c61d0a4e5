"""A generated kernel that loses a wait, a barrier, a fence or a mask is caught."""

import functools
import re

import attrs
import pytest

import gemmforge
from gemmforge.core.problem import Problem
from gemmforge.core.types import BF16
from gemmforge.errors import CheckFailed
from gemmforge.verify import Case, Placement, check
from gemmforge_nvidia_hopper.emulator import EmulatedHopper

# Small tiles and a short ring, so that slots and staging memory are reused within a small problem.
KERNELS = {
    "aligned": ("tile=128x32x64,cluster=2x1,edges=tma/tma/tma", Case(Problem(), (200, 88, 200))),
    "large": ("tile=128x256x64,cluster=1x1,edges=tma/tma/tma", Case(Problem(), (8, 8, 8))),  # trades registers
    "shifted": (
        "tile=64x32x64,cluster=1x1,chunk=16,edges=shift/realign/shift",
        Case(Problem(c=BF16), (70, 41, 139)).placed(Placement.ODD),
    ),
}


class Mutating(EmulatedHopper):
    """Deletes what a pattern matches from the PTX, and keeps the result out of any cache of loaded modules."""

    def __init__(self, pattern):
        super().__init__(units=2)
        self.pattern = pattern

    def load(self, module):
        return module

    def execute(self, module, launch, memory):
        text = re.sub(self.pattern, "", module.assembly, flags=re.MULTILINE)
        super().execute(super().load(attrs.evolve(module, assembly=text)), launch, memory)


def run(kernel, pattern):
    strategy, case = KERNELS[kernel]
    multiply = functools.partial(gemmforge.matmul, strategy=strategy + ",swap=no,stages=2,resident=1,overlap=none")
    return check(case, Mutating(pattern), multiply)


def line(text):
    return rf"^.*{text}.*$"


def guard(opcode):
    return rf"@\S+ (?={opcode})"


@pytest.mark.parametrize("kernel", KERNELS)
def test_intact(kernel):
    assert run(kernel, "").error == 0


RING = "may not have landed|may still read|more arrivals|two phases early|races with the read"


@pytest.mark.parametrize(
    ("kernel", "pattern", "finding"),
    [
        ("aligned", line(r"bra\.uni \S*wait"), RING),
        ("aligned", line(r"mbarrier\.arrive\.expect_tx"), "deadlock"),
        ("aligned", line(r"mbarrier\.arrive\.shared"), "deadlock"),
        ("aligned", guard(r"mbarrier\.arrive\.shared"), RING + "|deadlock"),
        ("aligned", line(r"fence\.mbarrier_init"), "initialization"),
        ("aligned", line(r"barrier\.cluster"), "initializ"),
        ("aligned", r"// drain the ring[\s\S]*?(?=^end_)", "exit"),
        ("aligned", line(r"wgmma\.fence"), "no wgmma.fence"),
        ("aligned", line(r"wgmma\.commit_group"), "wgmma at line .* may still read"),
        ("aligned", line(r"wgmma\.wait_group\S* 1"), "wgmma at line .* may still read"),
        ("aligned", line(r"wgmma\.wait_group\S* 0"), "wgmma in flight|wgmma at line .* may still read"),
        ("aligned", line(r"fence\.proxy\.async"), "no fence.proxy.async"),
        ("aligned", line(r"bar\.sync"), "races with the write"),
        ("aligned", line(r"cp\.async\.bulk\.commit_group"), "TMA store at line .* may still read"),
        ("aligned", line(r"cp\.async\.bulk\.wait_group"), "TMA store at line .* may still read"),
        ("large", line(r"setmaxnreg\.dec"), "deadlock.*setmaxnreg"),
        ("aligned", line(r"griddepcontrol\.wait"), "before griddepcontrol.wait"),
        ("shifted", line(r"bra\.uni \S*wait"), RING),
        ("shifted", line(r"wgmma\.wait_group"), "wgmma in flight|may still read"),
        ("shifted", line(r"bar\.sync 0"), "initializ"),
        ("shifted", line(r"bar\.sync [^0]"), "races with the (write|read)"),
        ("shifted", guard(r"ld\.global\S*\.v4"), "a read of 16 bytes"),
        ("shifted", guard(r"ld\.global\S*\.b16"), "a read of 2 bytes"),
        ("shifted", guard(r"st\.global\S*\.v4"), "a write of 16 bytes"),
        ("shifted", guard(r"st\.global\S*\.b16"), "a write of 2 bytes"),
    ],
)
def test_mutation_is_caught(kernel, pattern, finding):
    with pytest.raises(CheckFailed, match=finding):
        run(kernel, pattern)
