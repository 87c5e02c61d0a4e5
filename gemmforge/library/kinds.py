"""Sorts a workload's calls into kinds: those of one kind differ only in their sizes and strides."""

import re
from typing import Any, NamedTuple

import attrs

from gemmforge.core import types
from gemmforge.core.epilogue import ACTIVATIONS, Epilogue, Input
from gemmforge.core.problem import Batching, Problem, Shape
from gemmforge.core.scaling import Scaling, implied
from gemmforge.core.strategy import Wishes
from gemmforge.core.target import Target
from gemmforge.errors import Refusal, RequestError
from gemmforge.quantized.options import scalings
from gemmforge.runtime import dense, options, stating
from gemmforge.workloads import Call
from gemmforge.workloads.operations import Operation, chain, formula

_FLIP = str.maketrans("rc", "cr")
_EXCHANGE = str.maketrans("abmn", "banm")


class Use(NamedTuple):
    """What sets a call apart within its kind, as the kernels see it."""

    shape: Shape
    batch: int = 1
    strides: tuple[tuple[str, int], ...] = ()  # that are not dense, in elements

    def problem(self, family: Problem) -> Problem:
        return attrs.evolve(family, shape=self.shape, count=self.batch)

    def call(self, family: Problem) -> dict[str, int]:
        problem = self.problem(family)
        call = dense.dense_call(problem)
        given = dict(self.strides)
        for name in "abcd":
            own, dtype = name.replace("c", "d"), problem.dtype(name) or problem.d
            if pitch := given.get(f"ld{own}"):
                call[f"ld{name}"] = pitch
                size = dtype.bytes(pitch) * call[problem.dimensions(name)[0]]
                call |= dict.fromkeys(problem.batching.strides(name), size)
            if stride := given.get(f"{own}_stride0"):
                call[f"{name}_stride0"] = dtype.bytes(stride)
        return call


class Kind(NamedTuple):
    """A kernel's bias runs along n. For one along m, it computes the transposes: D' = B' A'."""

    name: str  # a C identifier
    formula: str
    stated: Problem  # as the caller has it
    swapped: bool

    @property
    def problem(self) -> Problem:
        """Of its kernels."""
        if not self.swapped:
            return self.stated
        stated, (a, b, d) = self.stated, list(self.stated.layout.translate(_FLIP))
        along: dict[str, Any] = {"m": "n", "n": "m"}
        inputs = tuple(Input(each.dtype, along.get(each.along, each.along)) for each in stated.epilogue.inputs)
        return attrs.evolve(
            stated,
            a=stated.b,
            b=stated.a,
            layout=b + a + d,
            conjugate=options.conjugated(stated.conjugate.translate(_EXCHANGE)),
            scaling=stated.scaling[::-1],
            epilogue=attrs.evolve(stated.epilogue, inputs=inputs),
        )

    def field(self, name: str) -> str:
        """The caller's name for one of the kernels', and the other way round."""
        found = self.swapped and re.fullmatch("(ld)?([abmn])(_.*)?", name)
        return f"{found[1] or ''}{found[2].translate(_EXCHANGE)}{found[3] or ''}" if found else name

    def use(self, call: Call) -> Use:
        shape = Shape(call.n, call.m, call.k) if self.swapped else Shape(call.m, call.n, call.k)
        return Use(shape, call.batch, tuple((self.field(name), value) for name, value in call.strides))


@attrs.frozen
class Settings:
    accumulate: str | None = None
    epilogue: str | None = None  # a bias and an activation, each for the problems that have none
    conjugate: str | None = None
    wishes: Wishes = attrs.Factory(dict)
    tolerance: float = 0.03  # by which the weighted time may exceed that with a kernel for each problem
    scales: str | None = None  # for the problems that have narrow operands and no scales

    def __attrs_post_init__(self) -> None:
        options.conjugated(self.conjugate)  # a wrong option is one error
        scalings("e4m3", self.scales)
        if self._words - {"bias", *ACTIVATIONS} or len(self._words - {"bias"}) > 1:
            raise RequestError(
                f"--from adds a bias and one of {', '.join(ACTIVATIONS)}, not {self.epilogue!r}: "
                "generate that kernel alone"
            )

    @property
    def _words(self) -> set[str]:
        return {word.strip() for word in (self.epilogue or "").lower().split(",")} - {""}

    def completed(self, call: Call, target: Target) -> Call:
        """With what the options add, and without what no kernel of this target takes."""
        a, b = types.dtype(call.a), types.dtype(call.b)
        if not any(call.scaling) and min(a.bits, b.bits) <= 8:
            call = call._replace(scaling=scalings("e4m3", self.scales))
        first, second = (each and _usual(each) for each in call.scaling)
        call = call._replace(scaling=(first, second))
        layout = (
            ("r" if a.packing > 1 else call.layout[0]) + ("c" if b.packing > 1 else call.layout[1]) + call.layout[2]
        )
        if layout != call.layout:
            without = f"its layout: codes of under 8 bits are packed along k, as in {layout}"
            call = call._replace(layout=layout, strides=(), without=(*call.without, without))
        if call.batching and "stacks" not in target.operations:
            call = call._replace(batch=1, batching=None, without=(*call.without, "its batch: launch for each matrix"))
        if implied(call.d) and not call.output.scaling:
            call = call._replace(output=attrs.evolve(call.output, scaling=implied(call.d), computed=True))
        return call._replace(
            bias=call.bias or "n" * ("bias" in self._words),
            operations=call.operations or tuple(map(Operation, self._words - {"bias"})),
            conjugate=call.conjugate or options.conjugated(self.conjugate) * (a.complex or b.complex),
        )

    def kind(self, call: Call) -> Kind:
        """Of a completed call."""
        if call.lacks:
            raise Refusal(call.lacks)
        if call.bias == "m" and call.output.computed:
            raise Refusal("gemmforge computes no scales of D beside a bias along m")
        stated = options.typed((types.dtype(call.a), types.dtype(call.b)), call.d, self.accumulate, call.conjugate)
        stated = attrs.evolve(stated, layout=call.layout, scaling=call.scaling, output=call.output)
        inputs = [each.input for each in call.operations if each.input]
        bias, c = (types.dtype(each) if each else stating.addend_type(stated) for each in (call.bias_type, call.c_type))
        if stated.scale.integer and not all(each.integer for each in (bias, c, *(x.dtype for x in inputs))):
            raise Refusal(f"a result of {stated.d} is computed in integers, so its bias, C and inputs are no floats")
        stated = attrs.evolve(
            stated,
            c=c,
            bias=bias if call.bias else None,
            epilogue=Epilogue.record(chain(call.operations), stated.scale, inputs) if call.operations else Epilogue(),
            batching=call.batching or Batching(),
        )
        a, b = (types.dtype(each).name for each in (call.a, call.b))
        words = "_".join([a, *[b] * (b != a), stated.d.name, call.layout, *call.features])
        name = words.translate(str.maketrans({":": "_", ".": "p", "-": "m", "+": None})).upper()
        return Kind(name, _formula(call), stated, call.bias == "m")


def _usual(scaling: Scaling) -> Scaling:
    """A vector of scales is contiguous, whichever layout was named."""
    rows, k = scaling.block
    return scaling if rows and k else attrs.evolve(scaling, layout="c" if rows else "r")


def _formula(call: Call) -> str:
    def operand(name: str, parts: Any) -> str:
        value = f"conj({name.upper()})" if name in call.conjugate else name.upper()
        value = f"({value} - {name}_zero)" if "zero" in parts else value
        return f"({value} * {name}_scale)" if "scale" in parts else value

    a, b, d = (each.parts if each else {} for each in (*call.scaling, call.output.scaling))
    value = f"alpha * {operand('a', a)} {operand('b', b)} + beta * C" + " + bias" * bool(call.bias)
    value = formula(value, call.operations)
    value = f"({value})" if d and not call.operations else value
    return f"D = {value}" + " / d_scale" * ("scale" in d) + " + d_zero" * ("zero" in d)
