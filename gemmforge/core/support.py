"""Which types a chip multiplies as they are, and what becomes of the others."""

from collections.abc import Callable

from gemmforge.core import planner, types
from gemmforge.core.kernel import Backend
from gemmforge.core.narrow.ways import ways
from gemmforge.core.problem import ALIGNED, Problem, Shape
from gemmforge.core.scaling import implied, promotion
from gemmforge.core.target import Atom
from gemmforge.core.tiling import takes
from gemmforge.errors import Refusal

NAMES = (*(each.name for each in types.TYPES if each != types.E8M0), "mxfp8", "mxfp6", "mxfp4")
LARGE = Shape(4096, 4096, 4096)


def support(backend: Backend, surveyor: Callable[..., planner.Survey] = planner.survey) -> dict[str, str]:
    """For each type that it multiplies: the unit that takes it natively, `matrix` or `vector`; or else its stand-in.

    Where the matrix unit lacks a type, the answer is the planner's, for a large product.
    """
    found = {}
    for name in NAMES:
        dtype, scaling = types.dtype(name), implied(name)
        result, sums = types.defaults(dtype, dtype)
        problem = Problem(dtype, dtype, result, accumulate=sums, layout="rcr", shape=LARGE, scaling=(scaling, scaling))
        own = [
            x
            for x in backend.target.atoms
            if x.types == (dtype, dtype, sums) and ((x.scale_block > 0 and not x.float_scales) or not scaling)
        ]
        if not all(each.vector for each in own):
            found[name] = "matrix"
        elif atom := _planned(backend, problem, surveyor):
            found[name] = "vector" if atom in own else atom.types[0].name
    return found


def _planned(backend: Backend, problem: Problem, surveyor: Callable[..., planner.Survey]) -> Atom | None:
    """The fastest atom wins, unless it pays for promotion or another needs no copy. Those cases are ranked."""
    target = backend.target
    try:
        inner = [way.inner for tier in ways(target, problem.shapeless) for way in tier]
    except Refusal:
        return None
    atoms = [atom for atom in target.atoms if any(takes(atom, each, False) for each in inner)]
    fastest = max(atoms, key=lambda each: each.rate, default=None)
    unrivalled = fastest and any(takes(fastest, each, False) and not promotion(each) for each in inner)
    fed = {atom.types[0] for atom in atoms}
    if len(fed) < 2 or (unrivalled and problem.a not in fed):
        return fastest
    ranking = planner.rank(backend, problem, ALIGNED, surveyor=surveyor)
    return next((target.atom(each.strategy.atom) for each in ranking), None)
