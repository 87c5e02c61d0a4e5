"""One product of random values, compared with the reference: what `gemmforge run` does."""

import os
from typing import Any, NamedTuple

import attrs
import numpy as np

from gemmforge import verify
from gemmforge.core.problem import Problem
from gemmforge.device import Device
from gemmforge.errors import CheckFailed, RequestError
from gemmforge.runtime import host, work
from gemmforge.runtime.api import Kernel
from gemmforge.runtime.options import StrategyOption
from gemmforge.runtime.stating import addend_type

_BYTES_PER_INPUT, _BYTES_PER_RESULT = 24, 64  # the reference keeps several f64 copies


class Trial(NamedTuple):
    case: str
    strategy: str | None  # of the entry that ran
    error: float | None  # the largest, as a share of its bound
    failure: str | None


def run(
    device: Device,
    problem: Problem,
    strategy: StrategyOption,
    saved: Kernel | None,
    alpha: float,
    beta: float,
    seed: int,
) -> Trial:
    """Runs the problem's shape, through `saved` and with its types if it is given."""
    m, n, k = shape = problem.shape
    problem = saved.problem if saved else problem
    if problem.epilogue.custom:
        raise RequestError("this kernel has a caller's own tile IR, whose right result only that caller knows")
    if saved and problem.epilogue.gated:  # the shape that is typed has both halves
        m, n, k = shape = shape._replace(n=-(-n // 2))
    count, products = problem.count, 1 if problem.batching.groups else problem.count
    needed = _BYTES_PER_INPUT * (m * products + n * count) * k + _BYTES_PER_RESULT * m * n * products
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise RequestError(f"the reference for {shape} needs about {needed >> 30} GiB, and the host has {memory >> 30}")
    largest = float(np.finfo(np.float64 if problem.scale.part.bits == 64 else np.float32).max)
    if not (abs(alpha) <= largest and abs(beta) <= largest):
        raise RequestError(f"alpha and beta must be finite in {problem.scale} for the result to be compared")
    if problem.scale.integer and not (alpha.is_integer() and beta.is_integer()):
        raise RequestError(f"alpha and beta are whole numbers for a result of {problem.d}")
    problem = attrs.evolve(problem, c=(problem.c or addend_type(problem)) if beta else None)
    extents = (count, *[1] * (problem.batching.dimensions - 1))
    case = verify.Case(problem, shape, values=verify.Values.RANDOM, alpha=alpha, beta=beta, seed=seed, count=extents)
    ran = None

    def multiply(a: Any, b: Any, device: Device, **keywords: Any) -> Any:
        nonlocal ran
        if saved and problem.batching.pointers:
            ran = next((str(entry.strategy) for entry in saved.entries if case.served(entry)), None)
            return saved(a, b, device=device, **keywords)
        arrays, kernel = host.HostArrays(device), saved.built if saved else None
        planned = work.plan(arrays, a, b, strategy=strategy, kernel=kernel, **keywords)
        ran = str(planned.job.entry.strategy) if planned.job else None
        return planned.finish(arrays)

    try:
        error = verify.check(case, device, multiply).error
    except CheckFailed as failure:
        return Trial(str(case), ran, None, str(failure))
    return Trial(str(case), ran, error, None)
