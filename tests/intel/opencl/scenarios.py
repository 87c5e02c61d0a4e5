"""Each runs in a process of its own, since the ICD loader looks for drivers only once."""

import os
import sys

import numpy as np
import pytest
from standin import Driver

import gemmforge
from gemmforge import registry, verify
from gemmforge.core.problem import Problem, Shape
from gemmforge.core.types import BF16, F32
from gemmforge.runtime import first_use
from gemmforge_intel_xe.reader.zebin import WORD, read

SMALL = Problem(c=F32, bias=BF16, shape=Shape(37, 21, 75))


def version(architecture, release, revision):
    return architecture << 22 | release << 14 | revision


METEOR_LAKE, ACM_G11, PVC, LUNAR_LAKE = version(12, 71, 4), version(12, 56, 5), version(12, 60, 7), version(20, 4, 4)


def session(library):
    """Two of the three are siblings of the dies that the generator writes for, and take only a stamped zebin."""
    driver = Driver(library, [None, METEOR_LAKE, ACM_G11, PVC, LUNAR_LAKE])
    assert [name for name in registry.devices()[0] if name.startswith("opencl")] == [f"opencl:{n}" for n in range(3)]
    devices = [registry.device(f"opencl:{n}") for n in range(3)]
    assert [(each.arch, each.units) for each in devices] == [("xe-hpg", 2), ("xe-hpc", 2), ("xe2", 2)]
    device = devices[2]
    assert device.identity == "Stand-in GPU, IP 0x5010004, driver 26.27"
    with pytest.raises(gemmforge.Unavailable, match="opencl:0, opencl:1"):
        registry.device("opencl:3")
    with pytest.raises(gemmforge.DeviceError, match="clSVMAlloc failed"):
        device.allocate(1 << 40)

    case = verify.Case(SMALL, SMALL.shape, alpha=-1.5, beta=0.25).placed(verify.Placement.ODD)
    for each in devices:
        verify.check(case, each, gemmforge.matmul)
    before = len(driver.launches)
    verify.check(case, device, gemmforge.matmul)
    assert before > 6 * (len(driver.launches) - before) > 0, "each first use brings its own runs"

    a = np.ones((16, 16), BF16.numpy)
    with pytest.raises(gemmforge.RequestError, match="for another chip"):
        devices[1].load(gemmforge.kernel_for(a, a.T, device=device).built.module)
    return driver


def lists(library):
    """The matrices behind an array of pointers are no arguments, and have to be resident too."""
    driver, matrices = Driver(library, [LUNAR_LAKE]), [np.full((8, 32), each, np.float16) for each in (1, 2)]
    device, first_use.check = registry.device("opencl:0"), lambda *_: None
    products = gemmforge.matmul(matrices, [each.T for each in matrices], device=device)
    assert len(driver.launches) == 1 and [np.unique(each).tolist() for each in products] == [[32], [128]]

    kernel = gemmforge.kernel_for(matrices[0], matrices[0].T, device=device).built
    (launch,), block = kernel.entries[0].launches, device.allocate(512)
    call = kernel.problem.dense_call() | dict.fromkeys("abd", block) | {"alpha": 1.0, "units": 2}
    handle, counts = device.load(kernel.module), iter((1, 2))
    assert device.time(lambda _: [device.launch(handle, launch.bind(call)) for _ in range(next(counts))]) == 2
    with pytest.raises(ZeroDivisionError):
        device.time(lambda _: 1 / 0)
    device.free(block)
    return driver


def failing_chip(library):
    def retyped(binary):
        changed = bytearray(binary)
        for kernel in read(binary).values():
            for at, instruction in kernel.instructions.items():
                if instruction.is_dpas:  # both factors become hf
                    for byte in (10, 11):
                        changed[kernel.position + at * WORD + byte] &= ~4
        return bytes(changed)

    driver = Driver(library, [LUNAR_LAKE])
    driver.tamper, a = retyped, np.ones((16, 16), BF16.numpy)
    with pytest.raises(gemmforge.CheckFailed, match="failed its check on the chip"):
        gemmforge.matmul(a, a.T, device="opencl:0")
    return driver


def other_gpu(library):
    driver = Driver(library, [METEOR_LAKE])
    assert "OpenCL finds Stand-in GPU, and no chip of xe-hpg" in registry.devices()[1]["opencl"]
    return driver


def no_driver(library):
    os.environ["OCL_ICD_VENDORS"] = os.path.dirname(library)  # which holds no .icd file
    assert "install Intel's compute runtime" in registry.devices()[1]["opencl"]
    return Driver(library, [])


if __name__ == "__main__":
    os.environ["OCL_ICD_VENDORS"] = sys.argv[2]
    used = globals()[sys.argv[1]](sys.argv[2])
    assert not used.complaints, used.complaints[0]
    assert not used.blocks and not used.queue
    os._exit(0)  # or pyopencl would call the driver, which is Python, while Python shuts down
