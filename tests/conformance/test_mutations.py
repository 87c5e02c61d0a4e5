"""A CDNA kernel that has lost a wait, a barrier, a mask or a hazard nop fails the suite's default checks."""

import re

import attrs
import pytest

from gemmforge import CheckFailed, registry
from gemmforge.core.types import BF16, F32
from gemmforge_conformance import suite
from gemmforge_conformance.crossing import Row
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Subject

CHIPS = [("gfx950", "aligned"), ("gfx942", "odd")]


def without_masks(text):
    return re.sub(r"v_cndmask_b32 (\w+), [^,]+, ([^,]+),.*", r"v_mov_b32 \1, \2", text)


def without_first(pattern):
    return lambda text: re.sub(pattern, "", text, count=1)


# The comment that opens a block, what is done to that block, and what has to be said about it.
MUTATIONS = {
    "wait for global loads": ("main loop", lambda text: re.sub(r"vmcnt\(\d+\)", "vmcnt(63)", text), "in flight|wait"),
    "wait for LDS": ("main loop", without_first(r"s_waitcnt lgkmcnt.*"), "in flight|wait|barrier"),
    "barrier": ("main loop", without_first("s_barrier"), "race|barrier"),
    "hazard nop": ("epilogue", without_first("s_nop.*"), "hazard"),
    "load mask": ("prologue", without_masks, "a read of .* is outside"),
    "K mask": ("K tail", without_masks, "is nan"),
    "store mask": ("epilogue", without_masks, "a write of .* is outside|stored|wrong"),
}


def run_default_checks(arch, alignment, mutate, monkeypatch):
    device = registry.device(f"emulator:{arch}")
    wishes = {"tile": (64, 64, 64), "edges": ("bounds",) * 3}
    subject = Subject("mutant", [Row((BF16, BF16, F32), 1, "rcr", alignment, "plain", "small")], [wishes])
    kernel = subject.kernel(device)
    module = attrs.evolve(kernel.module, assembly=mutate(kernel.module.assembly))
    monkeypatch.setattr(Subject, "kernel", lambda self, device: attrs.evolve(kernel, module=module))
    for check in suite.checks(device, subject, Selection()):
        check.run()


@pytest.mark.parametrize(("arch", "alignment"), CHIPS)
def test_the_kernel_itself_passes(arch, alignment, monkeypatch):
    run_default_checks(arch, alignment, lambda text: text, monkeypatch)


@pytest.mark.parametrize(("arch", "alignment"), CHIPS)
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_mutant_is_caught(mutation, arch, alignment, monkeypatch):
    comment, change, finding = MUTATIONS[mutation]

    def mutate(text):
        mutant = re.sub(rf"(?s)\t; {comment}\n.*?(?=\t; |\Z)", lambda block: change(block[0]), text)
        assert mutant != text
        return mutant

    with pytest.raises(CheckFailed, match=finding):
        run_default_checks(arch, alignment, mutate, monkeypatch)
