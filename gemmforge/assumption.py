"""What a plugin's kernels rely on and no document settles, as a product that goes wrong if it does not hold."""

import attrs

from gemmforge.core.problem import Problem, Shape

SMALL = Problem(shape=Shape(208, 176, 336))


@attrs.frozen
class Assumption:
    """The product is ragged along m, n and k, and spans a few tiles. Its padding holds NaN."""

    name: str
    statement: str
    uses: str = ""  # a regular expression: the kernel's assembly must hold it, or the product would prove nothing
    strategy: str = ""  # fields to fix, as text
    problem: Problem = SMALL  # its shape steers the tile
    aligned: bool = True
    placement: str = ""  # of each matrix, as in `verify.Placement`; by default as badly as `aligned` allows
    values: str = "exact"  # as in `verify.Values`
    relied_on: bool = True  # otherwise the report only records the answer
