"""`gemmforge problems` and `gemmforge generate --from`. Nothing slow is imported before one of them runs."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmforge import storage
from gemmforge.command import Json, print_table
from gemmforge.errors import RequestError

if TYPE_CHECKING:
    from gemmforge.library.kinds import Settings
    from gemmforge.workloads import Workload

DEFAULT_NAME = "gemmlib"
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on this Dask cluster.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Processes. By default, one for each core.")]


def read(file: Path, dtype: str, out_dtype: str | None, layout: str, arch: str | None) -> "Workload":
    from gemmforge import registry, workloads

    defaults = workloads.Defaults(dtype, out_dtype, layout, registry.target(arch).name if arch else "")
    workload = workloads.read(file, workloads.Workload(defaults, lambda remark: print(remark, file=sys.stderr)))
    print(f"{file}: {workload}", file=sys.stderr)
    return workload


def _reading(workload: "Workload") -> dict[str, Any]:
    return {
        "formats": list(workload.formats),
        "passed_over": dict(workload.passed),
        "unread_lines": workload.unread_lines,
        "unread": [remark._asdict() for remark in workload.unread],
    }


def problems(
    file: Annotated[Path, typer.Argument(help="A log or a list of shapes; - is standard input.")],
    arch: Annotated[str | None, typer.Option(help="Decides the kind of fp8, unless the file names a chip.")] = None,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="Of A and B, where the file has none.")] = "bf16",
    out_dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Of D, where the file has none.")] = None,
    layout: Annotated[str, typer.Option(help="Where the file has none.")] = "rcr",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print m,n,k,batch,a,b,d,layout,count.")] = False,
    as_json: Json = False,
) -> None:
    """List the problems in a vendor library's log, a tuning file or a CSV file."""
    from gemmforge.workloads.record import COLUMNS

    if as_csv and as_json:
        raise RequestError("choose --csv or --json")
    workload = read(file, dtype, out_dtype, layout, arch)
    if workload.unread_lines and not workload.calls:
        raise RequestError(f"no problem in {file} could be read")
    headings, rows = (*COLUMNS, "count"), [(*row, count) for row, count in workload.rows().items()]
    features = workload.features()
    if as_json:
        listed = [dict(zip(headings, row, strict=True)) | {"with": features[row[:-1]]} for row in rows]
        print(json.dumps({"problems": listed} | _reading(workload), indent=2))
    elif as_csv:  # every cell is a number or one of gemmforge's own words
        print(*(",".join(map(str, row)) for row in (headings, *rows)), sep="\n")
    else:
        ways = ((*row, "; ".join(each or "-" for each in features[row[:-1]])) for row in rows)
        print_table((*headings, "with"), ways)


def generate(
    workload: "Workload",
    settings: "Settings",
    output: Path,
    name: str | None,
    scheduler: str | None,
    workers: int | None,
    as_json: bool,
) -> None:
    from gemmforge.jobs import Runner
    from gemmforge.library import build, files
    from gemmforge.runtime.launcher import stem

    name, output = stem(name or DEFAULT_NAME), storage.path(output)
    with Runner(scheduler, workers) as runner:
        library = build.build(workload.defaults.arch, workload, settings, runner)
    if not library.kinds:
        raise RequestError(f"there is no library to write: no problem was read that {library.arch} can serve")
    data, paths = files.write(library, output, name)
    if as_json:
        parts = ("assembly", "binary", "manifest")
        kernels = [each | {x: str((output / each[x]).absolute()) for x in parts} for each in data["kernels"]]
        report: dict[str, Any] = {"kernels": kernels, "library": {x: str(path.absolute()) for x, path in paths.items()}}
        report |= {key: data[key] for key in ("kinds", "problems")} | {"resumed": runner.resumed}
        report |= {key: [x._asdict() for x in getattr(library, key)] for key in ("unserved", "partly_served")}
        print(json.dumps(report | _reading(workload), indent=2))
        return
    timed = [each for each in data["problems"] if each["modelled_seconds"]]
    served, spent = Counter(each["kernel"] for each in data["problems"]), Counter[str]()
    for each in timed:
        spent[each["kernel"]] += each["count"] * each["modelled_seconds"]
    total, least = spent.total() or 1, sum(each["count"] * each["best_modelled_seconds"] for each in timed) or 1
    rows = (
        (x["name"], x["strategy"].partition(",")[0], x["assumes"], served[x["name"]], f"{spent[x['name']] / total:.0%}")
        for x in data["kernels"]
    )
    print_table(("kernel", "strategy", "its fast entry assumes", "problems", "modelled time"), rows)
    print(f"\n{len(data['kernels'])} kernels serve {len(library.kinds)} of {len(workload.calls)} problems", end="")
    print(f", {len(library.partly_served)} of them in part" * bool(library.partly_served), end="")
    print(f". Modelled, they take {total / least - 1:.1%} longer than with the best kernel for each.")
    print(*(f"kind      {name.upper()}_{kind}" for kind in data["kinds"]), sep="\n")
    print(*(f"{part:9} {path}" for part, path in paths.items()), sep="\n")
