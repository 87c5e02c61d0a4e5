"""The command `gemmforge bench`."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmforge import storage
from gemmforge.bench import report
from gemmforge.errors import CheckFailed, RequestError, Unavailable

if TYPE_CHECKING:
    from gemmforge.bench.shapes import Case

_OPTIONAL = (*report.PEERS[1:], report.LIMIT)
_MOST_WORKERS = 16  # each holds a context on the GPU


def _need(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Unavailable(f"this needs {package}: pip install 'gemmforge[bench]'")


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",") if name.strip()]


def _peers(text: str | None) -> list[str]:
    names = list(_OPTIONAL) if text is None else _names(text)
    if unknown := [name for name in names if name not in (report.BASELINE, *_OPTIONAL)]:
        raise RequestError(f"unknown peer {unknown[0]!r}; there are {', '.join((report.BASELINE, *_OPTIONAL))}")
    if importlib.util.find_spec("triton") is None:  # torch.compile generates Triton
        if text is not None and set(names) & set(report.PEERS[1:]):
            raise Unavailable("the peers torch.compile and triton need Triton, which is not installed")
        return [name for name in names if name not in report.PEERS]
    return names


def _cases(file: Path | None, given: list[str], layout: str, classes: str | None, seed: int | None) -> "list[Case]":
    from gemmforge.bench import shapes

    cases = [shapes.case(shape, layout) for shape in given]
    if file or not given:
        cases += shapes.read(file or shapes.DEFAULT)
    if not cases:
        raise RequestError(f"{file} lists no shape")
    known = list(dict.fromkeys(case.kind for case in cases))
    wanted = _names(classes or "") or known
    if unknown := [name for name in wanted if name not in known]:
        raise RequestError(f"no shape has the class {unknown[0]!r}; there are {', '.join(known)}")
    return [case for case in (cases if seed is None else shapes.fresh(cases, seed)) if case.kind in wanted]


def _check_destinations(output: Path | None, plot: Path | None) -> None:
    """Before the run, whose results would otherwise be lost."""
    for path in (output, plot):
        if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
            raise RequestError(f"cannot write {path}: name a file in a folder that exists and is writable")
    if plot:
        _need("matplotlib")
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise RequestError(f"the plot's name ends in .png, .svg or .pdf, and {plot} does not")


def bench(
    shape: Annotated[list[str] | None, typer.Option(metavar="MxNxK", help="Instead of the list. Repeatable.")] = None,
    layout: Annotated[str, typer.Option(help="Of each --shape.")] = "rcr",
    file: Annotated[Path | None, typer.Option("--from", metavar="CSV", help="Columns m,n,k[,layout,class].")] = None,
    classes: Annotated[str | None, typer.Option("--class", help="Only these: aligned,ragged,skinny.")] = None,
    fresh: Annotated[int | None, typer.Option(metavar="SEED", help="Two random shapes near each, instead.")] = None,
    peers: Annotated[str | None, typer.Option(help=f"Beside torch.mm. By default {','.join(_OPTIONAL)}.")] = None,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="bf16, f16, tf32, f32 or f64.")] = "bf16",
    strategy: Annotated[str | None, typer.Option(metavar="FIELDS", help="Fields to fix: tile=128x256x64.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=60, help="For each contender and shape.")] = 0.1,
    workers: Annotated[int | None, typer.Option(min=1, help="Compiling processes. By default one a core.")] = None,
    host: Annotated[bool, typer.Option("--host", help="Time the host's share of a call instead.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the JSON here.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")] = False,
) -> None:
    """Time gemmforge beside the installed peers on torch's first GPU, and check every result."""
    from gemmforge.command import print_table
    from gemmforge.core import types
    from gemmforge.core.strategy import parse_wishes

    kind, cases, chosen = types.dtype(dtype), _cases(file, shape or [], layout, classes, fresh), _peers(peers)
    if kind not in (types.BF16, types.F16, types.TF32, types.F32, types.F64):
        raise RequestError(f"bench times bf16, f16, tf32, f32 and f64, not {kind}")
    if host and kind == types.TF32:
        raise RequestError("--host takes the tensors' own type: use f32")
    if host and plot:
        raise RequestError("--host makes no plot")
    parse_wishes(strategy or "")
    _check_destinations(output, plot)
    _need("torch")
    import torch

    if not torch.cuda.is_available():
        raise Unavailable("bench needs a GPU, and torch finds none; `gemmforge run` checks kernels in an emulator")
    from gemmforge.bench import contenders, run
    from gemmforge.bench.host import measure
    from gemmforge.torch.tensors import torch_type

    results: dict[str, Any]
    if host:
        results = {"version": 1, **run.machine("cuda"), "host_microseconds": measure(torch_type(kind))}
        rows = [
            [name, *(f"{time:.1f}" for time in each.values())] for name, each in results["host_microseconds"].items()
        ]
        tables = [(["host time of a call", f"{report.OURS} us", "torch us"], rows)]
    else:
        settings = contenders.Settings(chosen, kind.name, seconds, strategy)
        workers = workers or min(os.cpu_count() or 1, _MOST_WORKERS)
        results = run.run(cases, settings, workers, lambda news: print(news, file=sys.stderr)) | {"fresh": fresh}
        tables = report.tables(results)

    text = json.dumps(results, indent=2)
    if as_json:
        print(text)
    else:
        for table in tables:
            print_table(*table)
            print()
    if output:
        storage.write({output: f"{text}\n".encode()})
    if plot:
        report.plot(results, plot)
    faults = report.faults(results.get("shapes", []))
    for where, name, fault in faults:
        print(f"{name} at {where}: {fault}", file=sys.stderr)
    if failed := sum(name == report.OURS for _, name, _ in faults):
        raise CheckFailed(f"gemmforge has no right result for {failed} of {len(cases)} shapes")
