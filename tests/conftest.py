"""Keeps the tests' kernels out of the user's cache, and the user's tuning file out of the tests; and saves CPU time."""

import gc
import os
import sys
import tempfile


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="gemmforge-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("GEMMFORGE_CACHE_DIR", folder.name)  # workers inherit the controller's
    os.environ["XDG_DATA_HOME"] = folder.name
    os.environ.pop("GEMMFORGE_TUNING_FILE", None)
    # Tests start over a hundred processes, each of which would compile the whole source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(100_000)  # a kernel's objects die together, once it is built


def pytest_collection_finish():
    gc.freeze()  # torch and thousands of test items would otherwise be walked by every full collection
