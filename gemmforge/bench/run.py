"""Runs a list of shapes: worker processes compile side by side, then take turns to have the GPU to themselves."""

import datetime
import importlib
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import torch

from gemmforge.bench import contenders, report
from gemmforge.bench.contenders import Settings
from gemmforge.bench.shapes import Case
from gemmforge.torch import arrays


def machine(place: str) -> dict[str, str]:
    """Raises Unavailable if gemmforge has no kernels for that GPU."""
    about = {"device": arrays(torch.empty(0, device=place), None).device.identity, "torch": str(torch.__version__)}
    if contenders.has_triton():
        about["triton"] = importlib.import_module("triton").__version__
    return about | {"date": datetime.date.today().isoformat()}


def run(cases: Sequence[Case], settings: Settings, workers: int, tell: Callable[[str], None]) -> dict[str, Any]:
    """The report, as JSON values. `tell` hears of progress."""
    about, rows, workers = machine(settings.place), [], min(workers, len(cases))
    with ExitStack() as stack:
        lock = f"{stack.enter_context(tempfile.TemporaryDirectory())}/gpu.lock"
        spawn = multiprocessing.get_context("spawn")
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, contenders.share_gpu, (lock,))) for _ in range(workers)
        ]
        tell(f"compiling for {len(cases)} shapes in {workers} processes")
        wait([pool.submit(contenders.compile_all, cases[index::workers], settings) for index, pool in enumerate(pools)])
        for index, case in enumerate(cases):
            try:
                times = pools[index % workers].submit(contenders.time_all, case, settings).result()
            except Exception as error:  # such as a lack of memory: the other shapes' times are still wanted
                times = {report.OURS: {"fault": f"{type(error).__name__}: {error}"}}
            rows.append({"class": case.kind, **case.shape._asdict(), "layout": case.layout, "times": times})
            tell(f"{index + 1}/{len(cases)} {case}: {report.line(rows[-1])}")
    return {"version": 1, **about, "dtype": settings.dtype, "shapes": rows, "classes": report.classes(rows)}
