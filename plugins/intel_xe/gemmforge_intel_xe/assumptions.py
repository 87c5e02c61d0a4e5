"""What Xe's kernels rely on, and Intel's documents, compiler and libraries leave open or disagree about."""

from collections.abc import Iterator

import attrs

from gemmforge.assumption import SMALL, Assumption
from gemmforge.core.epilogue import Epilogue, compose
from gemmforge.core.problem import Problem
from gemmforge.core.scaling import Scaling
from gemmforge.core.target import Target
from gemmforge.core.types import BF16, F32, U4, U8

_BLOCKS = "routes=registers,edges=block2d"


def assumptions(target: Target) -> Iterator[Assumption]:
    yield Assumption(
        "barriers", "a barrier works with byte 9 of its header as we set it", r"sync\.bar", "routes=staged"
    )
    yield Assumption(
        "unaligned-gathers", "gathers from the dword before give unaligned rows", "", "edges=masks", aligned=False
    )
    yield Assumption(
        "launch-order",
        "what one launch stores, the next sees, with the fence that ends a thread",
        "_prepare",
        "edges=realign/realign/auto",
        aligned=False,
    )
    yield Assumption(
        "large-file", "a thread with 256 registers ends from the last one", r"r255\b.*EOT", problem=Problem()
    )
    yield Assumption("warming", "a load without a destination does not fault", strategy="warm=yes")
    yield Assumption(
        "math",
        "exp and inv are as accurate as the built-in epilogues need",
        r"math\.exp",
        problem=attrs.evolve(SMALL, d=F32, epilogue=Epilogue.record(compose("silu"), F32)),
    )
    yield Assumption(
        "mixed-mode",
        "a mul rounds to nearest even as it writes either half of a dword of bf",
        r"mul .*\.1<2>:bf",
        "scales=plain/operand/plain",
        attrs.evolve(SMALL, b=U4, scaling=(None, Scaling((1, 32), BF16, U8))),
        values="random",
    )
    if target.details.wide:
        yield Assumption(
            "surfaces", "a 2D surface's pitch is less one, needs only 16 bytes, and clips its blocks", strategy=_BLOCKS
        )
        yield Assumption(
            "vnni", "VNNI loads pack k as DPAS reads it", strategy=_BLOCKS, problem=attrs.evolve(SMALL, layout="rrr")
        )
        yield Assumption(
            "prefetches", "2D prefetches are clipped, and free their payloads", strategy=f"{_BLOCKS},lookahead=2/8"
        )
    else:
        yield Assumption("chains", "an Atomic chain needs no dummy DPAS before it", "Atomic", "atom=dpas_bf16")
        yield Assumption("fused-threads", "the even thread holds the first half of a DPASW's operand", "dpasw")
