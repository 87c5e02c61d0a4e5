"""Lists of arrays: one launch over arrays of pointers where they are alike, and else one for each product."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from gemmforge import registry
from gemmforge.core.problem import VECTOR, Batching
from gemmforge.errors import Refusal, RequestError
from gemmforge.quantized import Quantized
from gemmforge.runtime import outputs, request, work
from gemmforge.runtime.job import Job
from gemmforge.runtime.placing import Arrays
from gemmforge.runtime.reading import Dimension, merge
from gemmforge.runtime.views import View, any_overlap

LISTS = (list, tuple)  # and not their subclasses, such as `Packed`
_NAMES = {"a": "a", "b": "b", "c": "c", "d": "out"}


def items(keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The keywords of each product. What is no list serves them all."""
    listed = {name: keywords[name] for name in ("a", "b", "c", "bias", "out") if type(keywords.get(name)) in LISTS}
    lengths = [len(each) for each in listed.values()]
    if min(lengths) != max(lengths):
        raise RequestError(f"the lists {', '.join(listed)} differ in length: {lengths}")
    if keywords.get("out") is not None and "out" not in listed:
        raise RequestError("with lists of operands, out is a list too")
    if any(item is None for each in listed.values() for item in each):
        raise RequestError("a list holds arrays, not None")
    return [{**keywords, **{name: each[index] for name, each in listed.items()}} for index in range(lengths[0])]


def matmul(arrays: Arrays, products: list[dict[str, Any]], single: Callable[..., Any], pointers: bool) -> list[Any]:
    outs = [each.get("out") for each in products]
    if any(products[0].get(name) is not None for name in ("amax", "a_sums", "b_sums", "offsets")):
        raise RequestError("lists of products take no amax, a_sums, b_sums or offsets")
    if outs[0] is not None and _entangled(arrays, products):
        if any(isinstance(each, Quantized) for each in outs):
            raise RequestError("a Quantized in out overlaps an array of another product")
        if any_overlap(tuple(map(arrays.view, outs))):
            raise RequestError("out has arrays that share memory, and a list's products are not added up")
        copies = [arrays.new(View.dense(view.shape, view.dtype)) for view in map(arrays.view, outs)]
        for copy, out in zip(copies, outs, strict=True):
            arrays.assign(copy, out)
        matmul(arrays, [each | {"out": copy} for each, copy in zip(products, copies, strict=True)], single, pointers)
        for copy, out in zip(copies, outs, strict=True):
            arrays.assign(out, copy)
        return outs
    if pointers and (plan := planned(arrays, products)):
        return plan.run(arrays, listed(products))
    return [single(**each) for each in products]


def listed(products: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The matrices that go behind pointers, by their names in a call."""
    return {name: [x[word] for x in products] for name, word in _NAMES.items() if products[0].get(word) is not None}


def _opened(arrays: Arrays, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], request.Options]:
    rest = {name: each for name, each in keywords.items() if name not in ("alpha", "beta")}
    return work.opened(arrays, **rest)


def _entangled(arrays: Arrays, products: list[dict[str, Any]]) -> bool:
    return entangled(
        (*view.bounds(), number, name == "d")
        for number, each in enumerate(products)
        for name, array in _opened(arrays, each)[0].items()
        if array is not None and 0 not in (view := arrays.view(array)).shape
    )


def entangled(spans: Iterable[tuple[int, int, int, bool]]) -> bool:
    """Whether a result may lie in an array of another product. A span has its ends, its product, and if it is one."""
    end, owner, shared, written = 0, 0, False, False  # of a run of spans that overlap
    for low, high, number, result in sorted(spans):
        if low >= end:
            owner, shared, written = number, False, False
        end, shared, written = max(end, high), shared or number != owner, written or result
        if shared and written:
            return True
    return False


def _alike(views: Iterable[View]) -> bool:
    return len({(view[1:], view.address > 0 and view.address % view.dtype.size == 0) for view in views}) == 1


class Plan(NamedTuple):
    """One launch over arrays of pointers."""

    job: Job
    shared: dict[str, Any]  # the arrays that serve all the products
    stack: View | None  # of new results
    zeroed: bool
    alpha: float
    beta: float

    def run(self, arrays: Arrays, matrices: dict[str, list[Any]]) -> list[Any]:
        if self.stack:
            stack = arrays.new(self.stack, self.zeroed)
            matrices = matrices | {"d": list(stack) if stack.ndim > 1 else [stack[i, ...] for i in range(len(stack))]}
        read = {name: each for name, each in matrices.items() if name != "c" or self.beta}
        arrays.run(self.job, self.shared | read, self.alpha, self.beta)
        return matrices["d"]


def planned(arrays: Arrays, products: list[dict[str, Any]]) -> Plan | None:
    """None if the products are not alike, or one launch cannot serve them."""
    first = products[0]
    given, options = _opened(arrays, first)
    plain = not any(isinstance(each.get(name), Quantized) for each in products for name in _NAMES.values())
    own = options.kernel.problem.batching.pointers if options.kernel else len(products) > 1
    if not own or "stacks" not in registry.target(arrays.device.arch).operations or not plain:
        return None
    views = {name: [arrays.view(array) for array in each] for name, each in listed(products).items()}
    if any(each.get("bias") is not first.get("bias") for each in products) or not all(map(_alike, views.values())):
        return None
    order, one = work.arrange(arrays, given, first.get("alpha", 1.0), first.get("beta"), options)
    if not order or views.keys() & one.made.keys() or merge(order.views) or not order.problem.shape.k:
        return None
    if one.codes or one.operands.keys() & outputs.ARRAYS:
        return None
    stack = None
    if "d" not in views:
        result = arrays.view(one.operands["d"])
        (_, size), shape = result._replace(address=0).bounds(), (len(products), *result.shape)
        stack = View(0, shape, (size + -size % VECTOR, *result.strides), result.dtype)
    elif any(
        out.overlaps(each[number]) and not (name == "c" and out == each[number])
        for name, each in views.items()
        for number, out in enumerate(views["d"] if name != "d" else ())
    ):
        return None
    worst = {name: math.gcd(VECTOR, *(view.address for view in each)) for name, each in views.items()}
    seen = {name: view._replace(address=worst.get(name, view.address)) for name, view in order.views.items()}
    order = attrs.evolve(order, problem=attrs.evolve(order.problem, batching=Batching(1, pointers=True)), views=seen)
    try:
        job = order.launching(arrays.device, [Dimension(len(products), {})], [])
    except Refusal:
        if order.wishes:
            raise
        return None
    shared = {name: array for name, array in one.operands.items() if name not in _NAMES}
    return Plan(job, shared, stack, one.made.get("d") == "zeros", one.alpha, one.beta)
