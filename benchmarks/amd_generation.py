"""Times the default gfx950 bf16 kernel's generation beside Triton's compiler, and the emulator on that kernel.

    python benchmarks/amd_generation.py

The process is warm and every cache is emptied before each run. Times are the least of several, in processor seconds of
this process and its children, so that other load on the machine matters little.
"""

import functools
import gc
import resource
from collections.abc import Callable

import ml_dtypes
import numpy as np
from amd_peer import TILE, compile_triton

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, Problem
from gemmforge.core.types import BF16

RUNS = 5
PROBLEM = Problem(c=BF16)  # what `gemmforge generate` builds
EMULATED = (1024, 1024, 1024)


def processor_time() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def seconds(work: Callable[[], object], cold: bool = True) -> float:
    times = []
    for _ in range(RUNS + 1):
        for cached in gc.get_objects() if cold else ():
            if type(cached) is functools._lru_cache_wrapper and str(cached.__module__).startswith("gemmforge"):
                cached.cache_clear()
        start = processor_time()
        work()
        times.append(processor_time() - start)
    return min(times[1:])


def main() -> None:
    backend = registry.backend("gfx950")

    def aligned_entry() -> None:
        build = functools.partial(planner.build_entry, backend, PROBLEM, ALIGNED)
        assert planner.first_built(backend, PROBLEM, ALIGNED, {}, build).entries[0].strategy.tile == TILE

    def whole_kernel() -> None:
        assert not backend.assembler.check(planner.build_kernel(backend, PROBLEM).module)

    triton = min(seconds(functools.partial(compile_triton, mask_k)) for mask_k in (False, True))
    print(f"Triton, the faster of its two kernels  {triton:5.2f} s")
    for name, work in (("aligned entry, to a binary", aligned_entry), ("whole kernel, checked", whole_kernel)):
        ours = seconds(work)
        print(f"{name:38} {ours:5.2f} s  {ours / triton:.2f} × Triton")

    m, n, k = EMULATED
    kernel, a, b = gemmforge.generate("gfx950"), *(np.ones((rows, k), ml_dtypes.bfloat16) for rows in (m, n))
    emulated = seconds(lambda: kernel(a, b.T, device="emulator:gfx950"), cold=False)
    print(f"emulator, {m}x{n}x{k}: {m * n * k / emulated / 1e6:.0f} million multiply-adds a second")


if __name__ == "__main__":
    main()
