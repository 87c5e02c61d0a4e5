"""Replaces each array that a kernel cannot use in place with a copy that it can, and makes the result."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

import numpy as np

from gemmforge.core.problem import Problem
from gemmforge.core.types import DType
from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.runtime.geometry import Geometry, oriented
from gemmforge.runtime.job import Job
from gemmforge.runtime.parts import parts
from gemmforge.runtime.reading import Reading
from gemmforge.runtime.request import shown
from gemmforge.runtime.views import View

Filling = Literal["copy", "zeros", "nothing"]


class Arrays(Protocol):
    """What the runtime needs of an array library, on one device."""

    @property
    def device(self) -> Device: ...

    def view(self, array: Any) -> View: ...

    def new(self, like: View, zeroed: bool = False) -> Any:
        """An array of that shape, strides and type."""

    def constant(self, number: float, dtype: str) -> Any:
        """An array of no dimensions, of the type that numpy calls so."""

    def assign(self, target: Any, source: Any) -> None:
        """Copies, broadcasting and converting. 64-bit integers saturate."""

    def pack(self, array: Any, axis: int) -> Any:
        """A 4-bit array with two elements to a byte along `axis`, and with a `view` of its own shape."""

    def run(self, job: Job, operands: dict[str, Any], alpha: float, beta: float) -> None:
        """Launches `job.launches(...)` on these arrays, with a workspace if needed. A list is one of pointers."""


class Placer:
    """`operands` ends with the arrays to launch on, `views` with their matrices, and `made` with those that are new."""

    def __init__(self, arrays: Arrays, geometry: Geometry, reading: Reading, operands: dict[str, Any]) -> None:
        self.arrays, self.geometry, self.reading, self.operands = arrays, geometry, reading, operands
        self.given = {name: arrays.view(array) for name, array in operands.items()}
        self.views: dict[str, View] = {}
        self.gaps: dict[str, int] = {}
        self.made: dict[str, Filling] = {}

    def place(self, problem: Problem, fresh: Mapping[str, View]) -> None:
        """`fresh` describes the results that the caller has given no arrays for."""
        wanted = parts(problem)
        written = [name for name, part in wanted.items() if part.written]
        partial = bool(problem.triangle or problem.batching.groups)
        self.given |= fresh
        for name in written + [name for name in self.operands if name not in written]:
            dtype = wanted[name].dtype.stored
            if name in ("a", "b") and dtype.packing > 1 and not self.geometry.options.codes[name == "b"]:
                self._pack(name, dtype)
            elif name in fresh:
                self._replace(name, dtype, "zeros" if partial else "nothing")
            elif not self._takes(name, self.given[name], dtype):
                self._replace(name, dtype, "copy" if partial or name not in written else "nothing")
        # An element has one owner, which reads it before it writes it.
        beside = "c" if problem.batching.scatter else "cx"
        owned = {name for name, view in self.views.items() if name[0] in beside and view == self.views["d"]}
        for name in written:
            others = self.views.keys() - self.made.keys() - {name} - (owned if name == "d" else set())
            if name not in self.made and any(self.given[name].overlaps(self.given[other]) for other in others):
                self._replace(name, wanted[name].dtype, "copy" if partial else "nothing")

    def _takes(self, name: str, given: View, dtype: DType) -> bool:
        """Whether this view will do beside those that are placed; and if so, it is placed."""
        view = oriented(name, given, self.geometry.options)
        matrices, gap = self.geometry.matrices(name, view)
        # A gated bias has a spacing of its own.
        views = self.views | {name: self.geometry.whole(name, view) if name == "bias" else matrices}
        if view.dtype != dtype or gap < 0 or gap % dtype.size or not self.reading.usable(name, views):
            return False
        self.given[name], self.views[name], self.gaps[name] = given, matrices, gap
        return True

    def _replace(self, name: str, dtype: DType, filling: Filling) -> None:
        geometry, given = self.geometry, self.given[name]
        stored = given.dtype if oriented(name, given, geometry.options).dtype == dtype else dtype
        shapes = [given.shape]
        if name == "c" or name in self.reading.fixed:
            goal = geometry if name == "c" else geometry._replace(rows=geometry.shape.m)
            shapes.append(np.broadcast_shapes(given.shape, goal.varying(self.reading.fixed.get(name, "mn"))))
        own = "".join(given.readings()) if len(given.shape) > 1 else ""
        usual = "cr" if name == "b" and not geometry.options.codes[1] else "rc"
        choices = [given] * (name not in self.operands)
        choices += [View.dense(shape, stored, each) for shape in shapes for each in own * (len(own) == 1) + usual]
        for like in choices:
            if self._takes(name, like, dtype):
                copy = self.arrays.new(like, filling == "zeros")
                if filling == "copy":
                    self.arrays.assign(copy, self.operands[name])
                self.operands[name], self.made[name] = copy, filling
                self.views[name] = self.views[name]._replace(address=self.arrays.view(copy).address)
                return
        how = f"along {along}" if (along := self.reading.fixed.get(name)) else "in another layout, or as one number"
        raise RequestError(f"{shown(name)} has shape {shapes[0]}, and this kernel reads it {how}")

    def _pack(self, name: str, dtype: DType) -> None:
        """The bytes are new, or the caller's `Packed` ones: either way a kernel can use them."""
        array = own = self.operands[name]
        axis = -2 if name == "b" and not self.geometry.vector_b else -1
        if self.given[name].dtype != dtype:
            self.arrays.assign(array := self.arrays.new(View.dense(self.given[name].shape, dtype)), self.operands[name])
        self.operands[name] = self.arrays.pack(array, axis)
        if self.operands[name] is not own:
            self.made[name] = "copy"
        self.given[name] = self.arrays.view(self.operands[name])
        self.views[name], self.gaps[name] = self.geometry.matrices(name, self.given[name])
