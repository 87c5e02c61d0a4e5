"""Code that no branch can cross is refused, so that the planner goes on to its next candidate."""

import pytest

from gemmforge import Refusal
from gemmforge_amd_common.assembler import assemble


def branch_over(words):
    return assemble(f"s_branch .Lend\n.fill {words}, 4, 0xbf800000\n.Lend:\ns_endpgm\n", "gfx950")


def test_a_branch_reaches_128_kb():
    assert branch_over(32767).startswith(b"\x7fELF")
    with pytest.raises(Refusal, match="too long"):
        branch_over(32768)
