"""Runs the suite as jobs, one for each kernel on each device, and sums it up."""

import functools
import os
import re
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from gemmforge import registry
from gemmforge.errors import CheckFailed, RequestError, Unavailable
from gemmforge.jobs import Runner, cores
from gemmforge_conformance import suite
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Declined

_MOST_ON_A_CHIP = 16  # workers; each holds a context there
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Result(NamedTuple):
    case: str
    outcome: str  # passed, failed or skipped
    message: str = ""
    seconds: float = 0


class Job(NamedTuple):
    selection: Selection
    group: str
    identity: str  # of the device that the report names
    started: float  # tells this run from others that a lasting worker has served


@functools.lru_cache(maxsize=1)
def _groups(selection: Selection, started: float) -> dict[str, list[suite.Check]]:
    groups: dict[str, list[suite.Check]] = {}
    for check in suite.select(selection):
        groups.setdefault(check.group, []).append(check)
    return groups


def _result(check: suite.Check) -> Result:
    start, outcome, message = time.perf_counter(), "passed", ""
    try:
        check.run()
    except Declined as refusal:
        outcome, message = "skipped", str(refusal)
    except CheckFailed as failure:
        outcome, message = "failed", str(failure)
    except Exception:
        outcome, message = "failed", traceback.format_exc()
    return Result(check.name, outcome, message, time.perf_counter() - start)


def check_kernel(job: Job) -> list[Result]:
    """One worker takes all the cases of a kernel, so that it is generated once."""
    if (found := registry.device(job.group.partition("/")[0]).identity) != job.identity:
        raise Unavailable(f"a worker has {found} in place of {job.identity}")
    return list(map(_result, _groups(job.selection, job.started)[job.group]))


def _writable(junit: str | os.PathLike[str]) -> Path:
    path = Path(junit).expanduser()
    if path.is_dir():
        raise RequestError(f"{junit} is a folder; name a file for the JUnit report")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")  # an older report must not pass for that of a run that is killed
    except OSError as error:
        raise RequestError(f"cannot write {junit}: {error.strerror}") from None
    return path


def _write_junit(path: Path, results: list[Result], seconds: float) -> None:
    counts, root = Counter(result.outcome for result in results), ElementTree.Element("testsuites")
    totals = {"tests": len(results), "failures": counts["failed"], "errors": 0, "skipped": counts["skipped"]}
    attributes = {"name": "gemmforge", "time": f"{seconds:.3f}"} | {key: str(count) for key, count in totals.items()}
    parent = ElementTree.SubElement(root, "testsuite", attributes)
    for result in results:  # named as pytest names them
        named = {"classname": "test_conformance", "name": f"test[{result.case}]", "time": f"{result.seconds:.3f}"}
        case, text = ElementTree.SubElement(parent, "testcase", named), _NOT_XML.sub("\ufffd", result.message)
        if tag := {"failed": "failure", "skipped": "skipped"}.get(result.outcome):
            ElementTree.SubElement(case, tag, message=text.partition("\n")[0]).text = text
    ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)


def run(
    selection: Selection, junit: str | os.PathLike[str] | None, quiet: bool, workers: int | None, scheduler: str | None
) -> dict[str, Any]:
    devices, started = {device.name: device for device in selection.open()}, time.time()
    if not devices:
        raise Unavailable("no device is available; `gemmforge devices` says why")
    selection = selection._replace(devices=tuple(devices))
    groups, path = _groups(selection, started), None if junit is None else _writable(junit)
    jobs = [Job(selection, group, devices[group.partition("/")[0]].identity, started) for group in groups]
    if not all(device.emulated for device in devices.values()):
        workers = workers or min(cores(), _MOST_ON_A_CHIP)

    def sound(rows: list[Any]) -> bool:
        return all(Result(*row).outcome != "failed" for row in rows)

    def died(job: Job, error: Exception) -> list[Result]:
        return [Result(check.name, "failed", f"among this kernel's cases, {error}") for check in groups[job.group]]

    with Runner(scheduler, workers) as runner:
        keyed = {repr((job.selection, job.group, job.identity)): job for job in jobs}
        found = runner.run("kernels", check_kernel, keyed, keep=False, sound=sound, died=died)
    results, seconds = [Result(*row) for rows in found.values() for row in rows], time.time() - started
    if path:
        _write_junit(path, results, seconds)
    counts = Counter(result.outcome for result in results)
    failures = [{"case": each.case, "message": each.message} for each in results if each.outcome == "failed"]
    refusals = {each.case.rpartition("/")[0]: each.message for each in results if each.outcome == "skipped"}
    if not quiet:
        for group, reason in refusals.items():
            print(f"SKIPPED {group}: {reason}")
        for failure in failures:
            print(f"\nFAILED {failure['case']}\n{failure['message']}")
        totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
        print(
            f"{totals} in {seconds:.1f} s" + f", with {runner.resumed} kernels from a killed run" * bool(runner.resumed)
        )
    if counts.keys() == {"skipped"}:
        raise RequestError(f"no case ran, since each strategy was refused: {next(iter(refusals.values()))}")
    return {
        "devices": [
            {"name": device.name, "identity": device.identity, "level": "emulated" if device.emulated else "run"}
            for device in devices.values()
        ],
        "seed": selection.seed,
        **{outcome: counts[outcome] for outcome in ("passed", "failed", "skipped")},
        "resumed": runner.resumed,
        "failures": failures,
        "refusals": refusals,
    }
