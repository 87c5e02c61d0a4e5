"""The assembler and the checkers."""

import attrs
import gemmforge_basechip

from gemmforge.core.kernel import Assembler

from .target import BASE, TARGET


def assembler() -> Assembler:
    """The vendor's toolchain knows the chip only as basechip."""
    found = gemmforge_basechip.gemmforge_assembler(attrs.evolve(TARGET, name=BASE.name))
    assert found is not None
    return found
