"""The call that stands for a problem where there are no arrays."""

from gemmforge.core.problem import Problem
from gemmforge.runtime import parts


def extents(problem: Problem, name: str) -> tuple[int, int]:
    """Of an array beside A, B, C and D, the contiguous one last."""
    (m, n, k), operand = problem.shape, name[0]
    if name[2:] in ("scale", "zero"):
        scaling = (*problem.scaling, problem.output.scaling)["abd".index(operand)]
        assert scaling
        rows, columns = scaling.extents(*{"a": (m, k), "b": (n, k), "d": (m, n)}[operand])
        return (rows, columns) if scaling.layout == "r" else (columns, rows)
    if name == "b_words":
        return -(-k // 128), n
    along = problem.epilogue.inputs[int(name[1:])].along if operand == "x" else {"bias": "n"}.get(name, "")
    if along == "mn":
        return (m, n) if problem.layout[2] == "r" else (n, m)
    return 1, {"m": m, "n": n, "": 1}[along]


def dense_call(problem: Problem) -> dict[str, int]:
    """`Problem.dense_call`, with all that a launch plan may read. The further arrays are shared by a batch."""
    call = dict.fromkeys(parts.integers(problem), 0) | problem.dense_call()
    further = (name for name, part in parts.parts(problem).items() if part.pitched and name not in ("a", "b", "c", "d"))
    return call | {f"ld{name}": extents(problem, name)[1] for name in further}
