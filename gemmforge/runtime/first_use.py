"""Checks a kernel on the chip before its first use there, if its target has only been emulated."""

import json

import attrs

import gemmforge
from gemmforge import registry
from gemmforge.core import collector
from gemmforge.core.kernel import Kernel
from gemmforge.device import Device
from gemmforge.errors import CheckFailed, DeviceError
from gemmforge.runtime import cache, manifest


@collector.paused()
def require_no_finding(kernel: Kernel) -> None:
    if findings := registry.backend(kernel.arch).assembler.check(kernel.module):
        more = f" (and {len(findings) - 1} more)" * (len(findings) > 1)
        raise CheckFailed(f"the checkers reject this {kernel.arch} kernel: {findings[0]}{more}")


def check(device: Device, kernel: Kernel) -> None:
    """Runs each entry on ragged problems, small and chip-filling, unless it has passed on such a chip and driver.

    A caller's own tile IR has no reference: its small products are compared with the emulator's.
    """
    plan = json.dumps(manifest.to_data(kernel)["entries"]).encode()
    key = f"first use of {cache.digest(plan + kernel.module.binary)} on {device.identity}"
    if cache.read(key):
        return
    from gemmforge import verify  # which a warm cache never needs

    require_no_finding(kernel)  # a missing wait may well pass a few runs
    for entry in kernel.entries:
        alone = gemmforge.Kernel(attrs.evolve(kernel, entries=(entry,)))
        for case in verify.first_use_cases(kernel.problem, entry, device.units):
            try:
                modelled = kernel.problem.epilogue.custom and case.runs == 1  # the others would take it minutes
                verify.check(case, device, alone, registry.device(f"emulator:{kernel.arch}") if modelled else None)
            except (CheckFailed, DeviceError) as failure:
                raise CheckFailed(
                    f"{kernel.arch} kernels have only been emulated, and this one failed its check on the chip: "
                    f"{failure}\nRun `gemmforge doctor --device {device.name}` and send in the report that it writes."
                ) from None
    cache.write(key, True)
