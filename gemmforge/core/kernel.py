"""What comes out of each step after the tile IR, and the plugin parts that make it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from gemmforge.core.launch import Entry, Launch
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import Strategy, Wishes
from gemmforge.core.target import Target

if TYPE_CHECKING:
    from gemmforge.core.edges import EdgeStrategy
    from gemmforge.core.ir import Fragment, Program
    from gemmforge.core.state import State
    from gemmforge.core.walk import Tile


@attrs.frozen
class Function:
    """One device function on its way from the selector through the allocator to the assembler."""

    launch: Launch
    code: Any  # in a form that the target's three parts agree on


@attrs.frozen
class Module:
    assembly: str
    binary: bytes
    resources: Mapping[str, Mapping[str, int]]  # by function: registers, shared memory and the like
    suffixes: tuple[str, str]  # of the assembly's and the binary's file, such as (".s", ".hsaco")


@attrs.frozen
class Kernel:
    problem: Problem
    arch: str
    entries: tuple[Entry, ...]
    module: Module


@attrs.frozen
class SharedRead:
    """What one instruction reads of an operand's tile in shared memory."""

    operand: str
    instruction: str
    addresses: Sequence[int]  # in bytes, for each lane
    width: int  # bytes a lane
    banks: int  # of 4 bytes
    phases: Sequence[Sequence[int]]  # the lanes that are served together


class Assembler(Protocol):
    """It may also have `cautious()`, which gives one that adds full waits and nops, for `gemmforge doctor`; and
    `loop_cycles(module, bound_launch)`, the main loop in a cycle model, which `gemmforge explain` shows. With
    `allocates = True` it says that another process allocates the registers: threads then assemble side by side.
    """

    @property
    def version(self) -> str:
        """Names the toolchain, for cache keys. Raises Unavailable if it is missing."""

    def assemble(self, functions: Sequence[Function]) -> Module:
        """Raises Refusal if the toolchain has to spill or serialize."""

    def check(self, module: Module) -> list[str]:
        """What the checkers find in the final text."""


Selector = Callable[["Program"], Function]
Allocator = Callable[[Function], Function]
Finish = Callable[["State", "Tile", "Fragment"], None]


@attrs.frozen(eq=False)
class Backend:
    """The hooks' answers for one target."""

    target: Target
    strategies: Callable[[Problem, Facts, Wishes], Iterable[Strategy]]
    select: Selector
    allocate: Allocator
    edges: tuple[EdgeStrategy, ...]
    assembler: Assembler
    finish: Finish | None = None  # a caller's own tile IR, between the epilogue and the store
