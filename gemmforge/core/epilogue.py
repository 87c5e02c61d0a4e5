"""What follows the product: a function over `gemmforge.math`, recorded as data that keys caches and fills manifests."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, cast

import attrs

from gemmforge import math
from gemmforge.core.formula import RECORDING, Formula, Number, alike
from gemmforge.core.types import DType, dtype
from gemmforge.errors import RequestError

MAX_STEPS = 512  # of one function, which a kernel repeats for each of a lane's results
MAX_INPUTS = 8
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
}


@attrs.frozen
class Input:
    """A tensor that the function reads: input i is `x{i}` in a call.

    It varies `along` these of D's dimensions. A vector is contiguous; a matrix has D's layout, with `ldx{i}`.
    """

    dtype: DType
    along: Literal["", "m", "n", "mn"]


@attrs.frozen
class Step:
    """A formula's node, whose `args` are earlier steps. The leaf `argument` is one of the function's, by number."""

    op: str
    dtype: DType
    args: tuple[int, ...]
    detail: str


@attrs.frozen(cache_hash=True)
class Epilogue:
    """A function of the value alpha · A @ B + beta · C + bias and of `inputs`. Without steps it is that value.

    A `gated` one takes two values. Then B is two matrices of k × n, the second starting `b_gap` bytes after the first;
    so are its scales (`b_scale_gap`, `b_zero_gap`) and the bias (`bias_gap`), whose stride is `bias_spacing` elements.
    """

    steps: tuple[Step, ...] = ()
    inputs: tuple[Input, ...] = ()
    gated: bool = False
    custom: bool = False  # a caller's own tile IR follows it, of which the problem says nothing more

    @classmethod
    def record(
        cls, function: Callable[..., Any], scale: DType, inputs: Sequence[Input] = (), gated: bool = False
    ) -> "Epilogue":
        """Calls the function once, on formulas of the problem's `scale` type."""
        if len(inputs) > MAX_INPUTS:
            raise RequestError(f"an epilogue takes at most {MAX_INPUTS} inputs, not {len(inputs)}")
        arguments = [Formula("argument", (), number, scale) for number in range(1 + gated + len(inputs))]
        recording = RECORDING.set(scale)
        try:
            returned = function(*arguments)
            if not isinstance(returned, Formula | Real):
                raise TypeError(f"it returns a {type(returned).__name__}, not one value")
            result = alike(cast(Number, returned), arguments[0])[0]
        except (TypeError, AttributeError) as error:
            raise RequestError(
                f"the epilogue cannot be recorded: {error}. It is called with {len(arguments)} value(s), and may use "
                "Python's arithmetic, numbers and gemmforge.math; pass it tensors through `inputs`"
            ) from error
        finally:
            RECORDING.reset(recording)
        if result.dtype.integer < scale.integer:
            raise RequestError(
                "the epilogue computes with floats, and the result is i32: set out_dtype to a float type"
            )
        numbers = {node: number for number, node in enumerate(result.nodes())}
        if len(numbers) > MAX_STEPS:
            raise RequestError(f"the epilogue has {len(numbers)} operations; the limit is {MAX_STEPS}")
        steps = (
            Step(
                node.op,
                node.dtype,
                tuple(numbers[arg] for arg in node.args),
                "" if node.detail is None else str(node.detail),
            )
            for node in numbers
        )
        return cls(() if result is arguments[0] else tuple(steps), tuple(inputs), gated)

    def __call__(self, *arguments: Formula) -> Formula:
        nodes: list[Formula] = []
        for step in self.steps:
            read: Any = {"argument": int, "constant": int, "widen": dtype, "narrow": dtype}.get(step.op, str)
            detail, args = read(step.detail) if step.detail else None, tuple(nodes[arg] for arg in step.args)
            nodes.append(
                arguments[detail or 0] if step.op == "argument" else Formula(step.op, args, detail, step.dtype)
            )
        return nodes[-1] if nodes else arguments[0]


def compose(
    activation: str | None = None,
    function: Callable[..., Any] | None = None,
    clamp: Sequence[float | None] | None = None,
    gated: bool = False,
) -> Callable[..., Any]:
    """The function that `matmul`'s keywords stand for: activation, then the caller's own, then clamp.

    A gated product's two values go to the caller's function if there is no activation, and are multiplied otherwise.
    """
    if activation is not None and activation not in ACTIVATIONS:
        raise RequestError(f"unknown activation {activation!r}; the activations are {', '.join(ACTIVATIONS)}")
    if function is not None and not callable(function):
        raise RequestError(f"epilogue is a function over gemmforge.math, not {function!r}")
    if clamp is not None and (not isinstance(clamp, tuple | list) or len(clamp) != 2):
        raise RequestError(f"clamp is a pair (lowest, highest), with None for no limit, not {clamp!r}")

    def epilogue(value: Any, *others: Any) -> Any:
        if activation:
            value = ACTIVATIONS[activation](value)
        if gated and (activation or not function):
            value, others = value * others[0], others[1:]
        if function:
            value = function(value, *others)
        elif others:
            raise RequestError("inputs are for an epilogue function, and there is none")
        return math.clip(value, *clamp) if clamp else value

    return epilogue
