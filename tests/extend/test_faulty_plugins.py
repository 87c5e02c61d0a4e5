"""Plugins that are broken, too new or claim a taken name are named, and the others keep working."""

from types import SimpleNamespace

import pytest

import gemmforge
from gemmforge import registry
from gemmforge.device import DeviceFamily
from gemmforge.hookspecs import hookimpl

HEAD = """
import attrs
from gemmforge.device import DeviceFamily
from gemmforge.errors import Unavailable
from gemmforge.hookspecs import hookimpl
from gemmforge_amd_cdna import TARGETS
from gemmforge_amd_common.edges import Predicate
"""
HOOK = "@hookimpl\ndef gemmforge_{}: {}\n".format
# Each would break gfx950 if it were let in.
SABOTAGE = HOOK("instruction_selector(target)", "return lambda program: 1 / 0")
FAULTS = {
    "syntax": ("def", "SyntaxError"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "future": ("GEMMFORGE_API = 2\n" + HOOK("later()", "..."), "needs version 2 of the plugin API"),
    "text": ("GEMMFORGE_API = '1.0'\n" + SABOTAGE, "not a version"),
    "arch": (
        HOOK("targets()", "return [attrs.evolve(TARGETS[0], name='GFX950', aliases=())]") + SABOTAGE,
        "'gfx950', which plugin 'amd_cdna' has",
    ),
    "alias": (
        HOOK("targets()", "return [attrs.evolve(TARGETS[0], name='own', aliases=('h100',))]"),
        "'h100', which plugin 'nvidia_hopper' has",
    ),
    "prefix": (HOOK("devices()", "return [DeviceFamily('cuda', lambda: ['cuda:0'], print)]"), "device name 'cuda:'"),
    "emulates": (
        HOOK("devices()", "return [DeviceFamily('emulator', lambda: ['emulator:gfx950'], print)]"),
        "'emulator:gfx950'",
    ),
    "edge": (HOOK("edge_strategies(target)", "return [Predicate()]"), "'predicate' for an edge strategy of gfx950"),
    "stray": (HOOK("targets()", "return ['mychip']"), "'mychip', which is no Target"),
    "unavailable": (HOOK("targets()", "raise Unavailable('no toolkit')"), "no toolkit"),
    "amd_cdna": (SABOTAGE, "there is a plugin 'amd_cdna' already"),
}


def test_each_is_named_and_the_rest_works(user):
    (info := user.site / "third-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: third\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[gemmforge]\n" + "".join(f"{name} = third_{name}\n" for name in FAULTS))
    for name, (code, _) in FAULTS.items():
        (user.site / f"third_{name}.py").write_text(HEAD + code)
    done = user.type("gemmforge run --device emulator:gfx950 --shape 5x6x7")
    assert done.stdout.startswith("passed") and "Traceback" not in done.stderr
    for name, (_, reason) in FAULTS.items():
        (line,) = (line for line in done.stderr.splitlines() if line.startswith(f"warning: gemmforge plugin '{name}"))
        assert reason in line
    assert "'future' is broken (it needs version 2" in user.type("gemmforge generate --arch next", status=2).stderr


def test_register_refuses_the_same():
    with pytest.raises(gemmforge.RequestError, match="plugin 'future' cannot be registered: it needs version 2"):
        registry.register(SimpleNamespace(GEMMFORGE_API=2), "future")
    assert not registry.is_taken("future")


def test_a_new_device_does_not_displace_a_bundled_one_as_the_default(monkeypatch):
    def plugin(prefix):
        chip = SimpleNamespace(name=f"{prefix}:0", emulated=False)

        class Plugin:
            @hookimpl
            def gemmforge_devices(self):
                return [DeviceFamily(prefix, lambda: [chip.name], lambda name: chip)]

        return Plugin()

    monkeypatch.setattr(registry, "_bundled", {"zeta"})
    try:
        for name in ("aaa", "zeta"):
            registry.register(plugin(name), name)
        assert registry.device(None).name == "zeta:0"
    finally:
        for name in ("aaa", "zeta"):
            registry.unregister(name)
