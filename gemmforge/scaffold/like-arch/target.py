"""What the chip has. Give `attrs.evolve` whatever differs from basechip: units, shared_bytes, atoms, costs."""

import attrs
import gemmforge_basechip

BASE = next(target for target in gemmforge_basechip.gemmforge_targets() if target.name == "basechip")

TARGET = attrs.evolve(BASE, name="mychip", aliases=(), evidence="emulated", sibling=False)
