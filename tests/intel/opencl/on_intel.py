"""Run by test_opencl.py on Intel's driver, which checks each binary, argument and workgroup but runs nothing."""

import attrs
import pyopencl
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.device import MOVING

device = registry.device("opencl:0")
target, names = registry.target(device.arch), pyopencl.kernel_work_group_info
assert device.units == target.units
kernel = gemmforge.generate(device.arch, shape="2048x2048x512", epilogue="bias").built
handle, block = device.load(kernel.module), device.allocate(1 << 20)
call = dict.fromkeys(MOVING, block) | kernel.problem.dense_call() | dict.fromkeys("abd", block)
call |= {"c": 0, "alpha": 1.0, "beta": 0.0, "units": device.units}
launches = [launch for entry in kernel.entries for launch in entry.launches]
device.time(lambda _: [device.launch(handle, each.bind(call)) for each in launches])

for name, resources in kernel.module.resources.items():
    ask = handle[name].get_work_group_info
    assert ask(names.LOCAL_MEM_SIZE, device._device) == resources["shared_bytes"]
    most = target.details.threads(resources["grf_file"]) * target.details.lanes
    assert ask(names.WORK_GROUP_SIZE, device._device) == most
with pytest.raises(gemmforge.DeviceError, match="INVALID_WORK_GROUP_SIZE"):
    device.launch(handle, attrs.evolve(launches[0], threads=launches[0].threads // 2).bind(call))
device.free(block)
