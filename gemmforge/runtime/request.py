"""Sorts `matmul`'s keywords into named arrays and options, for any array library. torch.compile traces this."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmforge.core import types
from gemmforge.core.epilogue import MAX_INPUTS
from gemmforge.errors import RequestError
from gemmforge.quantized.matrix import Quantized

ROUTING = ("offsets", "gather", "scatter", "row_scale")
_ARRAYS = {name: name for name in (*ROUTING, "amax", "seed")}  # each keyword's name in a call
_ARRAYS |= {"out_scale": "d_scale", "out_zero_point": "d_zero", "a_sums": "a_total", "b_sums": "b_total"}
_NUMBERS = (int, float, np.integer, np.floating)


class Codes(NamedTuple):
    """A `Quantized` without its arrays."""

    dtype: str
    block: tuple[int, int]
    k: int
    transposed: bool


class Options(NamedTuple):
    """The keywords that are neither arrays nor scales. The first seven are also those of the plain torch operator."""

    out_dtype: Any = None
    accumulate: Any = None
    device: Any = None
    strategy: Any = None
    dtype: Any = None
    deterministic: bool = True
    batch_invariant: bool = False
    conjugate: Any = None
    activation: Any = None
    gate: Any = None
    clamp: Any = None
    triangle: Any = None
    out_block: Any = None
    packed: bool = False
    codes: tuple[Codes | None, ...] = (None, None, None)  # of A, B and D
    epilogue: Any = None
    kernel: Any = None

    @property
    def fused(self) -> bool:
        """Whether a function follows the product."""
        return not (self.activation is None and self.gate is None and self.clamp is None and self.epilogue is None)


DEFAULTS = Options()
_KEYWORDS = frozenset(Options._fields) - {"codes"}


def read(
    a: Any, b: Any, out: Any, keywords: dict[str, Any], constant: Callable[[Any, str], Any]
) -> tuple[Any, Any, Any, dict[str, Any], Options]:
    """The arrays of A, B and D, the further arrays by their names in a call, and the options.

    `keywords` are all but `c`, `bias`, `alpha` and `beta`. `constant` makes an array of a number and a type.
    """
    if a is None or b is None:
        raise RequestError("a and b are arrays, not None")
    further: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    (a, a_codes), (b, b_codes) = _opened("a", a, further), _opened("b", b, further)
    out, d_codes = _opened("d", out, further)
    for name, value in keywords.items():
        if name in _KEYWORDS:
            settings[name] = tuple(value) if isinstance(value, list) else value
        elif name == "inputs":
            value = () if value is None else value
            if not isinstance(value, (tuple, list)) or len(value) > MAX_INPUTS or any(each is None for each in value):
                raise RequestError(f"inputs is a tuple of up to {MAX_INPUTS} arrays and numbers, such as (residual,)")
            for number, each in enumerate(value):
                if isinstance(each, _NUMBERS):
                    each = constant(each, "float64" if _doubles(a, b, keywords) else _number_type(each))
                further[f"x{number}"] = each
        elif name not in _ARRAYS:
            raise RequestError(f"there is no keyword {name!r}; help(gemmforge.matmul) lists them")
        elif value is not None:
            if d_codes and name in ("out_scale", "out_zero_point"):
                raise RequestError(f"a Quantized out has its own scales, which are computed: drop out or {name}")
            further[_ARRAYS[name]] = _array(name, value, constant)
    return a, b, out, further, Options(codes=(a_codes, b_codes, d_codes), **settings)


def require_arrays(given: dict[str, Any]) -> None:
    """Names an argument that is an array of no library."""
    for name, each in given.items():
        if type(each) in (list, tuple) or isinstance(each, (str, complex, *_NUMBERS, np.generic, Quantized)):
            raise RequestError(f"{shown(name)} has to be an array, not a {type(each).__name__}")


def _array(name: str, value: Any, constant: Callable[[Any, str], Any]) -> Any:
    if name == "seed" and isinstance(value, (int, np.integer)):
        return constant((int(value) + (1 << 31)) % (1 << 32) - (1 << 31), "int32")
    if name in ("out_scale", "out_zero_point") and isinstance(value, _NUMBERS):
        return constant(value, "float32" if name == "out_scale" else _number_type(value))
    return value


def _opened(name: str, operand: Any, further: dict[str, Any]) -> tuple[Any, Codes | None]:
    if not isinstance(operand, Quantized):
        return operand, None
    arrays = {"scale": operand.scale, "zero": operand.zero_point, "order": operand.order, "sums": operand.sums}
    arrays["words"] = None if name == "a" else operand.current_words if name == "b" else operand.words
    further.update({f"{name}_{part}": each for part, each in arrays.items() if each is not None})
    return operand.data, Codes(operand.dtype.name, operand.block, operand.k, operand.transposed)


def _doubles(a: Any, b: Any, keywords: dict[str, Any]) -> bool:
    """Whether the epilogue is computed in 64 bits."""
    if keywords.get("kernel") is not None:
        return bool(keywords["kernel"].problem.scale.part == types.F64)
    if keywords.get("accumulate") is not None:
        return types.dtype(keywords["accumulate"]).part == types.F64
    if keywords.get("dtype") is not None:
        return any(each.part == types.F64 for each in types.operand_types(keywords["dtype"]))
    return any(str(getattr(each, "dtype", "")).endswith(("float64", "complex128")) for each in (a, b))


def _number_type(number: Any) -> str:
    return "int32" if isinstance(number, (int, np.integer)) and -(1 << 31) <= number < 1 << 31 else "float32"


def shown(name: str) -> str:
    """An array's name in a call, as its caller knows it."""
    if name[0] == "x":
        return f"inputs[{name[1:]}]"
    keywords = {each: keyword for keyword, each in _ARRAYS.items()} | {"d": "out"}
    return keywords.get(name, name.replace("_", ".").replace("zero", "zero_point"))


def inputs(names: Any) -> list[str]:
    """Those that name the epilogue's inputs, in order."""
    return sorted([name for name in names if name[0] == "x"])
