"""The tuning file: who uses it, and what it survives."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge import registry, verify
from gemmforge.core import planner
from gemmforge.core.problem import ALIGNED, NOTHING, UNALIGNED, Facts
from gemmforge.core.types import BF16
from gemmforge.runtime import dispatch, options, winners

SAMPLE = (Path(__file__).parent / "version_1.jsonl").read_text()
_, _, EVEN, ODD = SAMPLE.splitlines()
TILES = {"48x64x128": (64, 128, 64), "33x40x75": (64, 64, 128)}  # the planner's own are smaller
DEVICE = "emulator:gfx950"
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def operands(shape="48x64x128"):
    m, n, k = options.parse_shape(shape)
    return aligned(m, k), aligned(n, k).T


def aligned(rows, columns):
    room = np.ones(rows * columns + 8, BF16.numpy)
    return room[-room.ctypes.data % 16 // 2 :][: rows * columns].reshape(rows, columns)


def tile(a, b, **keywords):
    return gemmforge.kernel_for(a, b, device=DEVICE, **keywords).strategy.tile


def tiles(file):
    found = winners.read(file).items()
    return {str(problem.shape): chips[256].wishes["tile"] for (arch, problem, _), chips in found if arch == "gfx950"}


def test_version_1_steers_numpy_and_torch(file):
    torch = pytest.importorskip("torch")
    file.write_text(SAMPLE)
    assert len(winners.read(file)) == 3
    for shape, wanted in TILES.items():
        a, b = operands(shape)
        assert tile(a, b) == tile(a, b, bias=b[0].copy()) == wanted
        assert tile(torch.ones(a.shape).bfloat16(), torch.ones(b.shape[::-1]).bfloat16().T) == wanted


def test_other_calls_are_the_planners(file):
    file.write_text(EVEN)
    a, b = operands()
    others = [tile(a[1:], b), tile(aligned(48, 129)[:, 1:], b), tile(a, b, strategy="tile=32x32x128")]
    assert TILES["48x64x128"] not in others
    problem = options.problem("bf16", shape="48x64x128")
    assert winners.find("gfx950", problem, 256) and not winners.find("gfx950", problem, 128)
    assert not winners.find("gfx942", problem, 256)
    assert not winners.find("gfx950", attrs.evolve(problem, batch_invariant=True), 256)


def test_prepare_readies_the_winners(file, monkeypatch):
    file.write_text(EVEN)
    monkeypatch.setattr(dispatch, "_prepared", {})
    monkeypatch.setattr(dispatch, "_built", {})
    (a, b), device = operands(), registry.device(DEVICE)
    problem = options.problem("bf16", shape="64x64x128")
    dispatch.prepare(device, problem, problem.dense_call() | {"b": 16, "units": device.units})
    monkeypatch.setattr(dispatch, "_stored", None)  # which builds, or reads the cache
    assert tile(a, b) == TILES["48x64x128"]


@pytest.mark.parametrize("shape", TILES)
def test_generate_has_the_timed_entry_among_its_own(shape, file):
    file.write_text(SAMPLE)
    kernel, problem = gemmforge.generate("mi355x", shape=shape), options.problem("bf16", shape=shape)
    facts = Facts.of(problem, problem.dense_call())
    assert [each.facts for each in kernel.entries] == list(dict.fromkeys([ALIGNED, facts, UNALIGNED, NOTHING]))
    assert next(each.strategy.tile for each in kernel.entries if each.facts == facts) == TILES[shape]
    verify.check(verify.Case(kernel.problem, problem.shape), registry.device(DEVICE), kernel)


def test_a_library_gives_each_tuned_shape_its_winner(file, cli):
    file.write_text(SAMPLE)
    Path("shapes.csv").write_text("m,n,k\n48,64,128\n33,40,75\n")
    status, output, errors = cli("generate", "--arch", "gfx950", "--from", "shapes.csv", "--workers", "1", "--json")
    assert status == 0, errors
    library = json.loads(output)
    strategies = {each["name"]: each["strategy"] for each in library["kernels"]}
    found = {strategies[each["kernel"]].split(",")[0] for each in library["problems"]}
    assert found == {"tile=64x128x64", "tile=64x64x128"}


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "xe2", "sm90"])
def test_a_line_names_exactly_the_strategy_that_was_timed(arch):
    backend, problem = registry.backend(arch), options.problem("bf16", shape="100x1001x777")
    facts = Facts.of(problem, problem.dense_call())
    for strategy, _ in planner.rank(backend, problem, facts).candidates[:16]:
        wishes = winners.Winner(problem, 1, str(strategy), "").wishes
        assert [each for each, _ in planner.rank(backend, problem, facts, wishes)] == [strategy]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("group=4", "group=4,gone=7"),
        ("stream=no,atomic=no,teams=1,walk=serpentine,", ""),
        ("routes=direct/direct", "routes=gone/gone"),
        ('"units"', '"a later note": [1], "units"'),
    ],
    ids=["field removed", "fields added", "value removed", "note added"],
)
def test_a_winner_outlives_changes_to_strategies(old, new, file):
    assert old in EVEN
    file.write_text(EVEN.replace(old, new))
    assert tile(*operands()) == TILES["48x64x128"]


def test_a_winner_that_is_now_refused_gives_way(file, cli):
    file.write_text(EVEN.replace("edges=bounds", "edges=gone"))
    Path("shapes.csv").write_text("m,n,k\n48,64,128\n")
    with pytest.warns(RuntimeWarning, match="line 1: the winner for 48x64x128 is not used.*no edge strategy 'gone'"):
        assert (gemmforge.matmul(*operands(), device=DEVICE) == 128).all()
    with pytest.warns(RuntimeWarning, match="is not used"):
        assert "gone" not in gemmforge.generate("gfx950", shape="48x64x128").strategy.edges
    with warnings.catch_warnings(action="always"):
        status, _, errors = cli("generate", "--arch", "gfx950", "--from", "shapes.csv", "--workers", "1")
    assert status == 0 and "is not used" in errors


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (EVEN[:90], "it is damaged"),
        ("\0" * 9, "it is damaged"),
        ("[" * 10**5, "it is damaged"),
        ("[1]", "it is damaged"),
        (EVEN.replace('"version": 1', '"version": 2'), "upgrade gemmforge"),
        (EVEN.replace('"layout"', '"sparsity": "2:4", "layout"'), "'sparsity', which this gemmforge does not tune"),
        (EVEN.replace('"d": "bf16", ', ""), "it has no 'd'"),
        (EVEN.replace("48x64x128", "48x64"), "not three whole numbers"),
    ],
    ids=lambda each: each[:20].strip("\0"),
)
def test_a_line_that_cannot_be_read_costs_no_other_and_stays(line, cause, file):
    file.write_text(before := f"{ODD}\n{line}")
    winners.append(file, EVEN.replace("48x64x128", "1x2x3"))
    with pytest.warns(RuntimeWarning, match=f"line 2: .*{cause}"):
        assert tiles(file).keys() == {"33x40x75", "1x2x3"}
    assert file.read_text().startswith(before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_and_cat_joins_them(encoding, file):
    parts = (EVEN.replace("tile=64x128x64", "tile=32x128x128"), "// mine", SAMPLE.replace('"rcr"', '" RCR "'))
    file.write_bytes(b"".join(f"{part}\n\n".replace("\n", " \r\n").encode(encoding) for part in parts))
    assert tiles(file) == TILES


@pytest.mark.parametrize(
    "stated", [{"scales": "1x128,128x128"}, {"scales": "row"}, {"batch": 3}, {"batch": (2, 3)}, {"epilogue": "relu"}]
)
def test_a_winner_serves_its_own_scales_batch_and_epilogue_alone(stated, file):
    problem, plain = (options.problem("e4m3", shape="48x64x128", **each) for each in (stated, {}))
    winners.append(file, winners.line(problem, "gfx950", 256, "tile=64x64x128", {}))
    assert winners.find("gfx950", problem, 256) and not winners.find("gfx950", plain, 256)
    for other in ({"scales": "tensor"}, {"batch": 4}, {"epilogue": "relu,amax"}, {"triangle": "lower"}):
        assert not winners.find("gfx950", options.problem("e4m3", shape="48x64x128", **stated | other), 256)


def test_matmul_takes_the_winner_for_a_batch_of_scaled_operands(file):
    problem = options.problem("e4m3", shape="48x64x128", scales="1x128", batch=2, epilogue="gelu")
    winners.append(file, winners.line(problem, "gfx950", 256, "tile=128x128x128", {}))
    a, b = (gemmforge.quantize(np.ones((2, rows, 128), np.float32), "e4m3", block=(1, 128)) for rows in (48, 64))
    assert tile(a, b.T, activation="relu") == (128, 128, 128) != tile(a, b.T)


def test_a_named_file_that_is_missing_is_reported(file, monkeypatch):
    monkeypatch.setenv(winners.VARIABLE, str(file))
    with pytest.warns(RuntimeWarning, match="no tuning file is used: cannot read"):
        assert not winners.shapes("gfx950")


def test_processes_that_write_at_once_lose_nothing(file):
    script = """if 1:
        import sys
        from gemmforge.runtime import winners
        print(flush=True), input()
        for k in range(100):
            winners.append(winners.path(), sys.argv[1].replace("48x64x128", f"{sys.argv[2]}x1x{k}"), sys.argv[1])
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, EVEN, m], bufsize=0, **pipes) for m in "12"]
    for each in writers:
        each.stdout.readline()
    for each in writers:
        each.stdin.write(b"\n")
    assert [each.communicate() and each.returncode for each in writers] == [0, 0]
    assert len(tiles(file)) == len(file.read_text().splitlines()) == 201
