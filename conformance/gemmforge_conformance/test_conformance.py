"""What pytest collects: `pytest --pyargs gemmforge_conformance`."""

import pytest

from gemmforge.errors import CheckFailed
from gemmforge_conformance import gaps, suite
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Declined, Inapplicable


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    def marks(check: suite.Check) -> list[pytest.MarkDecorator]:
        """One worker takes all the cases of a kernel, so that it is generated once."""
        return [pytest.mark.xdist_group(str(groups[check.group]))] if hasattr(metafunc.config, "workerinput") else []

    checks = suite.select(Selection.of(metafunc.config))
    groups = {check.group: index for index, check in enumerate(checks)}
    metafunc.parametrize("check", [pytest.param(check, id=check.name, marks=marks(check)) for check in checks])


def test(check: suite.Check) -> None:
    gap = gaps.find(check.name, check.trial.device.arch, gaps.read(check.trial.selection.gaps))
    outcome, message = "passed", ""
    try:
        check.run()
    except Declined as refusal:
        outcome, message = "skipped" if isinstance(refusal, Inapplicable) else "refused", str(refusal)
    except CheckFailed as failure:
        outcome, message = "failed", str(failure)
    outcome, message = gaps.verdict(outcome, message, gap)
    if outcome == "failed":
        pytest.fail(message, pytrace=False)
    if outcome != "passed":
        (pytest.xfail if outcome == "gap" else pytest.skip)(message)
