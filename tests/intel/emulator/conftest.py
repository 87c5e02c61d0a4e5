from pathlib import Path

import pytest
import xe_peers

from gemmforge_intel_xe.reader.chips import CHIPS
from gemmforge_intel_xe.reader.zebin import Kernel


@pytest.fixture(scope="session")
def foreign(intel):
    """A kernel of foreign.cl, as Intel's compiler builds it."""
    source = Path(__file__).with_name("foreign.cl").read_text()
    options = {arch: f"-cl-std=CL3.0 -DLANES={chip.grf // 4}" for arch, chip in CHIPS.items()}
    return lambda name, arch: xe_peers.listed(xe_peers.build(source, arch, options[arch]), name)


@pytest.fixture(scope="session")
def written(intel):
    """A kernel from lines of IGA syntax, which Intel's assembler encodes. An end of thread is added."""

    def build(lines, arch="xe2", arguments=0, **environment):
        end = "sync.allwr null {A@1}; (W) mov (8) r127.0<1>:ud r0.0<1;1,0>:ud"
        end += "; (W) send.gtwy (1) null r127 null:0 0x0 0x02000010 {EOT,A@1,$0}"
        text = "\n".join(f"k:; {lines}; {end}".split("; "))
        stated = {"grf_count": 128, "simd_size": CHIPS[arch].grf // 4, "has_dpas": True, "barrier_count": 1}
        fields = [{"arg_type": "arg_byvalue", "offset": 8 * n, "size": 8, "arg_index": n} for n in range(arguments)]
        info = {"execution_env": stated | {"slm_size": 1024} | environment, "payload_arguments": fields}
        return Kernel("k", CHIPS[arch], intel.assemble(text, arch), 0, info, text)

    return build
