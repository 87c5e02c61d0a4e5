"""Records a call's epilogue: anew each time, unless all that the function can read is seen to be as it was."""

import dis
import functools
import math
import numbers
import types
from typing import Any

import gemmforge
import gemmforge.math
from gemmforge.core.epilogue import Epilogue, Input, compose
from gemmforge.core.types import DType
from gemmforge.errors import RequestError
from gemmforge.runtime.request import Options

_MOST_RECORDINGS = 1024
_DEEPEST = 6  # functions that call functions
_LITERALS = frozenset({int, float, bool, str, type(None)})
_PURE = frozenset(map(id, (gemmforge, gemmforge.math, math, abs, float, int, len, range, sum, zip, enumerate)))
_IMPURE = frozenset({"IMPORT_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "LOAD_NAME"})
_NONE = Epilogue()
_recordings: dict[Any, Epilogue] = {}


def recorded(options: Options, scale: DType, inputs: int) -> Epilogue:
    """Its inputs are placeholders."""
    if not inputs and not options.fused:
        return _NONE
    try:
        key = _state((options.activation, options.epilogue, options.clamp), _DEEPEST), bool(options.gate), scale, inputs
    except (LookupError, ValueError):
        return _record(options, scale, inputs)
    if (found := _recordings.get(key)) is None:
        if len(_recordings) >= _MOST_RECORDINGS:
            _recordings.clear()
        found = _recordings[key] = _record(options, scale, inputs)
    return found


def _record(options: Options, scale: DType, inputs: int) -> Epilogue:
    if not isinstance(options.activation, str | None):
        raise RequestError(f"activation is a name, not {options.activation!r}; pass a function as epilogue")
    function = compose(options.activation, options.epilogue, options.clamp, bool(options.gate))
    limits = [each for each in options.clamp or () if each is not None]
    if not all(isinstance(each, numbers.Real) and each == each for each in limits) or limits != sorted(limits):
        raise RequestError(f"clamp is two numbers, the lowest first, or None for no limit; not {options.clamp!r}")
    return Epilogue.record(function, scale, [Input(scale, "")] * inputs, bool(options.gate))


def _fixed(value: Any) -> bool:
    return id(value) in _PURE or (type(value) is types.FunctionType and value.__globals__ is vars(gemmforge.math))


def self_contained(function: Any) -> bool:
    """Whether its code alone says what it does."""
    try:
        return _fixed(function) or (type(function) is types.FunctionType and all(map(_fixed, _state(function, 1)[1:])))
    except (LookupError, ValueError, TypeError):
        return False


def _state(value: Any, depth: int) -> Any:
    """Equal only for values that act alike. Raises LookupError for one that could change unseen, such as an object."""
    kind = type(value)
    if kind in _LITERALS:
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if kind is Epilogue or _fixed(value):
        return value
    if depth and kind is tuple:
        return tuple([_state(each, depth - 1) for each in value])
    if depth and kind is functools.partial and not vars(value):
        return kind, _state((value.func, value.args, *value.keywords.items()), depth)
    if not depth or kind is not types.FunctionType or vars(value):
        raise LookupError
    space = value.__globals__
    read = [space[name] if name in space else value.__builtins__[name] for name in _globals(value.__code__)]
    read += [cell.cell_contents for cell in value.__closure__ or ()]
    read += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()]
    return value.__code__, *[_state(each, depth - 1) for each in read]


@functools.lru_cache(maxsize=_MOST_RECORDINGS)
def _globals(code: types.CodeType) -> tuple[str, ...]:
    instructions = list(dis.get_instructions(code))
    if any(each.opname in _IMPURE for each in instructions):
        raise LookupError
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _globals(each))
    return (*{each.argval: None for each in instructions if each.opname == "LOAD_GLOBAL"}, *inner)
