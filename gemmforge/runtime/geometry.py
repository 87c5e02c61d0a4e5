"""The shapes of a product, by the rules of `numpy.matmul`, and each array as the matrices that a kernel sees."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gemmforge.core import types
from gemmforge.core.problem import MAX_GROUPS, Shape, belongs_to_b
from gemmforge.core.scaling import WHOLE
from gemmforge.errors import RequestError
from gemmforge.runtime.parts import UNSTACKED
from gemmforge.runtime.request import ROUTING, Options, shown
from gemmforge.runtime.views import View

_D_SCALES = {"d_scale", "d_zero"}


def oriented(name: str, view: View, options: Options) -> View:
    """An array of a `Quantized` as its matrix has it: with codes and not bytes, and perhaps transposed."""
    operand, _, end = name.partition("_")
    codes = options.codes["abd".index(operand)] if operand in ("a", "b", "d") else None
    if codes is None or end not in ("", "scale", "zero"):
        return view
    if not end:
        view = view._replace(shape=(*view.shape[:-1], codes.k), dtype=types.dtype(codes.dtype))
    elif end == "scale" and view.dtype == types.U8:
        view = view._replace(dtype=types.E8M0)
    return view.transposed() if codes.transposed else view


def given_block(operand: str, options: Options) -> tuple[int, int]:
    """Of a quantized operand's scales: along its m or n, and along k."""
    codes = options.codes[operand == "b"]
    assert codes
    return codes.block if codes.transposed == (operand == "b") else (codes.block[1], codes.block[0])


class Geometry(NamedTuple):
    batch: tuple[int, ...]
    shape: Shape  # n is the result's, so half of a gated B's
    vector_a: bool
    vector_b: bool
    rows: int  # of the result: m, unless rows are scattered
    groups: tuple[int, ...]  # their number, if there are any
    options: Options
    output_block: tuple[int, int] | None = None  # of `out_scale` and `out_zero_point`, if one is given

    @classmethod
    def of(cls, views: Mapping[str, View], options: Options) -> "Geometry":
        """Checks the shapes of these `oriented` views."""
        a, b = views["a"].shape, views["b"].shape
        if not a or not b:
            raise RequestError("a and b need at least one dimension; scale by a number with alpha")
        (m, k), (depth, n) = (1, *a)[-2:], b[-2:] if len(b) > 1 else (*b, 1)
        if k != depth:
            raise RequestError(f"shapes {a} and {b} do not multiply: a has {k} columns and b has {depth} rows")
        if options.gate not in (None, "interleaved", "halves"):
            raise RequestError(f"gate is 'interleaved' or 'halves', not {options.gate!r}")
        if options.gate and n % 2:
            raise RequestError(f"a gate takes b's columns in pairs, and b has {n}")
        if options.triangle and 1 in (len(a), len(b)):
            raise RequestError("a triangle is part of a matrix, and a or b is a vector")
        n //= 2 if options.gate else 1
        if any(name in views for name in ROUTING):
            m = _routed_rows(views)
            rows = views["d"].shape[0] if "scatter" in views and "d" in views and views["d"].shape else m
            found = cls((), Shape(m, n, k), False, False, rows, b[:1], options)
        else:
            try:
                batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
            except ValueError:
                raise RequestError(f"the batch dimensions of shapes {a} and {b} do not broadcast") from None
            found = cls(batch, Shape(m, n, k), len(a) == 1, len(b) == 1, m, (), options)
        given = views.keys() & _D_SCALES and not options.codes[2]
        found._replace(output_block=(1, 1) if given else None)._check(views)
        return found._replace(output_block=found._given_output_block(views)) if given else found

    def _check(self, views: Mapping[str, View]) -> None:
        result, n = self.result, self.shape.n * (2 if self.options.gate else 1)
        if "d" in views and views["d"].shape != result:
            raise RequestError(f"out has shape {views['d'].shape}, and the result has {result}")
        if "bias" in views and views["bias"].shape not in ((n,), (*self.groups, n)):
            needs = f"{(*self.groups, n)}: one element for each column of b"
            raise RequestError(f"bias has shape {views['bias'].shape}, and needs {needs}")
        batch_b = self.groups or self.batch
        exact = {"a_total": (*self.batch, *views["a"].shape[-2:-1]), "b_total": (*batch_b, n)}
        for name, view in views.items():
            if name in exact and view.shape != exact[name]:
                raise RequestError(f"{shown(name)} has shape {view.shape}, and needs {exact[name]}")
            if name in UNSTACKED and set(view.shape) - {1}:
                raise RequestError(f"{name} is an array of one element, not of shape {view.shape}")
        for name in [name for name in views if self.broadcasts(name)]:
            shape, result = views[name].shape, self.goal(name)
            pairs = zip(shape[::-1], result[::-1], strict=False)
            if len(shape) > len(result) or any(extent not in (1, goal) for extent, goal in pairs):
                raise RequestError(f"{shown(name)} has shape {shape}, which does not broadcast to {result}")

    def broadcasts(self, name: str) -> bool:
        """Whether that array is one that broadcasts to the result."""
        return name == "c" or name[0] == "x" or (name in ("d_scale", "d_zero") and self.output_block is not None)

    def _given_output_block(self, views: Mapping[str, View]) -> tuple[int, int]:
        """Of `out_scale` and `out_zero_point`."""
        filled = (views[name]._replace(strides=(1,) * len(views[name].shape)) for name in views.keys() & _D_SCALES)
        along = "".join(self.whole("c", view).varies() for view in filled)
        if (own := self.options.kernel and self.options.kernel.problem.output.scaling) and not along:
            return own.block  # type: ignore[no-any-return]
        if "m" in along and "n" in along:
            raise RequestError("out_scale and out_zero_point vary along the rows or along the columns, not both")
        return int("m" in along), int("n" in along)

    @property
    def result(self) -> tuple[int, ...]:
        return (*self.batch, *self.varying("mn"))

    def goal(self, name: str) -> tuple[int, ...]:
        """The shape that an array broadcasts to. Where rows are scattered, C and D's scales go with D's."""
        return self.result if name in ("c", "d", *_D_SCALES) else self._replace(rows=self.shape.m).result

    def varying(self, along: str) -> tuple[int, ...]:
        """The shape of an array that varies along these dimensions of one result."""
        rows, columns = self.rows if "m" in along else 1, self.shape.n if "n" in along else 1
        return (*[rows] * (not self.vector_a), *[columns] * (not self.vector_b))

    def block(self, operand: str) -> tuple[int, int]:
        """Of a quantized operand's scales, as a kernel sees it."""
        side, depth = given_block(operand, self.options)
        if operand == "a" or not self.options.gate or side in (1, WHOLE) or side >= 2 * self.shape.n:
            return side, depth
        if self.options.gate == "halves" and not self.shape.n % side:
            return side, depth
        if self.options.gate == "interleaved" and not side % 2:
            return side // 2, depth
        raise RequestError(f"b's scales cover {side} columns each, which its gate's {self.shape.n} pairs cut apart")

    def whole(self, name: str, view: View) -> View:
        """As a whole batch of matrices. Lists of numbers are single rows."""
        if name in ROUTING:
            return view.insert(-2)
        if name == "d" or self.broadcasts(name):
            view = view.broadcast(self.goal(name))
            view = view.insert(-1) if self.vector_b else view
            view = view.insert(-2) if self.vector_a else view
            sides = zip(view.shape[-2:], (name in _D_SCALES and self.output_block) or (1, 1), strict=True)
            return view._replace(shape=(*view.shape[:-2], *(extent if side else 1 for extent, side in sides)))
        if name in UNSTACKED:
            view = view._replace(shape=(1, 1), strides=(0, 0))
        elif name == "a_total" or (name == "b" and self.vector_b):
            view = view.insert(-1).insert(-1) if name == "a_total" and self.vector_a else view.insert(-1)
        elif name in ("bias", "b_total", "a_order", "b_order") or (name == "a" and self.vector_a):
            view = view.insert(-2)
        return view.broadcast((self.groups if self.groups and belongs_to_b(name) else self.batch) + view.shape[-2:])

    def matrices(self, name: str, view: View) -> tuple[View, int]:
        """Of a gated B, the first half; and the bytes to the second."""
        view, gate = self.whole(name, view), self.options.gate
        if not gate or not belongs_to_b(name) or name == "b_order" or view.shape[-1] < 2:
            return view, 0
        if gate == "interleaved" and name in ("b_scale", "b_zero") and given_block("b", self.options)[0] > 1:
            return view, 0
        half, step = view.shape[-1] // 2, view.strides[-1]
        step, gap = (2 * step, step) if gate == "interleaved" else (step, half * step)
        return view._replace(shape=(*view.shape[:-1], half), strides=(*view.strides[:-1], step)), gap


def _routed_rows(views: Mapping[str, View]) -> int:
    a, b = views["a"].shape, views["b"].shape
    if "offsets" not in views:
        raise RequestError("gather, scatter and row_scale are for grouped_matmul, which needs offsets")
    if (len(a), len(b)) != (2, 3):
        raise RequestError(f"a is rows × k and experts is E × k × n, not {a} and {b}")
    if views["offsets"].shape != b[:1]:
        raise RequestError(f"offsets has shape {views['offsets'].shape}, and needs {b[:1]}: each expert's end row")
    if b[0] > MAX_GROUPS:
        raise RequestError(f"there are {b[0]} experts; the limit is {MAX_GROUPS}")
    if "gather" in views and len(views["gather"].shape) != 1:
        raise RequestError(
            f"gather has shape {views['gather'].shape}, and needs one dimension: a row of a for each row"
        )
    m = views.get("gather", views["a"]).shape[0]
    for name in ("scatter", "row_scale"):
        if name in views and views[name].shape != (m,):
            raise RequestError(f"{name} has shape {views[name].shape}, and needs ({m},): one element for each row")
    return m
