"""The host's work, in processor seconds of a process and its children: starting, generating, planning and calling.

Each time is the least of a few, so that other load on the machine matters little.
"""

import functools
import gc
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import host_call
import ml_dtypes
import numpy as np
import triton
import triton_gemms
import xe_loops
import xe_tools
from rows import Row

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, Facts, Problem, Shape
from gemmforge.core.types import BF16
from gemmforge.runtime import first_use

RUNS = 3
FAMILIES = ("sm90", "gfx950", "gfx1201", "gfx1250", "xe2")
PROBLEM = Problem(c=BF16)  # what `gemmforge generate` builds


def processor_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds(work: Callable[[], object], cold: bool = False) -> float:
    """In a warm process. If `cold`, gemmforge remembers nothing from one run to the next."""
    times = []
    for _ in range(RUNS):
        for cached in gc.get_objects() if cold else ():
            if type(cached) is functools._lru_cache_wrapper and str(cached.__module__).startswith(("gemmforge", "xe_")):
                cached.cache_clear()
        start = processor_time()
        work()
        times.append(processor_time() - start)
    return min(times)


def starting(folder: Path) -> Iterator[Row]:
    """With bytecode, as an installed package has it."""
    environment = {"PYTHONPYCACHEPREFIX": str(folder)} | os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def process(*arguments: object, cold: bool = False) -> float:
        def run() -> None:
            place = tempfile.mkdtemp(dir=folder) if cold else str(folder)
            caches = dict.fromkeys(("GEMMFORGE_CACHE_DIR", "TRITON_CACHE_DIR"), place)
            command = [sys.executable, *map(str, arguments)]
            subprocess.run(command, env=environment | caches, stdout=subprocess.DEVNULL, check=True)

        return seconds(run)

    basics, theirs = process("-c", "import numpy, rich"), process("-c", "import triton.language")
    yield Row("`gemmforge --help`", process("-m", "gemmforge", "--help"), basics, "numpy and rich", "s", wanted=0.4)
    yield Row("`import gemmforge`", process("-c", "import gemmforge"), theirs, "Triton", "s")
    ready = process("-c", "from gemmforge import matmul, registry; registry.targets()")
    yield Row(
        "importing `matmul` and the plugins", ready, process("-c", "import numpy, triton"), "numpy and Triton", "s"
    )
    for arch in ("sm90", "gfx950"):
        for cache in ("cold", "warm"):
            ours = process("-m", "gemmforge", "generate", "--arch", arch, "-o", folder, cold=cache == "cold")
            script = process(triton_gemms.__file__, arch, cold=cache == "cold")
            yield Row(f"`gemmforge generate --arch {arch}`, {cache} cache", ours, script, "a Triton script", "s")


def compiling(arch: str, strategy) -> tuple[float, str]:
    """The peer's time for a kernel with that tile, as near as it can come: for Triton, the less of its two."""
    if arch.startswith("xe"):
        return seconds(lambda: xe_loops.peer(arch, "rcr", True, strategy).binary, cold=True), "ocloc"
    tile = tuple(1 << size.bit_length() - 1 for size in strategy.tile)
    waves = triton_gemms.HOPPER[1] if arch == "sm90" else strategy.waves[0] * strategy.waves[1]
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        kernels = (functools.partial(triton_gemms.compiled, arch, tile, waves, MASK_K=each) for each in (False, True))
        return min(map(seconds, kernels)), "Triton"


def generating(arch: str) -> Iterator[Row]:
    backend, promised = registry.backend(arch), arch == "gfx950"
    build = functools.partial(planner.build_entry, backend, PROBLEM, ALIGNED)
    entry = functools.partial(planner.first_built, backend, PROBLEM, ALIGNED, {}, build)

    def whole() -> None:
        first_use.require_no_finding(planner.build_kernel(backend, PROBLEM))

    peer = compiling(arch, entry().entries[0].strategy)
    yield Row(f"{arch}: the aligned entry, to a binary", seconds(entry, True), *peer, "s", wanted=2 * promised)
    yield Row(f"{arch}: all three entries, checked", seconds(whole, True), *peer, "s", wanted=promised / 3)


def planning(arch: str, seed: int) -> Row:
    """The worse of aligned and odd shapes, once each kind has been surveyed."""
    backend, rng, times = registry.backend(arch), random.Random(seed), []
    for rest in (0, 1):
        problems = [Problem(shape=Shape(*(rng.randrange(1, 128) * 64 + rest for _ in "mnk"))) for _ in range(20)]

        def plan(problems: list[Problem] = problems) -> None:
            for each in problems:
                next(iter(planner.rank(backend, each, Facts.of(each, each.dense_call()))))

        times.append(seconds(plan) / len(problems))
    return Row(f"{arch}: planning a new shape", 1e3 * max(times), 1, "the aim", "ms", wanted=1)


def emulating(size: int = 1024) -> Row:
    kernel, a = gemmforge.generate("gfx950"), np.ones((size, size), ml_dtypes.bfloat16)
    rate = size**3 / seconds(lambda: kernel(a, a.T, device="emulator:gfx950")) / 1e6
    return Row("gfx950's emulator, multiply-adds a second", rate, 100, "the aim", "million", True, wanted=1)


def rows(seed: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from starting(Path(folder))
    for arch in FAMILIES:
        yield from () if arch.startswith("xe") and xe_tools.MISSING else generating(arch)
        yield planning(arch, seed)
    yield emulating()
    yield from host_call.rows()
