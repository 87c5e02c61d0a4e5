"""Keeps the tests' kernels out of the user's cache, and the user's tuning file out of the tests."""

import os
import tempfile


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="gemmforge-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("GEMMFORGE_CACHE_DIR", folder.name)  # workers inherit the controller's
    os.environ["XDG_DATA_HOME"] = folder.name
    os.environ.pop("GEMMFORGE_TUNING_FILE", None)
