"""The pytest plugin and the function behind `gemmforge conform`."""

import itertools
import math
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import gemmforge
import gemmforge_conformance
from gemmforge import registry
from gemmforge.core.planner import Ranking
from gemmforge.core.types import BF16, F32
from gemmforge.device import DeviceFamily
from gemmforge.hookspecs import hookimpl
from gemmforge_amd_common.emulator import AmdEmulator
from gemmforge_conformance import suite
from gemmforge_conformance.crossing import Crossing, Row, factors
from gemmforge_conformance.plugin import Selection
from gemmforge_conformance.subjects import Subject

DEVICE = "emulator:gfx950"


def names(**selection):
    return [check.name for check in suite.select(Selection((DEVICE,), **selection))]


def pytest_in(folder, source, *arguments):
    (folder / "test_other.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_another_project_is_left_alone(tmp_path):
    source = "import sys\ndef test():\n    assert not {'gemmforge.registry', 'gemmforge.core'} & set(sys.modules)\n"
    assert " 1 passed in " in pytest_in(tmp_path, source)


def test_another_project_can_ask_for_devices(tmp_path):
    source = "def test(gemmforge_device):\n    assert gemmforge_device.arch == 'gfx942'\n"
    assert "test[emulator:gfx942] PASSED" in pytest_in(tmp_path, source, "--gemmforge-device", "emulator:mi300x")


def test_rows_cover_every_pair():
    values = factors(registry.target("gfx950"))
    rows = list(Crossing(values, 3).rest())
    for i, j in itertools.combinations(range(len(values)), 2):
        assert {(row[i], row[j]) for row in rows} == set(itertools.product(values[i], values[j]))
    assert len(rows) < 1.5 * math.prod(sorted(map(len, values))[-2:]), "near the least that can be"


def test_shards_are_a_partition():
    whole, parts = names(), [names(shard=f"{index}/3") for index in (1, 2, 3)]
    assert len(set(whole)) == len(whole) and all(parts)
    assert sorted(itertools.chain(*parts)) == sorted(whole)


def test_every_atom_and_edge_strategy_is_forced():
    backend, forced = registry.backend("gfx950"), {name.split("/")[1] for name in names(full=True)}
    assert forced >= {f"atom={atom.name}" for atom in backend.target.atoms}
    assert forced >= {f"atom={atom.name}-scaled" for atom in backend.target.atoms if atom.scale_block}
    assert forced >= {f"edge={edge.name}" for edge in backend.edges}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"case": "k_tale"}, "no case's name holds 'k_tale'.*k-tail"),
        ({"shard": "0/2"}, "from 1 to N"),
        ({"shard": "half"}, "not I/N"),
        ({"junit": "."}, "is a folder"),
    ],
)
def test_a_bad_request_is_explained(options, message):
    with pytest.raises(gemmforge.RequestError, match=message):
        gemmforge_conformance.run([DEVICE], **options)


class Forgetful(AmdEmulator):
    def launch(self, handle, launch, stream=0):
        pass


@hookimpl
def gemmforge_devices():
    def open_device(name):
        device = Forgetful("gfx950")
        device.name = name
        return device

    return [DeviceFamily("forgetful", lambda: ["forgetful:0"], open_device)]


def test_the_report_tells_a_right_device_from_a_wrong_one(tmp_path, capsys):
    registry.register(sys.modules[__name__], "forgetful")
    try:
        report = gemmforge_conformance.run(
            [DEVICE, "forgetful:0"], case="prefetch=1/k-tail", junit=tmp_path / "new" / "report.xml", quiet=True
        )
    finally:
        registry.unregister("forgetful")
    assert not capsys.readouterr().out
    assert (report["passed"], report["failed"], report["skipped"]) == (1, 1, 0)
    (failure,) = report["failures"]
    assert failure["case"] == "forgetful:0/prefetch=1/k-tail"
    assert "elements are wrong" in failure["message"] and "--case /prefetch=1/k-tail" in failure["reproducer"]
    assert ElementTree.parse(tmp_path / "new" / "report.xml").find("testsuite").get("failures") == "1"


def test_refusing_everything_is_no_pass(monkeypatch):
    def refuse(*arguments):
        raise gemmforge.Refusal("not today")

    ranking = Ranking((), np.empty(0), {None: "not today"})
    monkeypatch.setattr("gemmforge.core.planner.rank", lambda *arguments: ranking)
    monkeypatch.setattr("gemmforge.runtime.dispatch.total_kernel", refuse)
    monkeypatch.setattr(registry, "is_installed", lambda: False)  # so that it runs in this process
    report = gemmforge_conformance.run([DEVICE], case="/checkers", quiet=True, workers=1)
    failed = {failure["case"].split("/")[1].split("=")[0].split("-")[0] for failure in report["failures"]}
    assert failed >= {"generate", "matmul", "general", "edge", "atom"}
    assert failed >= {"remainders"} and not report["passed"]


@pytest.mark.parametrize("kind", ["filling", "emulator-agrees", "offsets"])
def test_the_checks_for_a_chip_run(kind):
    chip = AmdEmulator("gfx950", units=1)
    chip.name, chip.emulated = "chip:0", False
    row = Row((BF16, BF16, F32), 1, "rcr", "odd", "c", "small")
    checks = suite.checks(chip, Subject("small", [row], [{"tile": (32, 32, 128)}]), Selection())
    (check,) = (check for check in checks if check.kind == kind)
    check.run()
