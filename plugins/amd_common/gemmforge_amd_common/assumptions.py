"""What AMD's kernels rely on, and its guides leave open or disagree about with LLVM."""

from collections.abc import Iterator

import attrs

from gemmforge.assumption import SMALL, Assumption
from gemmforge.core.problem import VECTOR, Problem
from gemmforge.core.target import Target
from gemmforge.core.types import F32
from gemmforge_amd_common.context import direct_load

_STAGED = "routes=staged,edges=bounds"
_LOAD = r"buffer_load_(dwordx4|b128)"


def assumptions(target: Target) -> Iterator[Assumption]:
    yield Assumption("range-check", "the descriptor's range check drops the lanes past an edge", _LOAD, _STAGED)
    yield Assumption(
        "unaligned-loads",
        "a 16-byte load from a 2-byte boundary gives the addressed bytes",
        _LOAD,
        _STAGED,
        SMALL,
        False,
    )
    yield Assumption(
        "store-data",
        "the nops after a 16-byte store keep its data until it is read",
        r"buffer_store_(dwordx4|b128)",
        problem=attrs.evolve(SMALL, d=F32),
    )
    yield Assumption(
        "launch-order",
        "what one launch stores, every die sees in the next",
        "_prepare",
        "edges=realign/realign/auto",
        aligned=False,
    )
    yield Assumption("large-tile", "the last registers and the end of LDS are there", problem=Problem())
    if direct_load(target, VECTOR):
        statement = "a load into LDS lands at M0, the instruction's offset and the lane's place"
        yield Assumption("loads-into-lds", statement, r"buffer_load_.* lds", "routes=direct")
    if any(copy.fetched for copy in target.copies):
        statement = "a transposing read trades elements between lanes as Triton's addresses imply"
        yield Assumption("transposing-reads", statement, r"ds_\w+_tr", problem=attrs.evolve(SMALL, layout="crr"))
