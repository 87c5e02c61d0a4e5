"""Runs the suite under pytest, apart from the settings of whatever project the user is in, and sums it up."""

import contextlib
import importlib.util
import io
import os
import sys
from pathlib import Path
from typing import Any

import pytest

from gemmforge.errors import CheckFailed, RequestError, Unavailable
from gemmforge_conformance import suite
from gemmforge_conformance.plugin import Selection

_MOST_WORKERS = 16  # each holds a context on the chip


class _Tally:
    def __init__(self) -> None:
        self.passed, self.skipped = 0, 0
        self.failures: list[dict[str, str]] = []
        self.refusals: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid.partition("[")[2].rpartition("]")[0]
        if report.failed:
            self.failures.append({"case": name, "message": report.longreprtext})
        elif report.skipped:
            assert isinstance(report.longrepr, tuple)
            self.skipped += 1
            self.refusals[name.rpartition("/")[0]] = report.longrepr[2].removeprefix("Skipped: ")
        elif report.when == "call":
            self.passed += 1


def _parallel(workers: int | None, kernels: int) -> list[str]:
    workers = workers or min((os.cpu_count() or 1) - 1, kernels // 4, _MOST_WORKERS)
    if workers < 2 or not importlib.util.find_spec("xdist"):
        return []
    return ["-p", "xdist.plugin", f"--numprocesses={workers}", "--dist=loadgroup"]


def run(selection: Selection, junit: str | os.PathLike[str] | None, quiet: bool, workers: int | None) -> dict[str, Any]:
    devices = selection.open()
    if not devices:
        raise Unavailable("no device is available; `gemmforge devices` says why")
    checks = suite.select(selection)
    here = Path(__file__).parent
    arguments = [str(here / "test_conformance.py"), f"--config-file={here / 'pytest.ini'}", *selection.arguments()]
    arguments += ["--disable-plugin-autoload", "-p", "gemmforge_conformance.plugin", "--noconftest"]
    arguments += _parallel(workers, len({check.group for check in checks}))
    if junit is not None:
        path = Path(junit).expanduser()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if path.is_dir():
                raise RequestError(f"{junit} is a folder; name a file for the JUnit report")
        except OSError as error:
            raise RequestError(f"cannot write {junit}: {error.strerror}") from None
        arguments.append(f"--junitxml={path}")
    tally, output = _Tally(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(output if quiet else sys.stdout):
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # for the workers, which fill the cores themselves
        status = pytest.main(arguments, [tally]) if checks else pytest.ExitCode.OK
    done = tally.passed + tally.skipped + len(tally.failures)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or done < len(checks):
        raise CheckFailed(f"the suite stopped after {done} of {len(checks)} cases\n{output.getvalue()[-2000:]}".strip())
    if tally.skipped and not (tally.passed or tally.failures):
        raise RequestError(f"no case ran, since each strategy was refused: {next(iter(tally.refusals.values()))}")
    return {
        "devices": [
            {"name": device.name, "identity": device.identity, "level": "emulated" if device.emulated else "run"}
            for device in devices
        ],
        "seed": selection.seed,
        "passed": tally.passed,
        "failed": len(tally.failures),
        "skipped": tally.skipped,
        "failures": tally.failures,
        "refusals": tally.refusals,
    }
