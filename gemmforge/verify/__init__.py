"""Builds one multiplication, runs it on a device and compares the result with numpy's."""

from gemmforge.verify.case import Case, Values, first_use_cases
from gemmforge.verify.compare import Multiply, Outcome, arguments, check
from gemmforge.verify.drawing import build
from gemmforge.verify.guarded import Guarded, Placement

__all__ = [
    "Case",
    "Guarded",
    "Multiply",
    "Outcome",
    "Placement",
    "Values",
    "arguments",
    "build",
    "check",
    "first_use_cases",
]
