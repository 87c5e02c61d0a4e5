"""Plans one product of arrays, of any library: checks it, makes its result and copies, and finds its job."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmforge.core import types
from gemmforge.core.scaling import WHOLE, Scaling
from gemmforge.core.types import F32
from gemmforge.errors import RequestError
from gemmforge.quantized.prepacking import takes_words
from gemmforge.runtime import asking, outputs, request
from gemmforge.runtime import options as readers
from gemmforge.runtime.geometry import Geometry, given_block, oriented
from gemmforge.runtime.job import Job, Order
from gemmforge.runtime.parts import parts
from gemmforge.runtime.placing import Arrays, Filling, Placer
from gemmforge.runtime.reading import Views, fold
from gemmforge.runtime.request import Codes, Options
from gemmforge.runtime.views import View


class Work(NamedTuple):
    job: Job | None  # None if there is nothing to compute
    operands: dict[str, Any]  # the caller's own arrays, where they can be used in place
    made: Mapping[str, Filling]  # the others
    returned: Mapping[str, Any]  # the caller's own, which such another has to be copied to
    codes: Codes | None  # of a result that is a `Quantized`
    out: Any  # what the call returns, if the caller gave it
    alpha: float
    beta: float

    def finish(self, arrays: Arrays) -> Any:
        if self.job:
            arrays.run(self.job, self.operands, self.alpha, self.beta)
        for name, array in self.returned.items():
            arrays.assign(array, self.operands[name])
        if self.out is not None:
            return self.out
        return (
            outputs.quantized(self.codes, *map(self.operands.get, outputs.RESULT)) if self.codes else self.operands["d"]
        )


def arrange(
    arrays: Arrays, given: Mapping[str, Any], alpha: Any, beta: Any, options: Options
) -> tuple[Order | None, Work]:
    """All but the job. `given` has the arrays by their names in a call, with None for those that are absent."""
    wishes = readers.wishes(options.strategy)
    operands = {name: array for name, array in given.items() if array is not None}
    for name in "ab":
        if f"{name}_sums" in operands and _other_sums(name, arrays, operands, options):
            del operands[f"{name}_sums"]
    if "b_words" in operands and not _reads_words(arrays, options):
        del operands["b_words"]
    if options.packed and "d" in operands:
        raise RequestError("packed=True lays out a new result, and out has its own strides: prepack it, or drop one")
    for name in outputs.written(operands, options):
        if (view := arrays.view(operands[name])).repeats():
            raise RequestError(f"{request.shown(name)} has elements that share memory (strides {view.strides})")
    views = {name: oriented(name, arrays.view(array), options) for name, array in operands.items()}
    alpha, beta = readers.scales(alpha, beta, "c" in views, views["a"].dtype.complex or views["b"].dtype.complex)
    geometry = Geometry.of(views, options)
    if "c" in views and not beta:
        del operands["c"], views["c"]
    problem, reading = asking.ask(arrays.device, geometry, views)

    fresh, codes = {}, None
    if "d" not in views:
        output = problem.output
        scaling = output.scaling if output and output.computed else None
        if scaling or problem.d.packing > 1:
            if geometry.vector_a or geometry.vector_b:
                raise RequestError("a Quantized result is a matrix, and a or b is a vector")
            codes = Codes(problem.d.name, scaling.block if scaling else (WHOLE, WHOLE), geometry.shape.n, False)
            geometry = geometry._replace(options=options._replace(codes=(*options.codes[:2], codes)))
        fresh = outputs.fresh(geometry.result, problem.d, scaling, options.packed)
    if 0 in (*geometry.result, *geometry.groups, geometry.shape.m):
        order, made = None, _unwritten(arrays, operands, views, fresh)
    else:
        placer = Placer(arrays, geometry, reading, operands)
        placer.place(problem, fresh)
        folded = fold(problem, placer.views, reading)
        order, made = Order(problem, folded, placer.gaps, reading, wishes, options.kernel), placer.made
    returned = {name: given[name] for name in outputs.written(views, options) if name in made}
    return order, Work(None, operands, made, returned, codes, given.get("d"), alpha, beta)


def _other_sums(name: str, arrays: Arrays, operands: Mapping[str, Any], options: Options) -> bool:
    """Whether a `Quantized` has sums of other rows, or over its own groups where the other operand's cut those."""
    codes = options.codes[name == "b"]
    assert codes
    if codes.transposed != (name == "b") or (name == "b" and options.gate):
        return True
    scaled = (each for each in "ab" if operands.keys() & {f"{each}_scale", f"{each}_zero"})
    depth = math.gcd(*(given_block(each, options)[1] for each in scaled))
    own, needed = (Scaling((1, each)).extents(1, codes.k)[1] for each in (codes.block[1], depth))
    return bool(arrays.view(operands[f"{name}_sums"]).shape[-1] == own != needed)


def _reads_words(arrays: Arrays, options: Options) -> bool:
    """Whether B's prepacked scales can serve this call. The plain ones always do."""
    codes = options.codes[1]
    if not (codes and codes.transposed) or options.gate == "interleaved":
        return False
    if options.kernel:
        return "b_words" in parts(options.kernel.problem)
    return takes_words(arrays.device.arch, types.dtype(codes.dtype))


def _unwritten(arrays: Arrays, operands: dict[str, Any], views: Views, fresh: Views) -> dict[str, Filling]:
    """Makes the results of a call that launches nothing."""
    for name in views.keys() & {"a_total", "b_total"}:
        if 0 not in views[name].shape:
            raise RequestError(f"{request.shown(name)} comes from the product's kernel, and this product is empty")
    new = {**fresh, **({"amax": View.dense(views["amax"].shape, F32)} if "amax" in views else {})}
    operands |= {name: arrays.new(like, True) for name, like in new.items()}
    return dict.fromkeys(new, "zeros")


def planned(arrays: Arrays, given: Mapping[str, Any], alpha: Any, beta: Any, options: Options) -> Work:
    order, work = arrange(arrays, given, alpha, beta, options)
    return work._replace(job=order.job(arrays.device)) if order else work


def opened(
    arrays: Arrays, a: Any, b: Any, *, c: Any = None, bias: Any = None, out: Any = None, **keywords: Any
) -> tuple[dict[str, Any], Options]:
    a, b, out, further, options = request.read(a, b, out, keywords, arrays.constant)
    request.require_arrays(given := {"a": a, "b": b, "c": c, "d": out, "bias": bias} | further)
    return given, options


def plan(arrays: Arrays, a: Any, b: Any, *, alpha: Any = 1.0, beta: Any = None, **keywords: Any) -> Work:
    """From `matmul`'s arguments and `kernel`."""
    given, options = opened(arrays, a, b, **keywords)
    return planned(arrays, given, alpha, beta, options)._replace(out=keywords.get("out"))
