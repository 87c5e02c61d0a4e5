"""Host time of a prepared sm90 launch, on the same addresses and on new ones. It needs no GPU.

The launches go to the stand-in driver of tests/cuda, so the figures leave out the real driver's own time:

    python -m ziglang cc -O1 -shared -fPIC -Wl,-soname,libcuda.so.1 tests/cuda/libcuda.c -o /tmp/libcuda.so.1
    LD_LIBRARY_PATH=/tmp python benchmarks/hopper_host.py
"""

import itertools
import timeit

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import Facts, Problem, Shape
from gemmforge.device import MOVING
from gemmforge_nvidia_hopper.cuda import CudaDevice

SHAPES = (Shape(4096, 4096, 4096), Shape(2048, 4099, 256), Shape(1023, 1023, 1023), Shape(4095, 4095, 4095))


def measure(device: CudaDevice, shape: Shape) -> None:
    backend, problem = registry.backend("sm90"), Problem(shape=shape)
    call = dict.fromkeys(MOVING, 0) | problem.dense_call() | {"units": device.units, "alpha": 1.0, "beta": 0.0}
    facts = Facts.of(problem, call)
    kernel = planner.first_built(backend, problem, facts, {}, lambda s: planner.build_entry(backend, problem, facts, s))
    launches, handle = kernel.entries[0].launches, device.load(kernel.module)
    calls = [
        call | {name: turn + 1 << 30 + i for i, name in enumerate(("a", "b", "d", "workspace"))} for turn in (0, 1)
    ]
    runs = [device.prepare(handle, each, calls[0]) for each in launches]

    def microseconds(count: int) -> float:
        turns = itertools.cycle([tuple(each[name] for name in MOVING) for each in calls[:count]])

        def launch() -> None:
            moving = next(turns)
            for run in runs:
                run(moving, 0)

        return min(timeit.repeat(launch, number=500, repeat=200)) / 500 * 1e6

    maps = sum(len(each.value) for launch in launches for each in launch.arguments if each.kind == "tensor_maps")
    print(f"{shape}: {len(runs)} launch(es), {maps} maps; same {microseconds(1):.2f} µs, new {microseconds(2):.2f} µs")


if __name__ == "__main__":
    device = CudaDevice("cuda:0")
    with device._current():
        for shape in SHAPES:
            measure(device, shape)
