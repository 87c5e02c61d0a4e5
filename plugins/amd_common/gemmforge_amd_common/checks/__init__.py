"""Checkers that derive allocation, waits, hazards and encodings afresh from the final text of a kernel."""

from gemmforge.errors import CheckFailed
from gemmforge_amd_common.checks import encodings, hazards, registers, scalar_hazards, waits
from gemmforge_amd_common.listing.chips import chip_named
from gemmforge_amd_common.listing.program import read

_CHECKERS = (encodings.check, registers.check, waits.check, hazards.check, scalar_hazards.check)


def check(assembly: str, arch: str) -> list[str]:
    """Every finding in every kernel of a listing, each naming its line; none if all is well."""
    chip_named(arch)
    try:
        program = read(assembly, arch)
    except CheckFailed as finding:
        return [str(finding)]
    findings = [] if program.kernels else ["the listing has no `.amdhsa_kernel`"]
    for descriptor in program.kernels.values():
        findings += [f"line {descriptor.line} `{descriptor.name}`: {each}" for each in encodings.declared(descriptor)]
        found = sorted({each for checker in _CHECKERS for each in checker(program, descriptor)})
        findings += [str(program.finding(at, message)) for at, message in found]
    return findings
