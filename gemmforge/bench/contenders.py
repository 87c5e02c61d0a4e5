"""One shape's contenders: compiled first, timed later, in one process."""

import contextlib
import functools
import importlib
import importlib.util
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import torch
from filelock import FileLock

import gemmforge
from gemmforge.bench import timing
from gemmforge.bench.report import BASELINE, LIMIT, OURS
from gemmforge.bench.shapes import Case
from gemmforge.bench.timing import Contender, Inputs, Multiply, Timing
from gemmforge.core.types import dtype
from gemmforge.torch.tensors import torch_type

_PEER_SLACK = 8  # by default torch lets cuBLAS keep the partial sums of a split K in the result's type


class Settings(NamedTuple):
    peers: Sequence[str]  # beside torch.mm
    dtype: str = "bf16"
    seconds: float = 0.1
    strategy: str | None = None
    place: str = "cuda"

    @property
    def tf32(self) -> bool:
        return self.dtype == "tf32"

    @property
    def keywords(self) -> dict[str, Any]:
        return {"strategy": self.strategy, "dtype": "tf32" if self.tf32 else None}


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton() -> Any:
    return importlib.import_module("gemmforge.bench.triton_peer")


def _mm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b, out=out)


def _by_rows(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return a @ b


def _by_columns(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return (b.T @ a.T).T


def share_gpu(lock_path: str) -> None:
    """Readies a process to compile beside others. Inductor decides by timing, which it must do undisturbed."""
    importlib.import_module("torch._dynamo.config").recompile_limit = 1 << 16  # type: ignore[attr-defined]
    importlib.import_module("torch._dynamo.config").accumulated_recompile_limit = 1 << 16  # type: ignore[attr-defined]
    importlib.import_module("torch._inductor.config").compile_threads = 1  # type: ignore[attr-defined]
    benchmarker = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
    lock, benchmark = FileLock(lock_path), benchmarker.benchmark_gpu

    def alone(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return benchmark(*arguments, **keywords)

    benchmarker.benchmark_gpu = alone


def _candidates(case: Case, settings: Settings) -> dict[str, dict[str, Multiply]]:
    """Each contender's variants, of which the best counts."""
    torch.backends.cuda.matmul.allow_tf32 = settings.tf32  # for all the peers
    found: dict[str, dict[str, Multiply]] = {
        OURS: {"": lambda a, b, out: gemmforge.matmul(a, b, out=out, **settings.keywords)},
        BASELINE: {"": _mm},
    }
    if "torch.compile" in settings.peers:
        function = _by_rows if case.layout[2] == "r" else _by_columns
        found["torch.compile"] = {"": torch.compile(function, dynamic=False, fullgraph=True)}
    if "triton" in settings.peers:
        tiles = _triton().tiles(*case.shape[:2], dtype(settings.dtype).size)
        found["triton"] = {"x".join(map(str, tile[:3])): functools.partial(_triton().multiply, tile) for tile in tiles}
    if LIMIT in settings.peers and case.kind == "skinny" and has_triton():
        found[LIMIT] = {"reads the inputs": _triton().read}
    return found


def compile_all(cases: Sequence[Case], settings: Settings) -> None:
    """Calls every contender once. What fails here fails again when it is timed, and is reported then."""
    for case in cases:
        operands = timing.draw(case.shape, case.layout, torch_type(dtype(settings.dtype)), settings.place)
        for variants in _candidates(case, settings).values():
            for multiply in variants.values():
                with contextlib.suppress(Exception):
                    multiply(*operands)
        del operands
        timing.settle()


def _best(variants: dict[str, Multiply], inputs: Inputs) -> str:
    if len(variants) == 1:
        return next(iter(variants))
    trials = timing.measure(
        {name: Contender(each, inputs, checked=False) for name, each in variants.items()}, inputs, 0
    )
    return min(trials, key=lambda name: math.inf if trials[name].fault else trials[name].microseconds)


def _time(case: Case, settings: Settings) -> dict[str, tuple[Timing, str]]:
    kind = torch_type(dtype(settings.dtype))
    inputs = attrs.evolve(Inputs.draw(case.shape, case.layout, kind, settings.place), tf32=settings.tf32)
    contenders, notes = {}, {}
    for name, variants in _candidates(case, settings).items():
        notes[name] = _best(variants, inputs)
        contenders[name] = Contender(variants[notes[name]], inputs, name != LIMIT, 1 if name == OURS else _PEER_SLACK)
    if LIMIT in settings.peers and case.kind == "ragged":
        contenders[LIMIT] = Contender(_mm, Inputs.draw(case.neighbour(), case.layout, kind, settings.place), False)
        notes[LIMIT] = f"{BASELINE} at {case.neighbour()}"
    timings = timing.measure(contenders, inputs, settings.seconds)
    if not timings[OURS].fault:
        a, b, out = inputs.sets[0]
        kernel = gemmforge.kernel_for(a, b, out=out, **settings.keywords)
        notes[OURS] = str(kernel.strategy) if kernel else ""
    return {name: (each, notes[name]) for name, each in timings.items()}


def time_all(case: Case, settings: Settings) -> dict[str, dict[str, Any]]:
    """By contender, as JSON values. A wrong result has no time."""
    timings = _time(case, settings)
    timing.settle()
    return {
        name: {"fault": each.fault}
        if each.fault
        else {"microseconds": each.microseconds, "spread": each.spread, "variant": note}
        for name, (each, note) in timings.items()
    }
