"""Reads the files in which people keep their GEMM problems. Content decides the format, and lines are streamed."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gemmforge.errors import RequestError
from gemmforge.workloads import blas, onednn, table
from gemmforge.workloads.record import Call, Defaults, Place, Remark, Workload

__all__ = ["Call", "Defaults", "Place", "Remark", "Workload", "numbered_lines", "read"]

# A line that holds the mark goes to the reader. TunableOp rows may end in a profile line, so they come before those.
_LOGS = (
    ("_verbose,", "oneDNN verbose log", onednn.verbose),
    ("TunableOp_", "TunableOp CSV", blas.tunable),
    ("-bench", "hipblaslt-bench or rocblas-bench lines", blas.command),
    ("function", "hipBLASLt or rocBLAS profile", blas.profile),
)
_INVISIBLE = re.compile(
    "\ufeff|\x1b\\[[0-9;]*[A-Za-z]"
)  # the mark of a file that was appended, and a terminal's colours
_FORMATS = ", ".join(name for _, name, _ in _LOGS) + ", benchdnn file, or CSV whose header has m, n and k"


def read(path: Path, workload: Workload) -> Workload:
    """Adds a file's problems; `-` is standard input."""
    try:
        _read(path, workload, onednn.Benchdnn(workload), ())
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from None
    if not workload.formats:
        raise RequestError(f"{path} holds no problem in a known form. These are read, as plain text: {_FORMATS}")
    workload.close()
    return workload


@contextlib.contextmanager
def numbered_lines(path: Path) -> Iterator[Iterator[tuple[int, str]]]:
    with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
        yield enumerate(io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace"), 1)


def _read(path: Path, workload: Workload, benchdnn: onednn.Benchdnn, including: tuple[Path, ...]) -> None:
    def include(name: str) -> None:
        other = path.parent / name
        if other.resolve() in (chain := (*including, path.resolve())):
            raise RequestError(f"{name!r} includes itself")
        try:
            _read(other, workload, benchdnn, chain)
        except OSError as error:
            raise RequestError(f"cannot read {name!r}: {error.strerror}") from None

    with numbered_lines(path) as lines:
        for number, line in lines:
            text, place = _INVISIBLE.sub("", line).strip(), Place(str(path), number)
            workload.notice(text)
            if not workload.formats and (header := table.header(line)):
                table.read(header, lines, place, workload)
            elif text and text[0] != "#":
                text = _continued(text, lines)
                if not _log_line(text, place, workload) and not benchdnn.line(text, place, include):
                    workload.passed["lines of other text"] += 1


def _continued(text: str, lines: Iterator[tuple[int, str]]) -> str:
    parts = [text]
    # Only a command or a benchdnn problem goes on: a progress spinner ends in a backslash too.
    while parts[-1].endswith("\\") and ("-bench" in text or onednn.STARTS.match(text)):
        parts[-1] = parts[-1][:-1]
        parts.append(next(lines, (0, ""))[1].rstrip())
    return "".join(parts)


def _log_line(text: str, place: Place, workload: Workload) -> bool:
    for mark, name, reader in _LOGS:
        if mark in text:
            try:
                calls = reader(text)
                if calls is None:
                    continue
                for call, count in calls:
                    workload.add(call, count, place)
                if not calls:
                    workload.passed["lines that run no GEMM"] += 1
            except RequestError as error:
                workload.reject(place, error)
            workload.formats[name] = None
            return True
    return False
