"""What the sm90 selector has instructions for, and which of its kernels have run on a chip."""

import attrs

from gemmforge.core.problem import Problem
from gemmforge.core.spelling import BASIC, DOUBLE
from gemmforge.core.strategy import Overlap, Strategy
from gemmforge.core.types import BF16, F16, F32, F64, TF32

OPERATIONS = frozenset(
    BASIC
    | DOUBLE
    | {f"{op}.{dtype}" for op in ("sub", "min", "max", "abs") for dtype in ("f32", "i32")}
    | {f"{op}.{dtype}" for op in ("widen", "narrow") for dtype in ("e4m3", "e5m2")}
    | {"sub.f64", "rint.f32", "rsqrt.f32", "narrow.bf16"}
    | {"lanes", "reduce", "stacks", "teams"}
)
_NEWER_FIELDS = ("stream", "atomic", "teams", "walk")


def untried(problem: Problem, strategy: Strategy) -> bool:
    """Whether the kernel has anything that only the emulator has run: all but single, plain products of floats."""
    defaults = attrs.fields_dict(Strategy)
    return (
        not problem.plain
        or problem.a != problem.b
        or not {problem.a, problem.d, problem.c, problem.bias} <= {BF16, F16, TF32, F32, F64, None}
        or any(getattr(strategy, name) != defaults[name].default for name in _NEWER_FIELDS)
        or strategy.overlap not in (Overlap.NONE, Overlap.DEFERRED)
        or strategy.resident > 2
        or "lanes" in strategy.edges
        or (strategy.edges[2] == "predicate" and strategy.atom.startswith("wgmma"))
    )
