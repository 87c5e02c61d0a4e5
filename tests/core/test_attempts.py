"""Which of the ranked candidates are built."""

import pytest

from gemmforge.core import planner
from gemmforge.core.strategy import Strategy


@pytest.mark.parametrize("way", [("auto",) * 3, ("plain", "plain", "f32")])
def test_smaller_tiles_follow_when_all_the_best_are_refused(way):
    large = [Strategy((256, 128, 64), (2, 1), "any", group=each, scales=way) for each in range(1, 40)]
    later = [Strategy((rows, 128, 64), (2, 1), "any", scales=way) for rows in (192, 128, 96, 64)]
    tried = [each.tile[0] for each in planner.attempts(large + later)]
    assert tried[-3:] == [256, 128, 64] and len(tried) <= planner.MAX_ATTEMPTS + 2
