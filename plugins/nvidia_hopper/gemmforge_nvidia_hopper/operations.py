"""What the sm90 selector has instructions for."""

from gemmforge.core.spelling import BASIC, DOUBLE

OPERATIONS = frozenset(
    BASIC
    | DOUBLE
    | {f"{op}.{dtype}" for op in ("sub", "min", "max", "abs") for dtype in ("f32", "i32")}
    | {f"{op}.{dtype}" for op in ("widen", "narrow") for dtype in ("e4m3", "e5m2")}
    | {"sub.f64", "rint.f32", "rsqrt.f32", "narrow.bf16"}
    | {"lanes", "reduce", "stacks", "teams"}
)
