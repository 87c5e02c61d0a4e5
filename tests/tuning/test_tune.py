"""The command: in this process on a device with a rigged clock, and from outside with kills."""

import importlib
import itertools
import json
import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gemmforge
from gemmforge import device, registry, verify
from gemmforge.core.problem import Problem, Shape
from gemmforge.core.types import BF16
from gemmforge.jobs import Progress
from gemmforge.runtime import winners
from gemmforge.tuning import race
from gemmforge.verify.reference import Reference

TUNE = ["tune", "--device", "rigged:0", "--seconds", "0"]
SHAPE = ["--shape", "96x96x40"]  # for which the planner takes the tile 32x32x16


def tile(strategy):
    return strategy.split(",")[0].removeprefix("tile=")


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def chosen():
    a = np.ones((96, 40), BF16.numpy)
    return tile(str(gemmforge.kernel_for(a, a.T, device="rigged:0").strategy))


@pytest.fixture
def rigged(site, file, monkeypatch):
    for module, name in ((device, "perf_counter"), (race, "_ROOM")):
        monkeypatch.setattr(module, name, getattr(module, name))  # put back afterwards
    monkeypatch.setattr(registry, "is_installed", lambda: False)
    registry.manager()
    monkeypatch.syspath_prepend(site)
    for name in ("gemmforge_tunechip", "rigged"):
        registry.register(importlib.import_module(name), name)
    yield lambda words: monkeypatch.setenv("RIGGED", words)
    for name in ("gemmforge_tunechip", "rigged"):
        registry.unregister(name)


def test_the_fastest_wins_and_is_used(rigged, cli, file):
    assert chosen() == "32x32x16"
    status, output, errors = cli(*TUNE, *SHAPE)
    assert status == 0, errors
    assert "the untuned choice has 50.0% of the winner's speed" in output and "tile=64x64x16" in output
    (line,) = lines(file)
    assert (line["version"], line["microseconds"], line["untuned_speed"]) == (1, 2000, 0.5)
    assert chosen() == tile(line["strategy"]) == "64x64x16"
    assert gemmforge.generate("tunechip", shape="96x96x40").strategy.tile == (64, 64, 16)
    assert not registry.device("rigged:0")._allocations


def test_kernels_with_c_have_winners_of_their_own(rigged, cli, file):
    assert cli(*TUNE, *SHAPE, "--with-c")[0] == 0
    assert [line["problem"]["c"] for line in lines(file)] == ["bf16"] and chosen() == "32x32x16"
    assert gemmforge.generate("tunechip", shape="96x96x40").strategy.tile == (64, 64, 16)


def test_a_gain_within_the_noise_leaves_the_untuned_choice(rigged, cli, file):
    rigged("close:64x64x16")
    assert cli(*TUNE, *SHAPE)[0] == 0
    assert [(tile(line["strategy"]), line["untuned_speed"]) for line in lines(file)] == [("32x32x16", 1)]


@pytest.mark.parametrize(("fault", "words"), [("wrong", "9216 of 9216 elements are wrong"), ("stray", "outside")])
def test_a_faulty_candidate_is_named_and_cannot_win(fault, words, rigged, cli, file):
    rigged(f"{fault}:64x64x16")
    status, _, errors = cli(*TUNE, *SHAPE)
    assert status == 1 and any("tile=64x64x16" in line and words in line for line in errors.splitlines())
    assert [tile(line["strategy"]) for line in lines(file)] == ["32x32x16"]


def test_no_input_comes_back_before_the_room_is_filled(rigged, cli):
    inputs = sys.modules["rigged"].Rigged.inputs
    assert cli(*TUNE, *SHAPE)[0] == 0
    sets = -(-race._ROOM // (2 * 96 * (40 + 40 + 96)))
    assert len(set(inputs[-sets:])) == sets and inputs[-sets - 1] == inputs[-1]


def test_a_log_is_tuned_but_for_what_is_named(rigged, cli, file):
    Path("log.csv").write_text("m,n,k,dtype,count\n96,96,40,bf16,1\n96,96,40,f64,1\n96,x,40,bf16,1\n70,96,40,bf16,9\n")
    status, output, errors = cli(*TUNE, "--from", "log.csv", "-o", "mine.jsonl", "--json")
    assert status == 0 and "line 4" in errors and "f64,f64->f64 is not tuned" in errors
    assert [line["problem"]["shape"] for line in lines(Path("mine.jsonl"))] == ["70x96x40", "96x96x40"]
    assert json.loads(output)["file"] == str(Path("mine.jsonl").absolute()) and not file.exists()


def test_a_batch_is_its_matrices_on_a_target_without_stacks(rigged, cli, file):
    Path("log.csv").write_text("m,n,k,batch\n96,96,40,3\n")
    assert cli(*TUNE, "--from", "log.csv")[0] == 0 and chosen() == "64x64x16"
    status, _, errors = cli("generate", "--arch", "tunechip", "--from", "log.csv")
    assert status == 0 and "is served without its batch" in errors


@pytest.mark.parametrize("shape", [(1, 70, 41), (70, 1, 41)])
def test_a_vector_is_timed_as_matmul_reads_it(shape, rigged, cli):
    assert cli(*TUNE, "--shape", "x".join(map(str, shape)))[0] == 0
    a, b = (np.ones((rows, shape[2]), BF16.numpy) for rows in shape[:2])
    assert gemmforge.kernel_for(a, b.T, device="rigged:0").strategy.tile == (64, 64, 16)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--shape MxNxK or --from FILE"),
        (["--shape", "8x0x8"], "no products"),
        ([*SHAPE, "--epilogue", "a_sums"], "no sums"),
        ([*SHAPE, "--pointers"], "needs --batch"),
        ([*SHAPE, "--dtype", "f64"], "cannot multiply f64"),
        ([*SHAPE, "-o", "shapes.csv"], "not a tuning file"),
    ],
)
def test_a_bad_request_is_explained(arguments, words, rigged, cli):
    Path("shapes.csv").write_text("m,n,k\n1,2,3\n")
    status, _, errors = cli(*TUNE, *arguments)
    assert status == 2 and words in errors and Path("shapes.csv").read_text() == "m,n,k\n1,2,3\n"


def test_an_emulator_checks_and_keeps_nothing(cli, file, monkeypatch):
    monkeypatch.setattr(registry, "is_installed", lambda: False)  # which spares the processes
    status, output, _ = cli("tune", "--device", "emulator:xe2", "--shape", "8x16x32", "--candidates", "2", "--json")
    (problem,) = json.loads(output)["problems"]
    assert [(each["fault"], each["microseconds"]) for each in problem["candidates"]] == [(None, None)] * 2
    assert status == 0 and "winner" not in problem and not file.exists()


def test_a_batch_with_scales_and_an_activation_is_checked(cli, file, monkeypatch):
    monkeypatch.setattr(registry, "is_installed", lambda: False)
    Path("log").write_text(
        "hipblaslt-bench -m 24 -n 16 -k 64 --transA T -r f8_r --d_type h --scaleA 2 --scaleB 1 --bias_vector "
        "--activation_type gelu --batch_count 2 --amaxD\nrocblas-bench -f gemm_batched -m 8 -n 8 -k 8 --batch_count 2"
    )
    status, output, errors = cli("tune", "--device", "emulator:gfx950", "--from", "log", "--candidates", "1", "--json")
    assert status == 0, errors
    found = {x["shape"]: [each["fault"] for each in x["candidates"]] for x in json.loads(output)["problems"]}
    assert found == {"2 of 16x24x64": [None], "list of 2 of 8x8x8": [None]}


A, B = np.ones((21, 32), BF16.numpy), np.ones((3, 32, 16), BF16.numpy)
GATE = {"gate": "halves", "activation": "silu"}


@pytest.mark.parametrize(
    ("words", "b", "keywords"),
    [
        ("--triangle lower", B[0], {"triangle": "lower"}),
        ("--batch 3 --pointers", list(B), {}),
        ("--epilogue bias,silu,gated", B[0], {"bias": B[0, 0], **GATE}),
        (
            "--groups 3 --epilogue silu,gated,gather",
            B,
            {"offsets": np.int32([2, 9, 21]), "gather": np.arange(21), **GATE},
        ),
    ],
)
def test_each_kind_of_work_is_timed_and_finds_its_own_winner(words, b, keywords, cli, file, monkeypatch):
    with monkeypatch.context() as patch:  # an emulator, timed as if it were a chip
        patch.setattr(registry, "is_installed", lambda: False)
        patch.setattr(registry.device("emulator:gfx950"), "emulated", False)
        for name, value in (("_ROOM", 1), ("_ROUNDS", (2, 2)), ("_MOST_CALLS", 1)):
            patch.setattr(race, name, value)
        options = f"--device emulator:gfx950 --shape 21x16x32 --layout rrr --candidates 1 {words}"
        status, _, errors = cli("tune", *options.split())
    assert status == 0, errors
    file.write_text(file.read_text().replace("edges=", "edges=gone"))
    with pytest.warns(RuntimeWarning, match="the winner .* is not used"):
        gemmforge.matmul(A, b, device="emulator:gfx950", **keywords)
    assert not winners.find("gfx950", Problem(layout="rrr", shape=Shape(21, 16, 32)), 0, any_chip=True)


def test_a_write_to_the_other_triangle_is_a_fault():
    case = verify.Case(Problem(triangle="lower"), (4, 4, 4))
    arrays = verify.build(case)
    before, product = {"d": arrays["d"].read()}, arrays["a"].read() @ arrays["b"].read()
    reference = Reference(case, arrays)
    arrays["d"].write(product)
    assert race._fault(reference, {"d": arrays["d"]}, before) == "6 of 16 elements are wrong"


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Progress("problems", 4, 1).step()
    assert "\r[############............] problems: 2 of 4" in capsys.readouterr().err


@pytest.fixture
def start(start, site, file, tmp_path, monkeypatch):
    """Starts a Python module that has the plugins installed."""
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("RIGGED_LOG", str(tmp_path / "launches"))
    return start


def shapes(count):
    return [word for k in range(count) for word in ("--shape", f"96x96x{40 + 8 * k}")]


def after_one_problem(process):
    assert any(line.startswith("problems: 1 of ") for line in process.stderr)


def report(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return json.loads(output)


def test_a_killed_run_keeps_its_winners_and_resumes(start, file):
    first = start("gemmforge", *TUNE, *shapes(2), "--workers", "2")
    after_one_problem(first)
    first.kill()
    first.communicate(timeout=60)
    (kept,) = lines(file)
    second = report(start("gemmforge", *TUNE, *shapes(2), "--json"))
    assert second["resumed"] == len(second["problems"][0]["candidates"]) + 1, "the kernels, and one problem"
    assert lines(file)[0] == kept and len(lines(file)) == 2


@pytest.mark.full
def test_a_crash_and_a_hang_cost_one_candidate_each(start, file, monkeypatch):
    monkeypatch.setenv("RIGGED", "crash:32x32x16 hang:64x64x16")
    (problem,) = report(start("gemmforge", *TUNE, *SHAPE, "--json"), status=1)["problems"]
    faults = {tile(each["strategy"]): each["fault"] for each in problem["candidates"]}
    assert "process ended" in faults["32x32x16"] and "hung" in faults["64x64x16"]
    assert tile(problem["winner"]) == "16x64x16" and problem["untuned_speed"] is None


@pytest.mark.full
def test_a_time_on_hip_is_the_devices(start, file, tmp_path, monkeypatch):
    pytest.importorskip("hip")
    here = Path(__file__).parent
    build = runpy.run_path(str(here.parent / "hip" / "test_hip.py"))["build"]
    library = build(here.parent / "hip" / "standin.c", tmp_path / "lib" / "libamdhip64.so")
    monkeypatch.setenv("PYTHONPATH", f"{here}{os.pathsep}{here.parent / 'hip'}")
    monkeypatch.setenv("GEMMFORGE_CACHE_DIR", str(tmp_path))  # the stand-in has to see each kernel assembled
    (problem,) = report(start("on_hip", str(library)))["problems"]
    assert [(each["microseconds"], each["fault"]) for each in problem["candidates"]] == [(1e6, None)] * 2
    assert [(line["arch"], line["units"]) for line in lines(file)] == [("gfx950", 1)]


@pytest.mark.full
def test_dask_with_a_worker_killed_midway(start, file):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **local) as cluster, distributed.Client(cluster) as client:
        address = cluster.scheduler_address
        worker = ["distributed.cli.dask_worker", address, "--nthreads=1", "--no-nanny", "--host=127.0.0.1"]
        workers = {name: start(*worker, "--no-dashboard", f"--name={name}") for name in ("one", "two")}
        client.wait_for_workers(2, timeout=300)
        run = start("gemmforge", *TUNE, *shapes(4), "--scheduler", address, "--json")
        after_one_problem(run)
        while not (busy := [each for each, tasks in client.processing().items() if tasks]):
            assert run.poll() is None
            time.sleep(0.01)
        workers[client.scheduler_info()["workers"][busy[0]]["name"]].kill()
        assert [tile(each["winner"]) for each in report(run)["problems"]] == ["64x64x16"] * 4
    assert len(lines(file)) == 4
    turns = [process for process, _ in itertools.groupby(Path("launches").read_text().split())]
    assert len(turns) == len(set(turns)) >= 4, "no process launched between two launches of another"
