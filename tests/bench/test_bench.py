"""The benchmark's own logic, with a made-up clock in place of a GPU."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

import gemmforge
from gemmforge.bench import report, shapes
from gemmforge.cli import main

torch = pytest.importorskip("torch")


@pytest.fixture
def spent(monkeypatch):
    """A list to which a contender appends its seconds; a replay takes what was appended during it, or 1 ms."""
    from gemmforge.bench import timing

    costs = []

    def time(replay):
        costs.clear()
        replay()
        return sum(costs) or 1e-3

    monkeypatch.setattr(timing, "capture", lambda warm_up, work: (warm_up(), work(), work)[2])
    monkeypatch.setattr(timing, "clock", lambda replays: list(map(time, replays)))
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 5000)
    monkeypatch.setattr(timing, "settle", lambda: None)
    monkeypatch.setattr(timing, "_MOST_CALLS", 8)
    return costs


def test_times_are_per_call_and_wrong_results_are_caught(spent):
    from gemmforge.bench.timing import Inputs, measure

    inputs = Inputs.draw((9, 11, 70), "crc", device="cpu")
    assert len(inputs.sets) == 8 and [each.stride() for each in inputs.sets[0]] == [(1, 9), (11, 1), (1, 9)]
    contenders = {
        "fills": lambda a, b, out: spent.append(7e-6) or torch.mm(a, b, out=out),
        "returns": lambda a, b, out: spent.append(2e-5) or a @ b,
        "idle": lambda a, b, out: None,
        "short": lambda a, b, out: a[:, :-1] @ b[:-1],
        "last only": lambda a, b, out: a is inputs.sets[-1][0] and out.copy_(a @ b),
        "raises": lambda a, b, out: 1 / 0,
    }
    timings = measure(contenders, inputs, 0)
    assert [timings[name].microseconds for name in ("fills", "returns")] == pytest.approx([7, 20])
    assert [name for name, each in timings.items() if not each.fault] == ["fills", "returns"]
    assert "99 of 99" in timings["idle"].fault and "ZeroDivisionError" in timings["raises"].fault


def test_partial_sums_in_bf16_pass_only_with_a_peers_slack(spent):
    from gemmforge.bench.contenders import _PEER_SLACK
    from gemmforge.bench.timing import Inputs

    torch.manual_seed(0)
    inputs = Inputs.draw((64, 64, 512), device="cpu")
    a, b, _ = inputs.sets[-1]
    split = sum(a[:, at : at + 8] @ b[at : at + 8] for at in range(0, 512, 8))
    assert inputs.fault([split]) and not inputs.fault([split], _PEER_SLACK)
    assert inputs.fault([a[:, 8:] @ b[8:]], _PEER_SLACK)


def test_each_wide_type_is_held_to_its_own_precision(spent):
    from gemmforge.bench.timing import Inputs

    torch.manual_seed(0)
    single, double = (Inputs.draw((64, 64, 512), dtype=kind, device="cpu") for kind in (torch.float32, torch.float64))
    a, b, _ = single.sets[-1]
    cut = torch.mm(*((each.view(torch.int32) & -8192).view(torch.float32) for each in (a, b)))
    assert not single.fault([a @ b]) and single.fault([cut])
    assert not attrs.evolve(single, tf32=True).fault([cut])
    a, b, _ = double.sets[-1]
    assert not double.fault([a.flip(1) @ b.flip(0)]) and double.fault([(a @ b).float()])


def test_fresh_shapes_keep_their_remainders():
    listed = shapes.read(shapes.DEFAULT)
    fresh = list(shapes.fresh(listed, 1))
    assert fresh == list(shapes.fresh(listed, 1)) != list(shapes.fresh(listed, 2)) and len(fresh) == 2 * len(listed)
    for index, new in enumerate(fresh):
        old = listed[index // 2]
        assert (new.kind, new.layout) == (old.kind, old.layout)
        for before, after in zip(old.shape, new.shape, strict=True):
            assert (
                after == before
                if before < 64
                else (after - before) % 64 == 0 and abs(after - 1.1 * before) <= before / 2 + 32
            )


def test_the_neighbour_rounds_only_leading_extents():
    found = [shapes.case("65x66x67", layout).neighbour() for layout in ("rcr", "crr", "rcc")]
    assert found == [(65, 128, 128), (128, 128, 67), (128, 66, 128)]


def test_a_list_reads_as_people_save_it(tmp_path):
    path = tmp_path / "list.csv"
    path.write_bytes(b'\xef\xbb\xbfM, N ,k,Layout\r\n\r\n8, "512",64 ,RRR\r\n255,256,256\r\n512,512,9,,\r\n,,,\r\n')
    assert [(each.kind, str(each)) for each in shapes.read(path)] == [
        ("skinny", "8x512x64 rrr"),
        ("aligned", "255x256x256 rcr"),
        ("ragged", "512x512x9 rcr"),
    ]
    for separator in ";\t":
        path.write_text("My shapes\nm,n,k\n1024.0,8,16\n".replace(",", separator))
        assert [each.shape for each in shapes.read(path)] == [(1024, 8, 16)]
    for text, cause in [
        ("m,n\n1,2\n", "needs a header"),
        ("m;n;k\n1.000;8;8\n", "line 2"),
        ("m,n,k\n1,2\n", "line 2"),
        ("m,n,k\n\n4,096,8,8\n", "line 3: it has more"),
    ]:
        path.write_text(text)
        with pytest.raises(gemmforge.RequestError, match=cause):
            shapes.read(path)


def test_ratios_and_means():
    def row(**times):
        return {"class": "x", "times": {name.replace("_", "."): {"microseconds": time} for name, time in times.items()}}

    rows = [row(gemmforge=1, torch_mm=8, triton=4, limit=0.5), row(gemmforge=2, torch_mm=4, triton=6), row(torch_mm=1)]
    means = report.classes(rows)["x"]
    assert (means["shapes"], means["timed"], means["torch.mm"]["worst"]) == (3, 2, 2)
    assert [means[name]["mean"] for name in ("torch.mm", "best peer", "limit")] == pytest.approx([4, math.sqrt(8), 0.5])


def test_the_command(spent, monkeypatch, tmp_path, capsys):
    from gemmforge.bench import contenders, run

    def wrong_if_square(a, b, out, **_):
        return torch.mm(a, b, out=out).add_(8 * (a.shape == b.shape))

    settings = contenders.Settings
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(contenders, "Settings", lambda *fields: settings(*fields, place="cpu"))
    monkeypatch.setattr(run, "machine", lambda place: {"device": "made up", "torch": "0"})
    monkeypatch.setattr(run, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(gemmforge, "matmul", wrong_if_square)
    monkeypatch.setattr(gemmforge, "kernel_for", lambda *_, **__: None)
    common = ["bench", "--peers", "limit", "--seconds", "0", "--shape", "9x8x7"]
    with pytest.raises(SystemExit, match="0"):
        main([*common, "--json", "--plot", str(tmp_path / "plot.png")])
    assert list(json.loads(capsys.readouterr().out)["shapes"][0]["times"]) == ["gemmforge", "torch.mm", "limit"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="1"):
        main([*common, "--shape", "9x9x9", "-o", str(tmp_path / "all.json")])
    assert "failed" in capsys.readouterr().out
    assert json.loads((tmp_path / "all.json").read_text())["classes"]["ragged"]["timed"] == 1
    for wrong in (["--peers", "blas"], ["--class", "wide"], ["--dtype", "i8"], ["-o", str(tmp_path / "no" / "file")]):
        with pytest.raises(SystemExit, match="2"):
            main([*common, *wrong])
