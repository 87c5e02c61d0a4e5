"""Which stacks of matrices a kernel can read in place, and how a batch of them becomes few dimensions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmforge.core.problem import MAX_SIZE, Problem
from gemmforge.core.scaling import WHOLE
from gemmforge.runtime.views import View

Views = Mapping[str, View]
# The usual layout first. B's scales are seen as k × n here, as B is.
ANY_LAYOUT = {"a": "rc", "b": "cr", "d": "rc", "a_scale": "rc", "b_scale": "cr", "d_scale": "rc", "b_words": "r"}
_LEADERS = {"c": "d", "a_zero": "a_scale", "b_zero": "b_scale", "d_zero": "d_scale"}


class Reading(NamedTuple):
    """What the problem or a given kernel leaves open."""

    layouts: Mapping[str, str] = ANY_LAYOUT
    fixed: Mapping[str, str] = {}  # along what a given kernel's inputs vary

    def along(self, name: str, view: View) -> Any:
        return self.fixed[name] if name in self.fixed else view.varies()

    def leader(self, name: str, view: View) -> str | None:
        """The matrix whose layout this one shares; None for a vector."""
        if name[0] == "x":
            return "d" if self.along(name, view) == "mn" else None
        return name if name in self.layouts else _LEADERS.get(name)

    def letters(self, leader: str, views: Views) -> list[str]:
        """The layouts in which all that share one can be used in place."""
        together = [view.readings() for name, view in views.items() if self.leader(name, view) == leader]
        return [letter for letter in self.layouts[leader] if all(letter in readings for readings in together)]

    def usable(self, name: str, views: Views) -> bool:
        view = views[name]
        if leader := self.leader(name, view):
            return bool(self.letters(leader, views))
        if name.endswith("_sums"):  # dense
            pitch = view.readings().get("r")
            return pitch is not None and (view.shape[-2] < 2 or view.shape[-1] in (0, pitch))
        along = self.along(name, view) if name[0] == "x" else "m" if name == "a_total" else "n"
        extents = (view.shape[-2] if "m" in along else 1, view.shape[-1] if "n" in along else 1)
        vector = view._replace(shape=(*view.shape[:-2], *extents))
        return set(view.varies()) <= set(along) and ("c" if along == "m" else "r") in vector.readings()


def fold(problem: Problem, views: Views, reading: Reading) -> Views:
    """Merges batch dimensions into m for as long as they share one B and the other rows are evenly spaced."""
    scalings = {"a": problem.scaling[0], "d": problem.output.scaling}
    sides = {name: each.block[0] for name, each in scalings.items() if each}
    if problem.triangle or problem.batching.groups or set(sides.values()) - {1, WHOLE}:
        return views
    with_rows = {"a", "c", "d", "a_sums", "a_total", *(name for name in views if name[0] == "x")}
    with_rows |= {f"{name}_{end}" for name, side in sides.items() for end in ("scale", "zero") if side}
    while len(shape := views["d"].shape) > 2 and shape[-3] * shape[-2] <= MAX_SIZE:
        count, m, folded = shape[-3], shape[-2], {}
        for name, (address, extents, strides, dtype) in views.items():
            rows, step = extents[-2], strides[-2]
            if count > 1 and name in with_rows:
                if m > 1 and strides[-3] != m * step:
                    return views
                rows, step = count * m, step if m > 1 else strides[-3]
            elif count > 1 and strides[-3]:
                return views
            view = View(address, (*extents[:-3], rows, extents[-1]), (*strides[:-3], step, strides[-1]), dtype)
            folded[name] = view
        if not all(reading.usable(name, folded) for name in with_rows & folded.keys()):
            break
        views = folded
    return views


class Dimension(NamedTuple):
    extent: int
    strides: Mapping[str, int]  # bytes


def merge(views: Views) -> list[Dimension]:
    """The batch's dimensions, the outermost first: without those of one element, and joined wherever strides allow."""
    found: list[Dimension] = []
    for axis, extent in enumerate(views["d"].shape[:-2]):
        strides = {name: view.strides[axis] if math.prod(view.shape) else 0 for name, view in views.items()}
        if extent > 1:
            found.append(Dimension(extent, strides))
    merged: list[Dimension] = []
    for inner in sorted(found, key=lambda each: -each.strides["d"]):
        outer = merged[-1] if merged else None
        even = outer and all(outer.strides[name] == inner.extent * step for name, step in inner.strides.items())
        if outer and even and outer.extent * inner.extent <= MAX_SIZE:
            merged[-1] = Dimension(outer.extent * inner.extent, inner.strides)
        else:
            merged.append(inner)
    return merged
