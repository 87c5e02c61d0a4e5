"""Builds and loads, ahead of time, the entries that calls with one B will need."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from gemmforge.core.packed import Packed
from gemmforge.core.problem import MAX_SIZE
from gemmforge.core.scaling import Scaling
from gemmforge.core.types import BF16, F16, F32, DType, operand_types
from gemmforge.device import Device
from gemmforge.errors import RequestError
from gemmforge.runtime import dispatch, work
from gemmforge.runtime.geometry import oriented
from gemmforge.runtime.job import Order
from gemmforge.runtime.placing import Arrays
from gemmforge.runtime.request import ROUTING, Options
from gemmforge.runtime.views import View

_STAND_IN = object()  # for an A of which there is no example


@attrs.frozen
class Phantoms:
    """Views stand for arrays, so that planning allocates and copies nothing."""

    arrays: Arrays

    @property
    def device(self) -> Device:
        return self.arrays.device

    def view(self, array: Any) -> View:
        return array if isinstance(array, View) else self.arrays.view(array)

    def new(self, like: View, zeroed: bool = False) -> View:
        return like

    def constant(self, number: float, dtype: str) -> Any:
        return self.arrays.constant(number, dtype)

    def assign(self, target: Any, source: Any) -> None:
        pass

    def pack(self, array: Any, axis: int) -> View:
        view = self.view(array)
        return view if isinstance(array, Packed) else View.packed(view.shape, view.dtype, "r" if axis == -1 else "c")

    def run(self, *_: Any) -> None:
        raise NotImplementedError


def prepare(arrays: Arrays, a: Any, b: Any, max_m: int, keywords: Mapping[str, Any]) -> None:
    """For dense activations: the best entry for each power of two of rows, and one for any address."""
    phantoms = Phantoms(arrays)
    given, options = work.opened(phantoms, _STAND_IN if a is None else a, b, **keywords)
    weights = oriented("b", phantoms.view(given["b"]), options)
    if len(weights.shape) != 2 + ("offsets" in given):
        raise RequestError(f"prepare takes a matrix, or experts with their offsets, and b has shape {weights.shape}")
    k, n = weights.shape[-2:]
    if a is None:
        given["a"] = View.dense((1, k), _activations(weights.dtype, given, options, phantoms), "r")
    example = phantoms.view(given["a"])
    if len(example.shape) != 2 or (options.codes[0] and options.codes[0].transposed):
        raise RequestError("prepare takes an example of a that is a matrix, and not transposed if it is Quantized")
    own = example.dtype

    def orders(address: int, m: int, bias: Any) -> Iterator[Order]:
        rows = {name: _with_rows(name, phantoms.view(x), m, options) for name, x in given.items() if _has_rows(name)}
        rows["a"] = View.dense((m, example.shape[1]), own, "r")._replace(address=address)
        order, _ = work.arrange(phantoms, given | rows | {"bias": bias}, 1.0, None, options)
        return iter([order] if order else [])

    biases = [given["bias"]]
    for order in orders(0, 1, None) if given["bias"] is None else ():
        kinds = [order.problem.d, order.problem.scale]  # autocast leaves a layer's bias in f32
        kinds += [own] * (own in (F16, BF16) and order.problem.scale == F32)
        biases += [
            View.dense((n,), kind, "r")
            for kind in dict.fromkeys(kinds)
            if order.problem.scale.holds(kind) or kind == order.problem.d
        ]
    calls = [(0, min(1 << power, max_m)) for power in range(max_m.bit_length() + 1)]
    calls += [(own.size, 1), (own.size, min(max_m | 1, MAX_SIZE - 1))]
    wanted = (order for bias, (address, m) in itertools.product(biases, calls) for order in orders(address, m, bias))
    described = [order.described(arrays.device, [])[::2] for order in wanted]
    dispatch.build_ahead(arrays.device, described)
    for problem, call in described:
        dispatch.prepare(arrays.device, problem, call)


def _has_rows(name: str) -> bool:
    return name in (*ROUTING[1:], "a_scale", "a_zero", "a_sums", "a_total", "d_scale", "d_zero") or name[0] == "x"


def _with_rows(name: str, view: View, m: int, options: Options) -> View:
    """As a call with m rows would have it."""
    if name in (*ROUTING, "a_total"):
        return View.dense((m,), view.dtype, "r")
    if name.startswith("a_") and (codes := options.codes[0]):
        rows = m if name == "a_sums" else Scaling(codes.block).extents(m, codes.k)[0]
        return View.dense((rows, view.shape[1]), view.dtype, "r" if "r" in view.readings() else "c")
    return view._replace(shape=(m, view.shape[1])) if len(view.shape) == 2 and view.shape[0] != 1 else view


def _activations(weights: DType, given: Mapping[str, Any], options: Options, arrays: Arrays) -> DType:
    """See `api.prepare`."""
    named = options.dtype and operand_types(options.dtype)
    if named and (named[0] != named[1] or options.codes[1]):
        return named[0].stored
    if not options.codes[1]:
        return weights
    return F16 if "b_scale" in given and arrays.view(given["b_scale"]).dtype == F16 else BF16
