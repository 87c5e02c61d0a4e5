"""Each argument of each function and command, with values of every wrong kind: an error of ours, or none."""

import contextlib
import random

import numpy as np
import pytest
import typer

import gemmforge
from gemmforge import Quantized, cli, isolation, jobs, verify
from gemmforge.core import planner
from gemmforge.runtime import dispatch, quantizing

torch = pytest.importorskip("torch")

DEVICE, A, T, I32 = "emulator:gfx950", np.ones((4, 32), np.float16), torch.ones(4, 32).half(), np.int32
Q = gemmforge.quantize(A, "i8")
TEXTS = ["", "x", "9" * 5000, "~nobody-at-all/x", "a" * 300, "\udcff", "²", "1x" + "9" * 5000, "9" * 30 + "/1", ",=:"]
VALUES = [*TEXTS, "\0", None, True, 0, -1, 1 << 70, 10**5000, 1.5, np.nan, 1j, b"rcr", ..., object(), np.generic, Q]
VALUES += [[], [[]], (None, None), (1 << 70, 10**400), (1.5, "x"), {}, {1: 2}, {"tile": None}, set(), range(3)]
VALUES += [np.array(1), np.array([1, 2]), np.zeros(0), np.array([[None]]), np.zeros((4, 32), "i2,i2"), np.ma.array(A)]
VALUES += [np.ones((1,) * 64), np.broadcast_to(A[0], (1 << 40, 32)), T[0], T.to("meta"), T.to_sparse(), torch.float16]
MATMUL = "c alpha beta bias out activation gate epilogue inputs clamp triangle dtype out_dtype accumulate conjugate "
MATMUL += "deterministic batch_invariant strategy out_scale out_zero_point out_block seed amax a_sums packed kernel"
GENERATE = "dtype out_dtype accumulate layout shape epilogue conjugate strategy inputs scales batch pointers groups "
GENERATE += "clamp triangle out_block deterministic batch_invariant problem"
CHECKPOINT = {"qzeros": np.ones((1, 1), I32), "scales": A[:1, :8], "group_size": None}
CALLS = {
    "numpy": (gemmforge.matmul, {"a": A, "b": A.T, "device": DEVICE}, MATMUL),
    "torch": (gemmforge.matmul, {"a": T, "b": T.T, "device": DEVICE}, MATMUL),
    "lists": (gemmforge.matmul, {"a": [T, T], "b": T.T, "device": DEVICE}, MATMUL),
    "kernel_for": (gemmforge.kernel_for, {"a": A, "b": A.T, "device": DEVICE}, MATMUL),
    "prepare": (gemmforge.prepare, {"b": A.T, "max_m": 2, "device": DEVICE}, f"a {MATMUL}"),
    "groups": (gemmforge.grouped_matmul, {"a": A, "experts": A.T[None], "offsets": I32([4])}, "gather row_scale"),
    "generate": (gemmforge.generate, {"arch": "gfx950", "dtype": "e4m3"}, GENERATE),
    "fuse": (gemmforge.fuse, {"arch": "gfx950", "finish": print}, "dtype layout"),
    "load": (gemmforge.load, {}, "path"),
    "save": (lambda **given: gemmforge.load(SAVED).save(**given), {"folder": "out"}, "name"),
    "quantize": (gemmforge.quantize, {"x": A, "dtype": "u4"}, "block scale_dtype seed device"),
    "Quantized": (Quantized, {"dtype": "i8", "data": Q.data, "scale": Q.scale}, "zero_point shape block order sums"),
    "prepack": (gemmforge.prepack, {"x": Q}, "operand arch sums"),
    "awq": (Quantized.from_awq, {"qweight": np.ones((32, 1), I32), **CHECKPOINT}, ""),
    "gptq": (Quantized.from_gptq, {"qweight": np.ones((4, 8), I32), **CHECKPOINT}, "g_idx checkpoint_format"),
    "to": (Q.to, {}, "device"),
}
COMMANDS = [
    "generate --arch gfx950 --dtype e4m3",
    "generate --arch gfx950 --from shapes.csv",
    "explain --arch gfx950",
    *(f"{name} --device {DEVICE} --shape 1x1x1" for name in ("run", "tune")),
    f"doctor --device {DEVICE}",
    "conform --device emulator:gfx90a --case nothing",
    "bench --shape 1x1x1",
    "problems shapes.csv",
]
SAVED = __file__.replace("test_absurd.py", "version_1/kernel.json")


class Accepted(BaseException):
    """The request got as far as building a kernel."""


@pytest.fixture
def sample(request, monkeypatch, tmp_path):
    """All under the full run, and otherwise so many."""

    def accept(*_, **__):
        raise Accepted

    costly = {dispatch: "choose total_kernel prepare", planner: "rank build_kernel", quantizing: "run", verify: "check"}
    for holder, names in (costly | {jobs.Runner: "run", isolation.Child: "call"}).items():
        for name in names.split():
            monkeypatch.setattr(holder, name, accept)
    monkeypatch.chdir(tmp_path)
    full = request.config.getoption("gemmforge_full")
    return lambda cases, count: cases if full else random.Random(0).sample(cases, min(count, len(cases)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS)
def test_functions(call, sample):
    function, usual, more = CALLS[call]
    usual = usual | {"device": DEVICE} if call == "groups" else usual
    refused = 0
    for name, value in sample([(name, value) for name in (*usual, *more.split()) for value in VALUES], 150):
        try:
            with contextlib.suppress(Accepted):
                function(**usual | {name: value})
        except gemmforge.Error:
            refused += 1
    assert refused


def test_the_argument_is_named_and_a_callers_own_error_stays():
    with pytest.raises(gemmforge.RequestError, match="triangle cannot be this ndarray: it is text or None"):
        gemmforge.matmul(A, A.T, triangle=A, device=DEVICE)
    with pytest.raises(ZeroDivisionError):
        gemmforge.matmul(A, A.T, epilogue=lambda x: 1 / 0, device=DEVICE)


@pytest.mark.parametrize("line", COMMANDS)
def test_commands(line, sample, tmp_path, monkeypatch):
    (tmp_path / "shapes.csv").write_text("m,n,k\n1,2,3\n")
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "deep").write_text("[" * 100_000)
    (tmp_path / "loop").symlink_to("loop")
    group = typer.main.get_command(cli.app)
    monkeypatch.setattr(cli, "app", group.main)  # or typer would build it for each call
    words, values = line.split(), [*TEXTS, "0", "-1", "nan", ".", "binary", "binary/x", "deep", "loop"]
    options = [x.opts[0] for x in group.commands[words[0]].params if x.opts[0][0] == "-" and not x.is_flag]
    statuses = set()
    for option in sample([f"{name}={value}" for name in options if name != "--scheduler" for value in values], 12):
        try:
            with contextlib.suppress(Accepted):
                cli.main([*words, option])
        except SystemExit as stopped:
            statuses.add(stopped.code)
    assert 2 in statuses and statuses <= {0, 2}
