"""Builds one multiplication, runs it on a device and compares the result with numpy's."""

from gemmforge.verify.case import Case, Values, first_use_cases
from gemmforge.verify.compare import Multiply, Outcome, check
from gemmforge.verify.guarded import Placement

__all__ = ["Case", "Multiply", "Outcome", "Placement", "Values", "check", "first_use_cases"]
