import os

import pytest
import xe_tools


@pytest.fixture(scope="session")
def intel():
    """Intel's iga64 and ocloc. Without them a test is skipped, unless CI is set."""
    if xe_tools.MISSING:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(xe_tools.MISSING)
    return xe_tools
