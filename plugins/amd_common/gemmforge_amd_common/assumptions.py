"""What AMD's kernels rely on, and its guides leave open or disagree about with LLVM."""

from collections.abc import Iterator

import attrs

from gemmforge.assumption import SMALL, Assumption
from gemmforge.core.problem import VECTOR, Problem
from gemmforge.core.scaling import MX_SCALING
from gemmforge.core.target import Target
from gemmforge.core.types import E2M1, E4M3, F32
from gemmforge_amd_common.context import direct_load

_STAGED = "routes=staged,edges=bounds"
_EXPANDED = "scales=plain/operand/plain,tile=32x256x128"  # with a row for each code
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
    if target.details.converts:
        for name, statement, codes, values in (
            ("scaled-conversions", "each fp8 code is widened exactly, and takes its own row's scale", E4M3, "codes-b"),
            ("nan-scales", "an e8m0 of 255 turns every fp4 code into NaN, and no other row's", E2M1, "poisoned"),
        ):
            problem = attrs.evolve(SMALL, b=codes, d=F32, scaling=(None, MX_SCALING))
            yield Assumption(name, statement, "v_cvt_scale", _EXPANDED, problem, values=values)
    if any(copy.fetched for copy in target.copies):
        statement = "a transposing read trades elements between lanes as Triton's addresses imply"
        yield Assumption("transposing-reads", statement, r"ds_\w+_tr", problem=attrs.evolve(SMALL, layout="crr"))
