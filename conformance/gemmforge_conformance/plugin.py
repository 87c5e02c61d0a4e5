"""The pytest plugin: options, and a `gemmforge_device` fixture. A run that uses neither loads nothing more.

PYTEST_DONT_REWRITE, since a program may import it before pytest starts.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import pytest

from gemmforge.errors import RequestError

if TYPE_CHECKING:
    from gemmforge.device import Device


class Selection(NamedTuple):
    devices: tuple[str, ...] = ()
    full: bool = False
    case: str = ""
    seed: int = 0
    shard: str = "1/1"
    gaps: str = ""
    product: str = ""
    random: int = 0
    timeout: float = 0

    @classmethod
    def of(cls, config: pytest.Config) -> Selection:
        devices, *others = (config.getoption(f"gemmforge_{field}") for field in cls._fields[:-1])
        return cls(tuple(devices), *others)

    def open(self) -> list[Device]:
        from gemmforge import registry

        opened = map(registry.device, self.devices or registry.devices()[0])
        found = {device.name: device for device in opened}.values()
        everything = self.devices or self.full
        return [each for each in found if everything or not (each.emulated and registry.target(each.arch).sibling)]

    def share(self) -> slice:
        numbers = re.fullmatch(r"\s*([0-9]{1,18})\s*/\s*([0-9]{1,18})\s*", self.shard)
        if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
            raise RequestError(f"shard {self.shard!r} is not I/N with I from 1 to N, such as 2/4")
        return slice(int(numbers[1]) - 1, None, int(numbers[2]))


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gemmforge", "gemmforge's conformance suite (--pyargs gemmforge_conformance)").addoption
    add("--gemmforge-device", dest="gemmforge_devices", action="append", default=[], help="default: all available")
    add("--gemmforge-full", action="store_true", help="add the long sweeps")
    add("--gemmforge-case", default="", help="only cases whose names contain this; * stands for any text")
    add("--gemmforge-seed", type=int, default=0, help="draws other values, sizes and combinations")
    add("--gemmforge-shard", default="1/1", help="I/N: only the I-th of N parts")
    add("--gemmforge-gaps", default="", help="a file of the cases that are known not to pass")
    add("--gemmforge-product", default="", help="NUMBER:MxNxK: only this product of each check, at this shape")
    add("--gemmforge-random", type=int, default=0, help="so many random cases, in place of the usual ones")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "gemmforge_device" in metafunc.fixturenames:
        devices = Selection.of(metafunc.config).open()
        metafunc.parametrize("gemmforge_device", devices, indirect=True, ids=[device.name for device in devices])


@pytest.fixture
def gemmforge_device(request: pytest.FixtureRequest) -> Device:
    """Each available device in turn, or each that --gemmforge-device names."""
    device: Device = request.param
    return device
