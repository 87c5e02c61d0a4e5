"""The core's own handling of each kind of type, and of shifted pointers, with no instruction selected."""

import attrs
import numpy as np
import pytest

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.interpreter import interpret
from gemmforge.core.problem import Facts
from gemmforge.runtime import options
from gemmforge.verify import Case, Values, build
from gemmforge.verify.reference import Reference

REGION = 1 << 16


@pytest.mark.parametrize(
    ("dtype", "layout", "conjugate", "edges"),
    [
        ("i4", "rcr", "", "bounds"),
        ("u4", "rcc", "", "realign/realign/bounds"),
        ("u8,i8", "crr", "", "shift-pointer/shift-pointer/bounds"),
        ("e4m3fnuz,e5m2fnuz", "rrr", "", "bounds/shift-pointer/bounds"),
        ("f64", "ccc", "", "shift-pointer/bounds/bounds"),
        ("c64", "crc", "a", "shift-pointer/shift-pointer/bounds"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 3, 5), (67, 37, 21)], ids=str)
def test_the_programs_give_the_reference(dtype, layout, conjugate, edges, shape):
    problem = options.problem(dtype, layout=layout, shape=shape, conjugate=conjugate)
    problem = attrs.evolve(problem, c=problem.d)
    case = Case(problem, shape, values=Values.RANDOM if problem.d.integer else Values.EXACT, alpha=2.0, beta=-3.0)
    arrays = build(case)
    memory = np.full(5 * REGION, 0xFF, np.uint8)
    call = problem.dense_call() | {"alpha": 2.0, "beta": -3.0, "reads_c": 1, "units": 2, "workspace": 4 * REGION}
    for index, (name, array) in enumerate(arrays.items()):
        data = np.ascontiguousarray(array.view if problem.layout[min(index, 2)] == "r" else array.view.T)
        call[name] = index * REGION
        memory[call[name] :][: data.nbytes] = data.view(np.uint8).ravel()

    backend, facts = registry.backend("gfx942"), Facts.of(problem, call)
    strategy = next(iter(planner.rank(backend, problem, facts, options.wishes(f"edges={edges}")))).strategy
    interpret(planner.write(backend, problem, facts, strategy)[1], call, memory)
    got = np.ndarray(shape[:2], problem.d.numpy, memory, call["d"], order="C" if layout[2] == "r" else "F")
    np.testing.assert_array_equal(got, next(Reference(case, arrays).expected()).allowed.low)
