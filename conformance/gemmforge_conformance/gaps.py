"""Declared gaps: the cases that a device is known not to pass, and the verdict on a case in their light."""

import fnmatch
import glob
import re
from collections.abc import Sequence
from typing import NamedTuple

from gemmforge import registry, storage
from gemmforge.errors import RequestError


def holds(name: str, text: str) -> bool:
    """Whether a case's name holds the text, in which * stands for anything."""
    return fnmatch.fnmatchcase(name, "*".join(["", *map(glob.escape, text.strip().split("*")), ""]))


class Gap(NamedTuple):
    text: str
    reason: str
    source: str
    may_fail: bool  # a plugin can declare only refusals: a wrong result is for the user to excuse


def read(file: str) -> list[Gap]:
    """Each line has a text as for --case, and then the reason. A # starts a comment."""
    try:
        lines = storage.read(storage.path(file)).decode("utf-8-sig").splitlines() if file else []
    except UnicodeError:
        raise RequestError(f"the gaps file {file} is not UTF-8 text: save it as that") from None
    gaps = []
    for number, line in enumerate(lines, 1):
        text, *reason = line.split(maxsplit=1) or ["#"]
        if text.startswith("#"):
            continue
        if not reason or not re.fullmatch(r"[\w*/=:+.-]+", text):
            example = "/prefetch=2/k-tail  hangs on this driver"
            raise RequestError(f"{file}, line {number}: {line!r} is not part of a case's name and a reason: {example}")
        gaps.append(Gap(text, reason[0].strip("# \t"), f"{file}, line {number}", True))
    return gaps


def find(case: str, arch: str, declared: Sequence[Gap]) -> Gap | None:
    own = [Gap(*each, f"the plugin of {arch}", False) for each in registry.gaps(registry.target(arch)).items()]
    return next((gap for gap in (*declared, *own) if holds(case, gap.text)), None)


def verdict(outcome: str, message: str, gap: Gap | None) -> tuple[str, str]:
    """What a case that `passed`, `failed`, was `refused` or `skipped` counts as: one of those but refused, or `gap`."""
    if gap and outcome == "passed":
        return "failed", f"it passes, but {gap.source} declares it a gap ({gap.reason}): remove that"
    if gap and (outcome == "refused" or (outcome == "failed" and gap.may_fail)):
        return "gap", f"{gap.reason} ({gap.source}): {message}"
    if outcome == "refused":
        return "failed", f"refused, and no gap is declared for it (see --gaps): {message}"
    return outcome, message
