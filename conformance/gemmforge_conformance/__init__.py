"""The conformance suite: one set of cases for every device.

pytest imports this package in every project that has gemmforge installed, so it and `plugin` import little.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any


def run(
    devices: Sequence[str] = (),
    *,
    full: bool = False,
    random: int = 0,
    case: str | None = None,
    seed: int = 0,
    shard: str | None = None,
    gaps: str | PathLike[str] | None = None,
    product: str | None = None,
    timeout: float = 0,
    junit: str | PathLike[str] | None = None,
    quiet: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Runs the suite on these devices, or on all that are available, and returns a report that JSON can hold.

    The report counts what `passed`, `failed` and was `skipped`, and lists `devices`, `failures`, `gaps` and
    `refusals`. It also counts the `products` that were right, and their `kernels`.
    With `random`, that many drawn products take the suite's place, and `refused` counts the draws that gave no kernel.
    Kernels are shared out among a process for each core, or the workers of the Dask `scheduler`. After a kill, the same
    call leaves out the kernels that had passed, and counts them as `resumed`.
    """
    from gemmforge_conformance import runner
    from gemmforge_conformance.plugin import Selection

    selection = Selection(
        tuple(devices), full, case or "", seed, shard or "1/1", str(gaps or ""), product or "", random, timeout
    )
    return runner.run(selection, junit, quiet, workers, scheduler)
