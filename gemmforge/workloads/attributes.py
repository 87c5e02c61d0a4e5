"""oneDNN's attributes of a matmul: scales, zero points, post-ops and rounding, as benchdnn and the log spell them."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from gemmforge.core import types
from gemmforge.core.epilogue import Input
from gemmforge.core.scaling import MX_SCALING, SCALE_TYPES, WHOLE, ZERO_TYPES, Output, Scaling
from gemmforge.errors import RequestError
from gemmforge.workloads import operations
from gemmforge.workloads.operations import Operation
from gemmforge.workloads.record import Call, type_name

# These allow a cheaper or a less exact result, and ask for none.
HINTS = ("attr-scratchpad", "attr-acc-mode", "attr-deterministic", "attr-precomputed-reductions")
_READ = ("attr-fpmath", "attr-scales", "attr-oscale", "attr-zero-points", "attr-post-ops", "attr-rounding-mode")
_SYNONYMS = {"gelu_erf": "gelu", "logistic": "sigmoid", "clip_v2": "clip"}
_MATRICES = {"src": "a", "src0": "a", "wei": "b", "weights": "b", "dst": "d"}
_BYTES = {types.U4: types.U8, types.I4: types.I8}


@attrs.define
class Attributes:
    """Reads them into `call`. What cannot be read goes into its `without` or its `lacks`."""

    call: Call
    rank: int
    masks: list[int] = attrs.Factory(list)  # for each array beside A, B and D, a bit for each dimension that it has

    def read(self, options: Mapping[str, str]) -> None:
        self._bias(options.get("bia-dt", ""), options.get("bia-mask", ""))
        self._post_ops(options.get("attr-post-ops", ""))
        try:
            self._scalings(options)
        except RequestError as error:
            self.call = self.call._replace(lacks=str(error))
        if "dst:stochastic" in options.get("attr-rounding-mode", ""):
            self.call = self.call._replace(output=attrs.evolve(self.call.output, stochastic=True))
        for name, value in options.items():
            if name.startswith("attr-") and name not in (*HINTS, *_READ) and value not in ("", "0"):
                self._without(repr(name[:40]))

    def _without(self, words: str) -> None:
        self.call = self.call._replace(without=(*self.call.without, words))

    def _mask(self, policy: str, matrix: str = "") -> int:
        """A matrix's scales and zero points have their own `per_oc` and `per_ocic`."""
        rows, columns = 1 << self.rank - 2, 1 << self.rank - 1
        named = {
            "": 0,
            "common": 0,
            "host_scalar": 0,
            "per_tensor": 2 * columns - 1,
            "per_oc": columns if matrix else 2,
        }
        named |= dict.fromkeys(("per_ocic", "mx", "dynamic_fp"), rows | columns)
        if digits := re.fullmatch(r"per_dim_([0-9]{1,12})", policy):
            named[policy] = sum(1 << int(each) for each in set(digits[1]))
        if policy not in named and not re.fullmatch("[0-9]{1,9}", policy):
            raise RequestError(f"{policy[:40]!r} is not a mask or a policy")
        self.masks.append(mask := named[policy] if policy in named else int(policy))
        return mask

    def _along(self, mask: int) -> Any:
        return "".join(name for bit, name in enumerate("mn", self.rank - 2) if mask >> bit & 1)

    def _add(self, operation: Operation) -> None:
        self.call = self.call._replace(operations=(*self.call.operations, operation))

    def _bias(self, dtype: str, mask: str) -> None:
        if dtype in ("", "undef"):
            return
        if (along := self._along(self._mask(mask or str(1 << self.rank - 1)))) == "n":
            self.call = self.call._replace(bias="n", bias_type=type_name(dtype))
        else:
            self._add(Operation("add", input=Input(_type(dtype), along)))

    def _post_ops(self, text: str) -> None:
        items = _items(text)
        for position, item in enumerate(items):
            try:
                self._post_op(*item.split(":"), first=not position)
            except (ValueError, LookupError):
                self._without(f"the post-ops {'+'.join(items[position:])[:60]!r}")
                return

    def _post_op(self, name: str, *fields: str, first: bool) -> None:
        name = re.sub("^(eltwise|binary)_|(_use)?_dst(_for_bwd)?$", "", name)
        name = _SYNONYMS.get(name, name)
        if name == "sum":
            scale, zero, dtype = *_numbers(fields[:2], 1, 0), type_name("".join(fields[2:3]) or self.call.d)
            if first and not zero:  # as beta * C
                self.call = self.call._replace(c_type=dtype)
            else:
                self._add(Operation(name, (scale, zero), Input(_type(dtype), "mn")))
        elif name in operations.BINARY:
            dtype, policy, tag = (*("f32",) * (name == "prelu"), *fields, "", "")[:3]
            along = self._along(self._mask(policy))
            self._add(Operation(name, input=Input(_type(dtype), along)))
            if along == "mn" and tag not in ("", "any") and order(tag, self.rank) != self.call.layout[2]:
                self._without(f"the layout {tag[:20]!r} of the input to {name}: it has D's")
        else:
            alpha, beta, scale = _numbers(fields, 0, 0, 1)
            name = {"relu": "leaky_relu" if alpha else name, "swish": "silu" if alpha == 1 else name}.get(name, name)
            counts = dict.fromkeys(operations.UNARY, 0) | dict.fromkeys(operations.WITH_ALPHA, 1)
            count = (counts | dict.fromkeys(operations.WITH_ALPHA_AND_BETA, 2))[name]
            self._add(Operation(name, (alpha, beta)[:count]))
            if scale != 1:
                self._add(Operation("linear", (scale, 0.0)))

    def _parts(self, text: str, usual: types.DType) -> Iterator[tuple[str, tuple[int, int], types.DType, bool]]:
        """For each matrix: its blocks as rows × columns, the type, and whether the kernel computes them."""
        for item in _items(text):
            argument, policy, *fields = *item.split(":"), ""
            if argument not in _MATRICES:
                raise RequestError(f"{item[:40]!r} is not of src, wei or dst")
            along = self._along(self._mask(policy, _MATRICES[argument]))
            groups = next((x for x in fields if re.fullmatch("[1-9][0-9]{0,9}x[1-9][0-9]{0,9}", x)), "1x1")
            sides = (int(side) if name in along else WHOLE for name, side in zip("mn", groups.split("x"), strict=True))
            dynamic = [x for x in (policy, *fields) if x == "mx" or x.startswith("dynamic")]
            named = [x for x in fields if x[:1].isalpha() and x not in (*dynamic, "host_scalar")]
            yield _MATRICES[argument], (next(sides), next(sides)), _type(named[0]) if named else usual, bool(dynamic)

    def _scalings(self, options: Mapping[str, str]) -> None:
        if old := options.get("attr-oscale"):  # which multiplies the product and the bias
            factor = Operation("mul", input=Input(types.F32, self._along(self._mask(old.partition(":")[0], "d"))))
            self.call = self.call._replace(operations=(factor, *self.call.operations))
        scales = {name: rest for name, *rest in self._parts(options.get("attr-scales", ""), types.F32)}
        zeros = {name: rest for name, *rest in self._parts(options.get("attr-zero-points", ""), types.I32)}
        a, b, d = (self._scaling(name, scales.get(name), zeros.get(name)) for name in "abd")
        computed = "d" in scales and bool(scales["d"][2])
        if computed and d != MX_SCALING:
            raise RequestError("of the scales that are computed for D, only MX ones are read")
        self.call = self.call._replace(scaling=(a, b), output=Output(d, computed))

    def _scaling(self, name: str, scales: Any, zeros: Any) -> Scaling | None:
        if not (blocks := [each[0] for each in (scales, zeros) if each]):
            return None
        scale, zero = (each and each[1] for each in (scales, zeros))
        if scale not in (None, *SCALE_TYPES) or _BYTES.get(zero, zero) not in (None, *ZERO_TYPES):
            raise RequestError(f"gemmforge has no {' with '.join(str(x) for x in (scale, zero) if x)} scales")
        if zero in _BYTES:
            self._without(f"{name.upper()}'s zero points in {zero}: give them as {_BYTES[zero]}")
        if len(set(blocks)) > 1:
            self._without(f"blocks that differ for {name.upper()}'s scales and zero points: repeat the coarser ones")
        rows, columns = (math.gcd(*sides) for sides in zip(*blocks, strict=True))
        block = (columns, rows) if name == "b" else (rows, columns)
        upright = block[0] and (name == "b" or not block[1])  # oneDNN's are row-major, and B's are k × n there
        return Scaling(block, scale, _BYTES.get(zero, zero), "c" if upright else "r")


def order(tag: str, rank: int) -> str:
    """Column-major if the last dimension but one is innermost."""
    plain = tag.isalpha() and tag.islower() and tag != "any"
    return "c" if plain and tag[-1] == chr(ord("a") + rank - 2) else "r"


def _type(spelling: str) -> types.DType:
    return types.dtype(type_name(spelling))


def _items(text: str) -> list[str]:
    """The plus of an exponent separates nothing."""
    return [each for each in re.split(r"\+(?![0-9])", text.strip("'\"").lower()) if each]


def _numbers(fields: tuple[str, ...], *defaults: float) -> tuple[float, ...]:
    numbers = (*map(float, fields), *map(float, defaults[len(fields) :]))
    if any(map(math.isnan, numbers)):
        raise ValueError
    return numbers
