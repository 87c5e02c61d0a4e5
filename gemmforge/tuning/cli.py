"""`gemmforge tune`. Nothing slow is imported before it runs."""

import json
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmforge.command import (
    Batch,
    Conjugate,
    Epilogue,
    Groups,
    Json,
    Layout,
    OutType,
    Scales,
    SumType,
    Triangle,
    Type,
    print_table,
)
from gemmforge.errors import CheckFailed, RequestError
from gemmforge.library import cli as library

if TYPE_CHECKING:
    from gemmforge.core.problem import Problem
    from gemmforge.library.kinds import Settings
    from gemmforge.workloads import Workload


def tune(
    shape: Annotated[list[str] | None, typer.Option(metavar="MxNxK", help="May be repeated.")] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Tune the problems in a log or a list of shapes.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="See `gemmforge devices`. By default, the first GPU.")] = None,
    dtype: Type = "bf16",
    out_dtype: OutType = None,
    accumulate: SumType = None,
    layout: Layout = "rcr",
    epilogue: Epilogue = None,
    conjugate: Conjugate = None,
    scales: Scales = None,
    batch: Batch = None,
    pointers: Annotated[bool, typer.Option("--pointers", help="The batch is lists of matrices.")] = False,
    groups: Groups = None,
    triangle: Triangle = None,
    with_c: Annotated[
        bool, typer.Option("--with-c", help="Tune kernels that can add C, as `generate` writes.")
    ] = False,
    candidates: Annotated[int, typer.Option(min=1, metavar="N", help="The planner's best, for each problem.")] = 16,
    seconds: Annotated[float, typer.Option(min=0, max=60, help="Of timing, for each candidate.")] = 0.1,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, the file that `matmul` reads.")
    ] = None,
    scheduler: library.Scheduler = None,
    workers: library.Workers = None,
    as_json: Json = False,
) -> None:
    """Check and time the best candidates on a device, and keep the winners for `matmul` and `generate`."""
    from gemmforge import storage
    from gemmforge.jobs import Runner
    from gemmforge.library.kinds import Settings
    from gemmforge.runtime import options, winners
    from gemmforge.tuning import search

    if not (shape or source):
        raise RequestError("say what to tune, with --shape MxNxK or --from FILE")
    more: dict[str, Any] = {"batch": batch, "pointers": pointers, "groups": groups, "triangle": triangle}
    if source and (given := [name for name, value in more.items() if value]):
        raise RequestError(f"--from says what the problems are: leave --{given[0]} out")
    if pointers and batch is None:
        raise RequestError("--pointers needs --batch, the length of the lists")
    asked = [
        options.problem(dtype, out_dtype, accumulate, layout, each, epilogue, conjugate, scales=scales, **more)
        for each in shape or ()
    ]
    file = storage.path(output or winners.path())
    with Runner(scheduler, workers) as runner:
        on = runner.call(search.chip, device)
        if source:
            workload = library.read(source, dtype, out_dtype, layout, on.arch)
            asked += _problems(workload, Settings(accumulate, epilogue, conjugate, scales=scales))
        problems = list(dict.fromkeys(each for problem in asked for each in search.as_multiplied(on, problem, with_c)))
        if not on.emulated:
            winners.append(file)
        outcomes = search.tune(on, problems, candidates, seconds, file, runner)

    rows = [_stated(problem) | outcome for problem, outcome in outcomes.items()]
    faults = [(row, each) for row in rows for each in row["candidates"] if each["fault"]]
    for row, each in faults:
        print(f"{row['shape']} {row['types']} with {each['strategy']}: {each['fault']}", file=sys.stderr)
    errors = [f"{row['shape']} {row['types']} is not tuned: {row['error']}" for row in rows if "error" in row]
    if len(errors) == len(rows) and not faults:
        raise RequestError("\n".join(errors) or "no problem was read that can be tuned")
    print(*(f"{error}\n" for error in errors), sep="", end="", file=sys.stderr)
    speeds = [row["untuned_speed"] for row in rows if row.get("untuned_speed")]
    mean, kept = statistics.geometric_mean(speeds) if speeds else None, sum("winner" in row for row in rows)
    if as_json:
        about = {"file": str(file.absolute()) if kept else None, "untuned_speed": mean, "resumed": runner.resumed}
        print(json.dumps(on._asdict() | about | {"problems": rows}, indent=2))
    else:
        print_table(("shape", "types", "layout", "passed", "µs", "untuned speed", "winner"), map(_cells, rows))
        if on.emulated:
            print(f"\n{on.device} checked the candidates. An emulator's time is not the chip's: no winner is kept.")
        if mean:
            print(f"\nOn {on.identity}, the untuned choice has {mean:.1%} of the winner's speed (geometric mean).")
        if kept:
            elsewhere = f"; to use that file, set {winners.VARIABLE}" * (file.resolve() != winners.path().resolve())
            print(f"{kept} winner{'s are' if kept > 1 else ' is'} kept in {file}{elsewhere}")
    if faults:
        raise CheckFailed(f"{len(faults)} of the candidates did not pass, and were left out")


def _problems(workload: "Workload", settings: "Settings") -> list["Problem"]:
    """Those of a library for this workload, the most work first."""
    from gemmforge import registry
    from gemmforge.runtime import winners
    from gemmforge.workloads import Remark

    found = []
    for call, tally in workload.calls.items():
        try:
            kind = settings.kind(served := settings.completed(call, registry.target(workload.defaults.arch)))
            if not winners.tunable(kind.problem):
                raise RequestError("it has sums of operands, for which the planner chooses")
        except RequestError as error:
            workload.tell(Remark(*tally.first, f"{call} is not tuned: {error}"))
        else:
            work = tally.calls * call.batch * call.m * call.n * call.k
            found.append((work, kind.use(served).problem(kind.problem)))
    return [problem for _, problem in sorted(found, key=lambda each: -each[0])]


def _stated(problem: "Problem") -> dict[str, Any]:
    types = f"{problem.a},{problem.b}->{problem.d}" + "+c" * bool(problem.c) + "+bias" * bool(problem.bias)
    types += "+scales" * any(problem.scaling) + "+function" * bool(problem.epilogue.steps)
    types += "+gate" * problem.epilogue.gated
    batching, (m, n, k) = problem.batching, problem.shape
    shape = f"{m}x{n * (1 + problem.epilogue.gated)}x{k}" + f" {problem.triangle}" * bool(problem.triangle)
    shape += f" in {problem.count} groups" * batching.groups
    shape = "list of " * batching.pointers + f"{problem.count} of " * bool(batching.dimensions) + shape
    return {"shape": shape, "types": types, "layout": problem.layout}


def _cells(row: dict[str, Any]) -> tuple[Any, ...]:
    """The winner is shown by the fields in which it differs from the untuned choice."""
    each = row["candidates"]
    start = row["shape"], row["types"], row["layout"], f"{sum(not x['fault'] for x in each)} of {len(each)}"
    if "winner" not in row:
        return *start, "", "", "none"
    untuned = each[0]["strategy"].split(",")
    changed = ",".join(field for field in row["winner"].split(",") if field not in untuned)
    speed = f"{row['untuned_speed']:.0%}" if row["untuned_speed"] else "failed"
    return *start, row["microseconds"], speed, changed or "the untuned choice"
