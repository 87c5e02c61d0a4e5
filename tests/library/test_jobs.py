"""Jobs on processes and on a local Dask cluster, with kills."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from gemmforge import Unavailable
from gemmforge.jobs import Runner, WorkerDied
from gemmforge_conformance import suite
from gemmforge_conformance.plugin import Selection

BUILD = ["generate", "--arch", "gfx950", "--from", "shapes.csv", "--strategy", "tile=32x32x128", "--json"]
SWEEP = ["conform", "--device", "emulator:gfx950", "--case", "/atom=*i8*/checkers", "--json"]
SHAPES = "m,n,k,layout\n8,8,8,rcr\n8,8,8,rcc\n8,8,8,ccc\n"


@pytest.fixture
def start(start, tmp_path, monkeypatch):
    """Starts a Python module in a folder with shapes and an empty cache."""
    monkeypatch.setenv("GEMMFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("shapes.csv").write_text(SHAPES)
    return start


def cases():
    return len(suite.select(Selection((SWEEP[2],), case=SWEEP[4])))


def after_one_job(process):
    assert any(": 1 of " in line for line in process.stderr)


def report(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return json.loads(output)


@pytest.mark.parametrize("command", [BUILD, pytest.param(SWEEP, marks=pytest.mark.full)], ids=["build", "sweep"])
def test_a_killed_run_resumes(command, start):
    first = start("gemmforge", *command, "--workers", "2")
    after_one_job(first)
    first.kill()
    first.communicate(timeout=60)  # returns once the workers, which share its pipes, have ended too
    second = report(start("gemmforge", *command, "--workers", "1"))
    assert second["resumed"] >= 1
    if command is SWEEP:
        assert second["passed"] == cases() > 1
        assert report(start("gemmforge", *command, "--workers", "1"))["resumed"] == 0, "a finished sweep runs anew"
    else:
        assert len(second["problems"]) == 3


def test_a_job_that_ends_its_process_fails_alone():
    jobs = {"lives": "0", "dies": "__import__('os')._exit(1)", "lives too": "2"}
    with Runner(workers=2) as runner:
        results = runner.run("jobs", eval, jobs, keep=False, died=lambda job, error: type(error).__name__)
    assert results == {"lives": 0, "dies": WorkerDied.__name__, "lives too": 2}


def test_dask_with_a_worker_killed_midway(start):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **local) as cluster, distributed.Client(cluster) as client:
        address = cluster.scheduler_address
        worker = ["distributed.cli.dask_worker", address, "--nthreads=1", "--no-nanny", "--host=127.0.0.1"]
        victim = start(*worker, "--no-dashboard")
        build = start("gemmforge", *BUILD, "--scheduler", address)
        after_one_job(build)
        assert any(client.processing().values()), "the worker is in the middle of a job"
        os.kill(victim.pid, signal.SIGKILL)
        time.sleep(0.2)
        assert build.poll() is None, "nothing is built without a worker"
        start(*worker, "--no-dashboard")
        built = report(build)
        assert len(built["problems"]) == 3 and all(Path(each["binary"]).exists() for each in built["kernels"])
        assert report(start("gemmforge", *SWEEP, "--scheduler", address))["passed"] == cases()


def test_a_malformed_address_is_explained():
    pytest.importorskip("distributed")
    with pytest.raises(Unavailable, match="unknown address scheme"), Runner("nope://x"):
        pass
