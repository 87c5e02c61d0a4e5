"""Kernels whose results pass through a caller's own tile IR while they are still in registers."""

from collections.abc import Sequence
from typing import Any

import attrs

from gemmforge import registry
from gemmforge.arguments import explained
from gemmforge.core import planner
from gemmforge.core.kernel import Finish
from gemmforge.errors import RequestError
from gemmforge.runtime import first_use, options
from gemmforge.runtime.api import Kernel


@explained
def fuse(
    arch: str,
    finish: Finish,
    *,
    dtype: Any = "bf16",
    out_dtype: Any = None,
    layout: str = "rcr",
    shape: str | Sequence[int] = options.LARGE,
    epilogue: str | None = None,
    strategy: options.StrategyOption = None,
) -> Kernel:
    """As `generate`, with `finish(state, tile, results)` between each tile's epilogue and its store.

    `results` is a fragment of unrounded values, undefined past `tile.remaining`. `finish` emits operations of
    `gemmforge.core.lanes` into `state`, and may ask it for `scratch` memory and `require` things of the call. It is
    called once for each entry and candidate. Such a kernel is not cached: save it to keep it.
    """
    if not callable(finish):
        raise RequestError(f"finish is a function of (state, tile, results), not a {type(finish).__name__}")
    problem = options.problem(dtype, out_dtype, None, layout, shape, epilogue)
    if problem.epilogue.gated or problem.d.bits < 16:
        raise RequestError("a fused kernel has no gate, and a result of 16 bits or more")
    problem = attrs.evolve(problem, c=problem.d, epilogue=attrs.evolve(problem.epilogue, custom=True))
    backend = attrs.evolve(registry.backend(arch), finish=finish)
    kernel = planner.build_kernel(backend, problem, options.wishes(strategy))
    first_use.require_no_finding(kernel)
    return Kernel(kernel)
