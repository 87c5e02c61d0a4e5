"""The wide benchmark's H100 section, on CPU tensors and the emulator, with a made-up clock."""

import json

import pytest

torch = pytest.importorskip("torch")

import hopper  # noqa: E402
import hopper_rows  # noqa: E402
from failures import Failed, attempted  # noqa: E402
from hopper_features import FEATURES  # noqa: E402
from hopper_work import Case, Maker, values  # noqa: E402
from rows import Row  # noqa: E402

from gemmforge import Quantized, registry  # noqa: E402
from gemmforge.bench import timing  # noqa: E402

SHAPE = (32, 128, 256)


def int4pack_mm(a, codes, group, scales):
    """torch's own for the CPU, which packs differently."""
    loose = torch.stack([codes >> 4, codes & 15], -1).flatten(1).int()
    return torch._weight_int4pack_mm_for_cpu(a, torch._convert_weight_to_int4pack_for_cpu(loose, 8), group, scales)


def quick(names, *always):
    return [each if each in always else pytest.param(each, marks=pytest.mark.full) for each in names]


@pytest.fixture
def emulated(monkeypatch):
    torch.manual_seed(0)
    device = registry.device("emulator:sm90")
    monkeypatch.setattr(registry, "device", lambda name: device)
    monkeypatch.setattr(timing, "capture", lambda warm_up, work: (work(), work)[1])
    monkeypatch.setattr(timing, "clock", lambda replays: [1.0] * len(replays))
    monkeypatch.setattr(timing, "set_count", lambda *_: 1)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda codes, tiles: codes)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", int4pack_mm)


@pytest.mark.parametrize("kind", quick(["e5m2", "zero-points", "mxfp8", "e4m3"], "zero-points"))
def test_a_product_and_its_peer_are_right(emulated, kind):
    case = Case(kind, SHAPE)
    found, _ = hopper.compiled(case, 0, 0, "cpu")
    found["default"][1]["modelled"] = 1e3  # so one call fills a graph
    assert {name: each["fault"] for name, each in hopper.timed(case, found, 0, "cpu").items()} == {
        "peer": "",
        "default": "",
    }


@pytest.mark.parametrize("kind", quick(FEATURES, "to-fp8-amax", "gptq"))
def test_a_feature_and_its_peers_are_right(emulated, kind):
    (row,) = hopper_rows.timed(Case(kind, SHAPE), "cpu")
    assert not isinstance(row, Failed) and row.ratio == 1, str(row)


@pytest.mark.parametrize("kind", FEATURES)
def test_a_check_refuses_the_result_of_other_operands(emulated, kind):
    feature = FEATURES[kind].work(Case(kind, SHAPE), Maker("cpu", filled=True))
    own, other = feature.draw(), feature.draw()
    for peer in feature.peers.values():
        feature.check(peer(*own), *own[:2])
        with pytest.raises(AssertionError):
            feature.check(peer(*other), *own[:2])


def test_a_failing_peer_is_shown_beside_the_other(emulated, monkeypatch):
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda *_: 1 / 0)
    row, failed = hopper_rows.timed(Case("gptq", SHAPE), "cpu")
    assert row.peer == "cuBLAS on bf16" and failed.missed and "ZeroDivisionError" in str(failed)


def test_the_reference_reads_signed_halves_and_an_order():
    codes, order = torch.tensor([[0x8F, 0x71]], dtype=torch.uint8), torch.tensor([2, 0, 3, 1])
    assert values(Quantized("i4", codes, 2.0, order=order), torch.float32).tolist() == [[-16, 14, -2, 2]]


def test_failed_and_missing_products_leave_the_others_their_rows(tmp_path):
    good, wrong, raised, hung = (Case("f16", (size, 8, 8)) for size in range(1, 5))
    peer = {"microseconds": 6, "fault": ""}
    lines = [
        wrong._asdict() | {"times": {"peer": peer, "default": {"microseconds": 1, "fault": "3 are wrong"}}},
        raised._asdict() | {"failure": "Traceback\nKeyError"},
        good._asdict() | {"times": {"peer": peer, "default": {"microseconds": 3, "fault": ""}}},
    ]
    (output := tmp_path / "times.jsonl").write_text("\n".join(map(json.dumps, lines)))
    *failed, row = hopper_rows.tabulated([good, wrong, raised, hung], output, tmp_path)
    assert [each.what.split()[-1] for each in failed] == ["wrong", "KeyError", "crashed"]
    assert all(each.missed and "FAILED" in str(each) for each in failed) and row.ratio == pytest.approx(2)


def test_rows_before_an_error_are_kept():
    first, failed = attempted("thirds", lambda: (Row("third", 3 / each) for each in (1, 0)))
    assert first.ours == 3 and failed.missed and "thirds: ZeroDivisionError" in str(failed)
