"""Epilogue functions, recorded and spelled in the basic operations, against the same functions on arrays."""

import operator

import ml_dtypes
import numpy as np
import pytest

from gemmforge import math
from gemmforge.core.arrays import compute
from gemmforge.core.epilogue import ACTIVATIONS, MAX_STEPS, Epilogue, compose
from gemmforge.core.formula import Formula
from gemmforge.core.spelling import BASIC, DOUBLE, spell
from gemmforge.core.types import F32, F64, I32
from gemmforge.errors import Refusal, RequestError

SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0, 9, 1801), [0.5, 1.5, 2.5, 2**23 + 1]])
VALUES = np.concatenate([SIZES, -SIZES, [np.nan]]).astype(np.float32)
FUNCTIONS = {name: getattr(math, name) for name in ("exp", "exp2", "sqrt", "rsqrt", "tanh", "erf", "rint", "sigmoid")}
FUNCTIONS |= ACTIVATIONS | {
    "log": math.log,
    "clip": lambda x: math.clip(x, -1, 2.5),
    "extremes": lambda x: math.maximum(1.0, x) + math.minimum(x, -x),
    "arithmetic": lambda x: (3 - x) / (abs(x) + 1) + math.tanh(x) ** 3,
    "conditions": lambda x: math.where((x > 1) & (x <= 4) | (x == 0), 1.0, x) * ~(x < -2) * (x != 5),
}


def recorded(function, values, dtype=F32):
    return compute(Epilogue.record(function, dtype)(Formula("accumulator", dtype=dtype)), lambda _: values)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_recording_computes_what_its_function_does(name):
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](VALUES.astype(np.float64)).astype(np.float32)
    absolute = {"gelu": 4e-7, "arithmetic": 1e-6}.get(name, 1e-37)
    np.testing.assert_allclose(recorded(FUNCTIONS[name], VALUES), expected, 1e-5, absolute)


@pytest.mark.parametrize(("name", "least"), [("relu", 0), ("gelu", 0), ("gelu_tanh", np.nan), ("silu", np.nan)])
def test_activations_of_infinities_are_the_same_on_arrays(name, least):
    ends = np.float32([-np.inf, np.inf])
    with np.errstate(all="ignore"):
        for found in (ACTIVATIONS[name](ends), recorded(ACTIVATIONS[name], ends)):
            np.testing.assert_allclose(found, [least, np.inf], atol=1e-37)


@pytest.mark.parametrize("number", [np.uint8(3), np.int8(-128), np.float16(3), ml_dtypes.bfloat16(3), np.True_])
def test_a_numpy_scalar_counts_as_its_value(number):
    values = np.array([1.0, 3.0, -128.0])
    for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.eq, operator.ne):
        found = recorded(lambda x, op=op: op(x, number), values, F64)
        np.testing.assert_allclose(found, op(values, float(number)), 1e-15)


def test_equality_with_an_array_is_refused_and_not_false():
    with pytest.raises(RequestError, match="pass it tensors through `inputs`"):
        Epilogue.record(lambda x: x * (x == np.ones(3)), F32)


def test_the_activations_are_torchs():
    torch = pytest.importorskip("torch")
    x, layers = torch.linspace(-9, 9, 181, dtype=torch.float64), torch.nn.functional
    theirs = [layers.relu(x), layers.gelu(x), layers.gelu(x, approximate="tanh"), layers.silu(x)]
    for ours, expected in zip(ACTIVATIONS.values(), theirs, strict=True):
        np.testing.assert_allclose(ours(x.numpy()), expected, atol=1e-14)


def test_integers_stay_integers():
    values = np.array([-(2**31) + 1, -1, 0, 2**24 + 1, 2**31 - 1], np.int32)
    function = compose("relu", lambda x: abs(x - 1), (None, 2**30 + 1))
    assert recorded(function, values, I32).tolist() == [1, 1, 1, 2**24, 2**30 + 1]


@pytest.mark.parametrize("bound", [1e8, 1e8 + 0.5, -1e8 - 0.5, 5.99999999, 2.0**31, -(2.0**31), -(2.0**31) - 1, np.nan])
def test_integers_are_compared_with_a_float_exactly(bound):
    values = np.array([-(2**31), -(10**8) - 1, -(10**8), 5, 6, 10**8 - 1, 10**8, 10**8 + 1, 2**31 - 1], np.int32)
    for op in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        assert (recorded(lambda x, op=op: op(x, bound), values, I32) == op(values, bound)).all(), op


def test_doubles_keep_their_constants():
    assert recorded(lambda x: math.maximum(x * 0.1 - 0.7, 1e-300), np.array([1.0, 70.0]), F64).tolist() == [
        1e-300,
        70 * 0.1 - 0.7,
    ]


def test_an_operation_that_cannot_be_spelled_is_refused_by_name():
    with pytest.raises(Refusal, match="toy cannot compute exp2 in f64"):
        spell(math.silu(Formula("accumulator", dtype=F64)), BASIC | DOUBLE, "toy")


@pytest.mark.parametrize(
    ("function", "dtype", "cause"),
    [
        (lambda x: x if x > 0 else 0, F32, "gemmforge.math.where"),
        (lambda x: 1 if x == 0 else x, F32, "gemmforge.math.where"),
        (lambda x: np.exp(x), F32, "gemmforge.math"),
        (lambda x: x + np.ones(3), F32, "through `inputs`"),
        (lambda x: x & 1, F32, "and takes integers"),
        (lambda x, y: x + y, F32, "called with 1 value"),
        (lambda x: (x, x), F32, "returns a tuple"),
        (lambda x: sum(x * each for each in range(MAX_STEPS)), F32, "the limit is"),
        (math.gelu, I32, "set out_dtype to a float type"),
        (lambda x: x + 2**40, I32, "does not fit an i32"),
    ],
)
def test_a_function_that_cannot_be_recorded_says_why(function, dtype, cause):
    with pytest.raises(RequestError, match=cause):
        Epilogue.record(function, dtype)
