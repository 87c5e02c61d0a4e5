"""Checks a kernel on the chip before its first use there, if its target has only been emulated."""

import json

import attrs

import gemmforge
from gemmforge import verify
from gemmforge.core.kernel import Kernel
from gemmforge.core.launch import Entry
from gemmforge.core.problem import VECTOR, Problem
from gemmforge.core.strategy import Mode
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.runtime import cache, manifest
from gemmforge.verify import Case, Placement

_BY_ALIGNMENT = {VECTOR: Placement.PADDED, 8: Placement.BY_8, 4: Placement.BY_4}


def _fit(case: Case, problem: Problem, entry: Entry) -> Case:
    """The nearest case that the entry serves, aligned no better than it assumes."""
    sizes, facts, strategy = case.shape._asdict(), entry.facts, entry.strategy
    width = problem.dimensions("d")[1]
    sizes[width] += -sizes[width] % (facts.alignment(problem, "d") // problem.d.size)
    for name, tile, mode, own in zip("mnk", strategy.tile, strategy.remainders, problem.shape, strict=True):
        if mode in (Mode.IGNORE, Mode.KNOWN):
            sizes[name] += (own * (mode == Mode.KNOWN) - sizes[name]) % tile
    placements = {
        name: _BY_ALIGNMENT.get(facts.alignment(problem, name), Placement.ODD)
        for name in "abcd"
        if getattr(problem, name)
    }
    return attrs.evolve(case, shape=tuple(sizes.values()), **placements)


def check(device: Device, kernel: Kernel) -> None:
    """Runs each entry on ragged problems, small and chip-filling, unless it has passed on such a chip and driver."""
    plan = json.dumps(manifest.to_data(kernel)["entries"]).encode()
    key = f"first use of {cache.digest(plan + kernel.module.binary)} on {device.identity}"
    if cache.read(key):
        return
    for entry in kernel.entries:
        alone = gemmforge.Kernel(attrs.evolve(kernel, entries=(entry,)))
        cases = verify.first_use_cases(kernel.problem, entry.strategy.tile, device.units)
        for case in dict.fromkeys(_fit(case, kernel.problem, entry) for case in cases):
            try:
                verify.check(case, device, alone)
            except CheckFailed as failure:
                raise CheckFailed(
                    f"{kernel.arch} kernels have only been emulated, and this one failed its check on the chip: "
                    f"{failure}. Run `gemmforge conform --device {device.name}` and report what it prints."
                ) from None
    cache.write(key, True)
