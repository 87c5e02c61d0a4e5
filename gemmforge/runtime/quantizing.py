"""`quantize` as a kernel: one launch, or two for a scale that a whole matrix shares."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.kernel import Kernel
from gemmforge.core.narrow import result_passes
from gemmforge.core.problem import VECTOR, Batching, Facts, Problem
from gemmforge.core.scaling import Output, Scaling
from gemmforge.core.types import I32, DType
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.quantized import Quantized
from gemmforge.quantized.quantizing import by_host
from gemmforge.runtime import api, cache, dispatch, first_use, outputs
from gemmforge.runtime.host import HostArrays
from gemmforge.runtime.job import Job
from gemmforge.runtime.placing import Arrays
from gemmforge.runtime.reading import merge
from gemmforge.runtime.request import Codes
from gemmforge.runtime.views import View

_TRIALS = ((2, 261, 520), (1, 3, 259))  # rows of whole pieces, and others


class _Plan(NamedTuple):
    job: Job
    results: dict[str, View]

    @classmethod
    def of(cls, device: Device, kernel: Kernel, x: View, results: dict[str, View]) -> "_Plan":
        problem, views = kernel.problem, {"a": x, **results}
        assert problem.output.scaling
        *stack, rows, k = x.shape
        (batch,) = merge(views) or (None,)
        call = {"m": rows, "n": k, "k": k, "batch0": math.prod(stack)}
        for name, view in views.items():
            letter = {"a": problem.layout[0], "d": "r"}.get(name, problem.output.scaling.layout)
            call |= {f"ld{name}": view.readings()[letter], f"{name}_stride0": batch.strides[name] if batch else 0}
        call["ldd"] = problem.d.elements(results["d"].strides[-2])
        return cls(Job.of(device, kernel, call), results)

    def run(self, arrays: Arrays, x: Any, seed: Any) -> list[Any]:
        made = {name: arrays.new(view) for name, view in self.results.items()}
        arrays.run(self.job, {"a": x, **made} | ({} if seed is None else {"seed": seed}), 1, 0)
        return list(made.values())


def run(x: Any, dtype: DType, scaling: Scaling, seed: Any, device: str | Device | None) -> Quantized:
    """Of a stack that is not empty, on the current stream."""
    arrays = api.front_of(x).arrays(x, device)

    def planned(view: View) -> _Plan | None:
        alike = View(view.address % VECTOR + VECTOR if view.address > 0 else view.address, *view[1:])
        return _planned(arrays.device, alike, dtype, scaling, seed is not None)

    if not (plan := planned(view := arrays.view(x))):
        arrays.assign(copy := arrays.new(View.dense(view.shape, view.dtype)), x)
        x, plan = copy, planned(arrays.view(copy))
        assert plan
    if isinstance(seed, int):
        seed = arrays.constant(seed, "int32")
    elif seed is not None and arrays.view(seed).address < 0:  # its memory lacks its value
        arrays.assign(copy := arrays.new(View.dense(seed.shape, I32)), seed)
        seed = copy
    data, *parts = plan.run(arrays, x, seed)
    return outputs.quantized(Codes(dtype.name, scaling.block, view.shape[-1], False), data, *parts)


@functools.lru_cache(maxsize=4096)
def _planned(device: Device, x: View, dtype: DType, scaling: Scaling, stochastic: bool) -> _Plan | None:
    """None if no kernel can read x where it is."""
    if not x.readings() or len(merge({"a": x, "d": View.dense(x.shape, dtype)})) > 1:
        return None
    letter, results = x.best_layout([*x.readings()]), outputs.fresh(x.shape, dtype, scaling, False)
    output = Output(scaling, computed=True, stochastic=stochastic)
    problem = Problem(x.dtype, x.dtype, dtype, layout=f"{letter}cr", batching=Batching(1), output=output)
    pitch = x.dtype.bytes(x.readings()[letter])
    facts = Facts(a=math.gcd(x.alignment(), pitch), d=math.gcd(VECTOR, results["d"].shape[-1]))
    return _Plan.of(device, _checked(device, problem, facts), x, results)


@functools.cache
def _checked(device: Device, problem: Problem, facts: Facts) -> Kernel:
    """The kernel, which on a chip has once given the host's bits."""
    backend = registry.backend(device.arch)
    build = functools.partial(
        planner.build_passes, backend, problem, result_passes.alone, facts, f"quantize_{problem.d}"
    )
    kernel = dispatch.remembered(backend, ("quantize", problem, facts), build)
    dispatch.handle(device, kernel, check=False)
    key = f"first use of {cache.digest(kernel.module.binary)} on {device.identity}"
    if not (device.emulated or cache.read(key)):
        first_use.require_no_finding(kernel)
        for shape in _TRIALS:
            try_out(device, kernel, shape)
        cache.write(key, True)
    return kernel


def try_out(device: Device, kernel: Kernel, shape: tuple[int, ...]) -> None:
    """Raises CheckFailed unless the kernel agrees with the host on random values."""
    problem, arrays, random = kernel.problem, HostArrays(device), np.random.default_rng(0)
    assert problem.output.scaling
    upright = problem.layout[0] == "c"
    stored = (shape[0], shape[2], shape[1]) if upright else shape
    x = arrays.new(outputs.fresh(stored, problem.a, None, True)["d"])
    x[...] = random.standard_normal(stored) * 2.0 ** random.integers(-8, 8, (*stored[:-1], 1))
    x, seed = x.swapaxes(1, 2) if upright else x, np.array(7, np.int32) if problem.output.stochastic else None
    results = outputs.fresh(shape, problem.d, problem.output.scaling, True)
    found = _Plan.of(device, kernel, arrays.view(x), results).run(arrays, x, seed)
    for own, expected in zip(found, by_host(x, problem.d, problem.output.scaling, seed), strict=True):
        if own.tobytes() != expected.tobytes():
            raise CheckFailed(
                f"quantize to {problem.d} on {device.name} does not give the host's bits for {shape}.\n"
                f"Run `gemmforge doctor --device {device.name}` and send in the report that it writes."
            )
