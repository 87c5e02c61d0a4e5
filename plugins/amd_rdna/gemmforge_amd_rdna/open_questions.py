"""What only gfx1250's kernels rely on: its guide lacks some encodings, and its compilers disagree about hazards."""

import attrs

from gemmforge.assumption import SMALL, Assumption
from gemmforge.core.problem import Problem
from gemmforge.core.types import I8, I32

_TENSOR = "tensor_load_to_lds"
GFX1250 = (
    Assumption("tensor-loads", "a tensor load pads its rows as encoded, and fills zeros past the edges", _TENSOR),
    Assumption(
        "unaligned-tensors", "a tensor may start on any element", _TENSOR, "edges=tensor/tensor/auto", SMALL, False
    ),
    Assumption("prefetches", "a prefetch near an operand's end does not fault", "global_prefetch", "lookahead=0/5"),
    Assumption("register-banks", "s_set_vgpr_msb holds for every kind of instruction", "vgpr_msb", problem=Problem()),
    Assumption(
        "wmma-spacing",
        "LLVM 22's distances after the longest WMMAs are enough",
        "v_wmma_i32",
        problem=attrs.evolve(SMALL, a=I8, b=I8, d=I32, accumulate=I32),
    ),
)
