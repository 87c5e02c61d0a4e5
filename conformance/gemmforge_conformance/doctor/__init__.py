"""`gemmforge doctor`: climbs from loading a module to a whole GEMM, and stops at the first stage that goes wrong."""

import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from gemmforge import isolation, registry, storage
from gemmforge.core.kernel import Backend
from gemmforge.errors import CheckFailed, DeviceError, Error, Refusal, RequestError
from gemmforge.runtime import manifest
from gemmforge_conformance.doctor import tasks
from gemmforge_conformance.doctor.probes import STAGES, Probe
from gemmforge_conformance.gaps import holds
from gemmforge_conformance.reports import writable

FORMAT, VERSION = "gemmforge doctor", 1
_MOST_FAILURES = 5  # in one stage: each may have taken the time limit twice
_RETRIES = {
    "passed": "it passes with full waits and nops, so a wait or a hazard rule is missing",
    "failed": "it fails with full waits and nops too, so timing is not the cause",
    "skipped": "it was not tried with full waits and nops",
}
Record = dict[str, Any]


def _child() -> isolation.Child:
    return isolation.Child() if registry.is_installed() else isolation.InProcess()


def _perform(child: isolation.Child, name: str, units: int, kernel: Any, task: tasks.Task, seconds: float) -> Record:
    try:
        child.call(tasks.perform, name, units, kernel, task, seconds)
    except Error as error:
        if stopped := not isinstance(error, CheckFailed):  # after a fault, a driver fails every later call
            child.stop()
        return {"outcome": "failed", "message": str(error), "stopped": stopped, "task": task, "kernel": kernel}
    return {"outcome": "passed"}


def _try(child: isolation.Child, device: Record, backend: Backend, probe: Probe, seconds: float) -> Record:
    try:
        kernel = probe.build(backend)
    except Error as error:
        if isinstance(error, Refusal) or backend is not registry.backend(device["arch"]):
            return {"outcome": "skipped", "message": str(error)}
        raise
    for task in probe.tasks(kernel):
        record = _perform(child, device["name"], device["units"], manifest.pack(kernel), task, seconds)
        if record["outcome"] == "failed":
            return record | {"checkers": backend.assembler.check(kernel.module)[:10]}
    return {"outcome": "passed"}


def _stage(child: isolation.Child, device: Record, probes: Sequence[Probe], seconds: float) -> Iterator[Record]:
    """The process ends with the stage."""
    backend = registry.backend(device["arch"])
    cautious = getattr(backend.assembler, "cautious", None)
    with child:
        for probe in probes:
            record = _try(child, device, backend, probe, seconds)
            if record["outcome"] == "failed" and not (probe.relied_on or record["stopped"]):
                record = {"outcome": "noted", "message": "this does not hold here, and nothing relies on it"}
            elif record["outcome"] == "failed":
                again: Record = {"outcome": "skipped", "message": "this target's assembler has no such form"}
                if cautious:
                    again = _try(child, device, attrs.evolve(backend, assembler=cautious()), probe, seconds)
                record["retry"] = {"outcome": again["outcome"], "message": again.get("message", "")}
            yield {"name": probe.name, "statement": probe.statement, **record}


def climb(
    name: str | None, file: str | os.PathLike[str], only: str, seconds: float, show: Callable[[str], None]
) -> Record:
    """The report, which is in the file after each probe: a hung GPU can take the machine with it."""
    with _child() as child:
        return _climb(child, name, file, only, seconds, show)


def _climb(
    child: isolation.Child,
    name: str | None,
    file: str | os.PathLike[str],
    only: str,
    seconds: float,
    show: Callable[[str], None],
) -> Record:
    if not 0 < seconds <= 1e6:
        raise RequestError(f"a timeout of {seconds:g} s is not above 0 and at most a million")
    report: Record = {"format": FORMAT, "version": VERSION, "host": platform.platform()}
    report |= {"python": platform.python_version(), "device": {"name": name}, "only": only}
    report |= {"passed": False, "finding": "the run did not finish", "probes": []}
    try:
        device = report["device"] = child.call(tasks.open_device, name, seconds)
    except (isolation.Stopped, DeviceError) as error:
        report["finding"] = f"loading/device failed: {error}"
        storage.write({storage.path(file): json.dumps(report, indent=1).encode()})
        return report

    backend = registry.backend(device["arch"])
    stages = {
        stage: [probe for probe in probes(backend, device["units"]) if holds(f"{stage}/{probe.name}", only)]
        for stage, probes in STAGES.items()
    }
    if not any(stages.values()):
        raise RequestError(f"no probe's name holds {only!r}; names are STAGE/PROBE, with stages {', '.join(STAGES)}")
    path = writable(file)

    def save(finding: str) -> Record:
        report["finding"] = finding
        storage.write({path: json.dumps(report, indent=1).encode()})
        return report

    show(f"{device['name']}: {device['identity']}")
    for stage, probes in ((stage, probes) for stage, probes in stages.items() if probes):
        failures = []
        save(f"the run did not finish the stage {stage}")
        for record in _stage(child, device, probes, seconds):
            record["name"] = f"{stage}/{record['name']}"
            report["probes"].append(record)
            save(report["finding"])
            show(f"{record['outcome']:8}{record['name']}: {record['statement']}")
            if "message" in record:
                show("\n".join(f"{'':8}{line}" for line in record["message"].splitlines()))
            failures += [record] * (record["outcome"] == "failed")
            if len(failures) == _MOST_FAILURES:
                break
        if failures:
            return save(f"{failures[0]['name']} failed; {_RETRIES[failures[0]['retry']['outcome']]}")
    outcomes = [record["outcome"] for record in report["probes"]]
    report["passed"] = "passed" in outcomes
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes))
    return save(f"{'nothing is wrong' if report['passed'] else 'nothing was shown'} ({device['level']}): {counts}")


def replay(file: str | os.PathLike[str], seconds: float, show: Callable[[str], None]) -> Record:
    """Runs each kernel that failed, as the report holds it and with the same inputs, on the chip's emulator."""
    content = storage.read(path := storage.path(file))
    with manifest.reading(path, "a doctor's report"):
        report = json.loads(content)
        if report["format"] != FORMAT:
            raise ValueError(f"its format is {report['format']!r}")
        if report["version"] > VERSION:
            raise RequestError(f"it has version {report['version']}, and this reads {VERSION}: upgrade gemmforge")
        failed = [each for each in report["probes"] if each["outcome"] == "failed"]
        if not failed:
            raise RequestError(f"it holds no kernel that failed: {report['finding']}")
        jobs = [(each["name"], each["message"], each["kernel"], each["task"]) for each in failed]
        emulator, units = f"emulator:{report['device']['arch']}", int(report["device"]["units"])
        for _, _, kernel, _ in jobs:
            manifest.unpack(kernel)
    emulator, records = registry.device(emulator).name, []
    with _child() as child:
        for name, message, kernel, task in jobs:
            found = _perform(child, emulator, units, kernel, task, seconds)
            records.append({"name": name, "outcome": found["outcome"], "message": found.get("message", "")})
            show(f"{name}\n  on the chip: {message}\n  on {emulator}: {found.get('message', 'passed')}")
    passed = all(record["outcome"] == "passed" for record in records)
    finding = "the chip and the emulator disagree" if passed else "the emulator rejects a kernel too"
    return {"device": emulator, "passed": passed, "finding": finding, "probes": records}
