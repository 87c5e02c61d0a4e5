"""Which types a chip multiplies as they are, and what becomes of the others."""

from gemmforge.core import types
from gemmforge.core.narrow.ways import ways
from gemmforge.core.problem import Problem
from gemmforge.core.scaling import implied
from gemmforge.core.target import Atom, Target
from gemmforge.core.tiling import takes
from gemmforge.errors import Refusal

NAMES = (*(each.name for each in types.TYPES if each != types.E8M0), "mxfp8", "mxfp6", "mxfp4")


def support(target: Target) -> dict[str, str]:
    """For each type that it multiplies: the unit that takes it natively, `matrix` or `vector`; or else its stand-in."""
    found = {}
    for name in NAMES:
        dtype, scaling = types.dtype(name), implied(name)
        result, sums = types.defaults(dtype, dtype)
        problem = Problem(dtype, dtype, result, accumulate=sums, scaling=(scaling, scaling))
        own = [
            x
            for x in target.atoms
            if x.types == (dtype, dtype, sums) and ((x.scale_block > 0 and not x.float_scales) or not scaling)
        ]
        if own:
            found[name] = "vector" if all(each.vector for each in own) else "matrix"
        elif atoms := _converting(target, problem):
            found[name] = max(atoms, key=lambda each: each.rate).types[0].name
    return found


def _converting(target: Target, problem: Problem) -> list[Atom]:
    try:
        inner = [way.inner for tier in ways(target, problem) for way in tier]
    except Refusal:
        return []
    return [atom for atom in target.atoms if any(takes(atom, each, False) for each in inner)]
