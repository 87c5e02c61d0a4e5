"""Names of targets and devices, and plugins that misbehave."""

import json
import os
import subprocess
import sys

import pytest

import gemmforge
from gemmforge import registry
from gemmforge.device import DeviceFamily
from gemmforge.errors import Unavailable
from gemmforge.hookspecs import hookimpl


@pytest.mark.parametrize("name", ["gfx942", " GFX942", "gfx942:xnack-", "gfx942:sramecc+:xnack-", "MI300X"])
def test_spellings_of_a_target(name):
    assert registry.backend(name) is registry.backend("gfx942")
    assert registry.device(f"emulator:{name.strip()}") is registry.device("emulator:gfx942")


def test_an_unknown_name_gets_the_nearest(toy):
    with pytest.raises(gemmforge.RequestError, match=r"did you mean toy9000\?"):
        registry.target("toy900")
    with pytest.raises(gemmforge.RequestError, match=r"did you mean toy:0\?"):
        registry.device("tyo:0")


def test_the_default_device_is_never_an_emulator(toy, monkeypatch):
    monkeypatch.setattr(registry, "devices", lambda: (["toy:0"], {}))
    with pytest.raises(Unavailable, match="name a device: toy:0"):
        registry.device(None)
    toy.chip.emulated = False
    assert registry.device(None) is toy.chip


def test_a_hook_that_raises_spoils_only_its_own_plugin(toy):
    class Faulty:
        @hookimpl
        def gemmforge_targets(self):
            yield 1 / 0

        @hookimpl
        def gemmforge_assembler(self):
            raise KeyError("oops")

        @hookimpl
        def gemmforge_devices(self):
            return [DeviceFamily("faulty", lambda: open("/no/such/driver"), print)]

    registry.register(Faulty(), "faulty")
    try:
        with pytest.warns(RuntimeWarning, match="'faulty' is broken: ZeroDivisionError"):
            assert registry.backend("toy").assembler is toy.assembler
        assert registry.device("toy") is toy.chip
        with pytest.raises(Unavailable, match="/no/such/driver"):
            registry.device("faulty:0")
    finally:
        registry.unregister("faulty")


def test_plugins_that_do_not_load_are_named(tmp_path):
    (tmp_path / "third-1.dist-info").mkdir()
    (tmp_path / "third-1.dist-info/METADATA").write_text("Name: third\nVersion: 1\n")
    (tmp_path / "third-1.dist-info/entry_points.txt").write_text("[gemmforge]\ngone = no_such\nmisspelt = misspelt\n")
    (tmp_path / "misspelt.py").write_text("from gemmforge.hookspecs import *\n@hookimpl\ndef gemmforge_target(): ...")
    command = [sys.executable, "-m", "gemmforge", "archs", "--json"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert set(report["broken_plugins"]) == {"gone", "misspelt"} and "'gone' is broken" in done.stderr
    assert {"gfx950", "sm90"} <= {arch["name"] for arch in report["archs"]}
