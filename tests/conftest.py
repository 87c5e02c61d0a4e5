"""What all tests share. Their kernels stay out of the user's cache, and the user's tuning file out of them."""

import gc
import os
import subprocess
import sys
import tempfile

import pytest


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


def pytest_sessionfinish():
    gc.freeze()  # likewise the caches, by the collections at the exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("gemmforge_full"):
        pytest.skip("needs --gemmforge-full")


@pytest.fixture
def start():
    """Starts Python modules, which end with the test."""
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-m", *arguments], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
