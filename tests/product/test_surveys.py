"""Surveys that come from the disk cache."""

import pytest

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED
from gemmforge.runtime import options, surveys


@pytest.mark.parametrize(("arch", "dtype"), [("xe2", "bf16"), ("gfx1201", "bf16,mxfp4")])
def test_a_kept_survey_ranks_as_a_new_one(arch, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMFORGE_CACHE_DIR", str(tmp_path))
    backend, problem = registry.backend(arch), options.problem(dtype, shape="40x1000x3000")
    new = planner.rank(backend, problem, ALIGNED, surveyor=surveys.survey.__wrapped__)
    monkeypatch.setattr(planner, "survey", None)
    assert (
        planner.rank(backend, problem, ALIGNED, surveyor=surveys.survey.__wrapped__).candidates == new.candidates != []
    )
