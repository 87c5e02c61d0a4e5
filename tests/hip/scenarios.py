"""Each runs in a process of its own, since hip-python holds on to the first runtime that it opens."""

import re
import sys
from collections import Counter

import numpy as np
import pytest
from standin import Runtime

import gemmforge
from gemmforge import registry, verify
from gemmforge.core.problem import Problem, Shape
from gemmforge.core.types import BF16, F32
from gemmforge_amd_common import assembler
from gemmforge_conformance.blends import Blend

SMALL = Problem(c=F32, bias=BF16, shape=Shape(37, 21, 75))


def start(library, *arches):
    runtime, assemble = Runtime(library, arches, units=1), assembler.assemble

    def spy(assembly, arch):
        binary = assemble(assembly, arch)
        runtime.sources[binary] = assembly
        return binary

    assembler.assemble = spy
    return runtime


def finish(runtime):
    assert not runtime.complaints, runtime.complaints[0]
    assert not runtime.blocks and not runtime.queue and not runtime.objects
    assert (runtime.current, runtime.error) == (0, 0)


def session(library):
    runtime = start(library, "gfx90a", "gfx950")
    assert {"hip:0", "hip:1"} <= set(registry.devices()[0])
    device = registry.device("hip:1")
    assert (device.arch, device.units, device.emulated) == ("gfx950", 1, False)
    assert device.identity == "Stand-in, gfx950:sramecc+:xnack-, HIP 70100000"
    with pytest.raises(gemmforge.Unavailable, match="hip:0, hip:1"):
        registry.device("hip:2")
    with pytest.raises(gemmforge.DeviceError, match="hipMalloc failed: hipErrorOutOfMemory"):
        device.allocate(1 << 40)

    case = verify.Case(SMALL, SMALL.shape, alpha=-1.5, beta=0.25).placed(verify.Placement.ODD)
    verify.check(case, device, gemmforge.matmul)
    first = len(runtime.launches)
    verify.check(case, device, gemmforge.matmul)
    again = len(runtime.launches) - first
    assert first >= 5 * again > 0, "the first use brings a ragged run and three that fill the chip"

    views = {name: matrix.view for name, matrix in verify.build(case).items()}
    kernel = gemmforge.kernel_for(views["a"], views["b"], c=views["c"], bias=views["bias"][0], device=device).built
    call = SMALL.dense_call() | {"alpha": 1.0, "beta": 0.0, "units": 1}
    device.launch(device.load(kernel.module), kernel.entries[0].launches[-1].bind(call), stream=0x7F00_0000_1230)
    assert runtime.launches[-1][1] == 0x7F00_0000_1230
    runtime.queue.clear()

    runtime.captures[1] = []
    with pytest.raises(gemmforge.RequestError, match="once before the capture"):
        gemmforge.matmul(np.ones((8, 16), np.float16), np.ones((16, 8), np.float16), device=device)
    runtime.captures.clear()
    finish(runtime)


def radeon(library):
    runtime = start(library, "gfx1201")
    assert registry.devices()[0].count("hip:0") == 1  # though two plugins list the family
    verify.check(verify.Case(SMALL, SMALL.shape, beta=0.25), registry.device("hip:0"), gemmforge.matmul)
    finish(runtime)


def experts(library):
    """Both the pass that quantizes and the kernel of many launches are checked before their first use."""
    runtime = start(library, "gfx950")
    device, x = registry.device("hip:0"), np.arange(96, dtype=np.float32).reshape(3, 32)
    assert np.array_equal(gemmforge.quantize(x, "mxfp4", device=device).data, gemmforge.quantize(x, "mxfp4").data)
    assert len(runtime.launches) > 1
    case = verify.Case(Blend("bf16", "routed", "mxfp8.mxfp4", "gated", "mxfp4").problem, (19, 32, 64)).tempered()
    verify.check(case, device, gemmforge.matmul)
    assert Counter(runtime.launches)[runtime.launches[-1]] >= 9
    finish(runtime)


def failing_chip(library):
    runtime = start(library, "gfx950")
    runtime.tamper = lambda assembly: re.sub(r"(v_mfma_\w+)_bf16", r"\1_f16", assembly)
    a = np.ones((16, 16), BF16.numpy)
    for _ in range(2):
        with pytest.raises(gemmforge.CheckFailed, match="failed its check on the chip"):
            gemmforge.matmul(a, a.T)
    finish(runtime)


def no_gpu(library):
    runtime = start(library)
    assert "hipErrorNoDevice" in registry.devices()[1]["hip"]
    finish(runtime)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
