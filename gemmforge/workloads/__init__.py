"""Reads the files in which people keep their GEMM problems. Content decides the format, and lines are streamed."""

import contextlib
import functools
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from gemmforge import storage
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
# The mark of a file that was appended, and a terminal's colours.
_INVISIBLE = re.compile("\ufeff|\x1b\\[[0-9;]*[A-Za-z]")
MAX_LINE = 1 << 24  # characters; a file may have any number of lines
MAX_DEPTH = 32  # of files that include each other
_FORMATS = ", ".join(name for _, name, _ in _LOGS) + ", benchdnn file, or CSV whose header has m, n and k"


def read(path: Path, workload: Workload) -> Workload:
    """Adds a file's problems; `-` is standard input."""
    _read(storage.path(path), workload, onednn.Benchdnn(workload), ())
    if not workload.formats:
        raise RequestError(f"{path} holds no problem in a known form. These are read, as plain text: {_FORMATS}")
    workload.close()
    return workload


@contextlib.contextmanager
def numbered_lines(path: Path) -> Iterator[Iterator[tuple[int, str]]]:
    def numbered(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise RequestError(f"{path}, line {number}: it is longer than the limit of {MAX_LINE:,} characters")
            yield number, line

    piped = str(path) == "-"
    with storage.doing(f"read {path}"), open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
        start = file.peek(4)[:4]  # zeros, in a log that was truncated while it was being written
        with io.TextIOWrapper(file, json.detect_encoding(start if any(start) else b""), "replace") as text:
            yield numbered(text)


def _read(path: Path, workload: Workload, benchdnn: onednn.Benchdnn, including: tuple[str, ...]) -> None:
    def include(name: str) -> None:
        if not os.path.isfile(other := path.parent / name):
            raise RequestError(f"cannot read {name[:200]!r}: there is no such file beside this one")
        if os.path.realpath(other) in (chain := (*including, os.path.realpath(path))):
            raise RequestError(f"{name!r} includes itself")
        if len(chain) > MAX_DEPTH:
            raise RequestError(f"files include each other more than {MAX_DEPTH} deep")
        _read(other, workload, benchdnn, chain)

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
