"""Keeps the tests' kernels out of the user's cache."""

import os
import tempfile


def pytest_configure(config):
    if "GEMMFORGE_CACHE_DIR" not in os.environ:  # workers inherit the controller's
        folder = tempfile.TemporaryDirectory(prefix="gemmforge-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["GEMMFORGE_CACHE_DIR"] = folder.name
