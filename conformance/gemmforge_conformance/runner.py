"""Runs the suite as jobs, one for each kernel on each device, and sums it up."""

import itertools
import os
import pickle
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gemmforge import storage
from gemmforge.core.pooling import cores
from gemmforge.errors import Error, RequestError, Unavailable
from gemmforge.jobs import Runner
from gemmforge_conformance import gaps, suite, supervisor
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.reports import describe, writable
from gemmforge_conformance.subjects import Subject
from gemmforge_conformance.supervisor import Job, Result

_MOST_ON_A_CHIP = 16  # workers; each holds a context there
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _text(result: Result) -> str:
    return result.message + f"\nTo repeat: {result.reproducer}" * bool(result.reproducer)


def _write_junit(path: Path, results: Sequence[Result], seconds: float, properties: dict[str, Any]) -> None:
    counts, root = Counter(result.outcome for result in results), ElementTree.Element("testsuites")
    skipped = counts["skipped"] + counts["gap"]
    totals = {"tests": len(results), "failures": counts["failed"], "errors": 0, "skipped": skipped}
    attributes = {"name": "gemmforge", "time": f"{seconds:.3f}"} | {key: str(count) for key, count in totals.items()}
    parent = ElementTree.SubElement(root, "testsuite", attributes)
    listed = ElementTree.SubElement(parent, "properties")
    for name, value in properties.items():
        ElementTree.SubElement(listed, "property", name=name, value=_NOT_XML.sub("\ufffd", str(value)))
    for result in results:  # named as pytest names them
        named = {"classname": "test_conformance", "name": f"test[{result.case}]", "time": f"{result.seconds:.3f}"}
        case, text = ElementTree.SubElement(parent, "testcase", named), _NOT_XML.sub("\ufffd", _text(result))
        if tag := {"failed": "failure", "skipped": "skipped", "gap": "skipped"}.get(result.outcome):
            ElementTree.SubElement(case, tag, message=text.partition("\n")[0], type=result.outcome).text = text
    storage.write({path: ElementTree.tostring(root, "utf-8", xml_declaration=True)})


def _brevity(subject: Subject) -> int:
    return 0 if subject.whole or not subject.rows or "grid-limits" in subject.only else 2 if subject.only else 1


def _results(selection: Selection, declared: Sequence[gaps.Gap], runner: Runner, quiet: bool) -> list[Result]:
    known: dict[str, gaps.Gap | None] = {}
    jobs, started = {}, time.time()
    groups = [list(each) for _, each in itertools.groupby(suite.select(selection), lambda check: id(check.trial))]
    # The longest first, so that no worker is left alone with one at the end.
    for checks in sorted(groups, key=lambda each: _brevity(each[0].trial.subject)):
        device, names = checks[0].trial.device, tuple(check.name for check in checks)
        known |= {name: gaps.find(name, device.arch, declared) for name in names}
        subject, excused = pickle.dumps(checks[0].trial.subject), tuple(name for name in names if known[name])
        job = Job(selection, subject, names, excused, device.identity, started)
        jobs[repr((selection, names[0], device.identity))] = job

    def sound(rows: list[Any]) -> bool:
        return all(Result(*row).outcome != "failed" for row in rows)

    def died(job: Job, error: Exception) -> list[Result]:
        return [Result(name, "failed", f"among this kernel's cases, {error}") for name in job.checks]

    def judged(result: Result) -> Result:
        outcome, message = gaps.verdict(result.outcome, result.message, known[result.case])
        return result._replace(outcome=outcome, message=message)

    def arrived(_: str, rows: list[Any]) -> None:
        """At once, so that a run that is killed has still said what failed."""
        for result in (judged(Result(*row)) for row in rows):
            if result.outcome == "failed" and not quiet:
                print(f"\nFAILED {result.case}\n{_text(result)}", flush=True)

    with runner, supervisor.child():
        found = runner.run(
            "kernels", supervisor.check_kernel, jobs, keep=False, sound=sound, died=died, arrived=arrived
        )
    results = [judged(Result(*row)) for rows in found.values() for row in rows]
    if not any(result.outcome in ("passed", "failed") for result in results):
        why = results[0].message if results else f"shard {selection.shard} is empty; use fewer"
        raise RequestError(f"no case ran, or each is a declared gap: {why}")
    return results


def run(
    selection: Selection, junit: str | os.PathLike[str] | None, quiet: bool, workers: int | None, scheduler: str | None
) -> dict[str, Any]:
    path, started = None if junit is None else writable(junit), time.time()
    try:
        declared, _ = gaps.read(selection.gaps), suite.Focus.of(selection)
        devices = {device.name: device for device in selection.open()}
        if not devices:
            raise Unavailable("no device is available; `gemmforge devices` says why")
        described = list(map(describe, devices.values()))
        if not all(device.emulated for device in devices.values()):
            workers = workers or min(cores(), _MOST_ON_A_CHIP)
        runner = Runner(scheduler, workers)
        results = _results(selection._replace(devices=tuple(devices), gaps=""), declared, runner, quiet)
    except Error as error:
        if path:  # for a CI that reads only the report
            _write_junit(path, [Result("start", "failed", str(error))], time.time() - started, {})
        raise
    seconds, counts = time.time() - started, Counter(result.outcome for result in results)
    if path:
        properties = {f"{each['name']} {key}": value for each in described for key, value in list(each.items())[1:]}
        chosen = {key: getattr(selection, key) for key in ("seed", "shard", "full", "random", "case", "gaps")}
        _write_junit(path, results, seconds, properties | chosen)
    failures = [each for each in results if each.outcome == "failed"]
    excused = {each.case: each.message for each in results if each.outcome == "gap"}
    refusals = {each.case.rpartition("/")[0]: each.message for each in results if each.outcome == "skipped"}
    ran = {each.case.rpartition("/")[0] for each in results if each.products}
    products, refused = sum(each.products for each in results), {x.case.rpartition("/")[0]: x.refused for x in results}
    if not quiet:
        for group, reason in refusals.items():
            print(f"SKIPPED {group}: {reason}")
        for group, reason in {case.rpartition("/")[0]: reason for case, reason in excused.items()}.items():
            print(f"GAP in {group}: {reason.splitlines()[0]}")
        for each in described:
            print(f"{each['name']}: {each['level']}" + f" on {each['identity']}" * (each["identity"] != each["name"]))
        passed_over = f"; {sum(refused.values())} other draws were refused" * bool(selection.random)
        print(f"{products} products were right, on {len(ran)} kernels{passed_over}")
        totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
        totals += f", {counts['gap']} in declared gaps" * bool(excused)
        resumed = f", with {runner.resumed} kernels from a killed run" * bool(runner.resumed)
        print(f"{totals} in {seconds:.1f} s{resumed}")
    return {
        "devices": described,
        "seed": selection.seed,
        **{outcome: counts[outcome] for outcome in ("passed", "failed", "skipped")},
        "products": products,
        "kernels": len(ran),
        "refused": sum(refused.values()),
        "resumed": runner.resumed,
        "failures": [{"case": each.case, "message": each.message, "reproducer": each.reproducer} for each in failures],
        "gaps": excused,
        "refusals": refusals,
    }
