"""Parts of an adversarial emulator that no architecture owns, for plugins to compose."""

from gemmforge.emulation.device import Emulator, Renamed
from gemmforge.emulation.inflight import InFlight, at_line
from gemmforge.emulation.memory import POISON, GlobalMemory
from gemmforge.emulation.owners import Owners
from gemmforge.emulation.shared import Access, SharedMemory

__all__ = ["POISON", "Access", "Emulator", "GlobalMemory", "InFlight", "Owners", "Renamed", "SharedMemory", "at_line"]
