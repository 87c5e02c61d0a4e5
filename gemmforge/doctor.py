"""The command `gemmforge doctor`. Its stages are in `gemmforge_conformance.doctor`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from gemmforge import storage
from gemmforge.command import Json
from gemmforge.errors import RequestError


def doctor(
    device: Annotated[str | None, typer.Option(help="See `gemmforge devices`. By default, the first GPU.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The report.")] = Path(
        "gemmforge-doctor.json"
    ),
    only: Annotated[str, typer.Option(metavar="TEXT", help="Only the probes whose STAGE/NAME holds this.")] = "",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one run of a probe.")] = 60,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run what failed in this report on the emulator.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the first thing that goes wrong on a chip, and write a report to send in."""
    from gemmforge import isolation
    from gemmforge_conformance import doctor as stages

    def show(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    if replay and (device or only):
        raise RequestError("a report names its own device and probes: leave --device and --only out")
    if replay:
        report = stages.replay(replay, max(timeout, isolation.PATIENCE), show)
    else:
        report = stages.climb(device, output, only, timeout, show) | {"report": str(storage.path(output).absolute())}
    if as_json:
        probes = [{key: value for key, value in each.items() if key != "kernel"} for each in report["probes"]]
        print(json.dumps(report | {"probes": probes}, indent=2))
    show(f"\n{report['finding']}")
    if not replay:
        again = f"; `gemmforge doctor --replay {shlex.quote(str(output))}` emulates it."
        show(f"The report is {output}" + again * (not report["passed"]))
    if not report["passed"]:
        raise typer.Exit(1)
