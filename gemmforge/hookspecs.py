"""The plugin API: ten hooks, each registered on its own.

A plugin is a module named by an entry point in the group `gemmforge`. It may add a chip, or replace or add one part of
a chip that another plugin ships. Import toolchains and drivers inside the functions that need them.

Its attribute `GEMMFORGE_API` is the version of this API that it was written for; 1 if it has none.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from gemmforge.assumption import Assumption
    from gemmforge.core.edges import EdgeStrategy
    from gemmforge.core.ir import Program
    from gemmforge.core.kernel import Allocator, Assembler, Selector, SharedRead
    from gemmforge.core.problem import Facts, Problem
    from gemmforge.core.strategy import Strategy, Wishes
    from gemmforge.core.target import Target
    from gemmforge.device import DeviceFamily

API_VERSION = 1

hookspec = pluggy.HookspecMarker("gemmforge")
hookimpl = pluggy.HookimplMarker("gemmforge")


@hookspec
def gemmforge_targets() -> Iterable[Target] | None:
    """The chips that this plugin adds.

    @hookimpl
    def gemmforge_targets():
        return [attrs.evolve(sibling, name="mychip", aliases=(), units=64)]
    """


@hookspec
def gemmforge_strategies(target: Target, problem: Problem, facts: Facts, wishes: Wishes) -> Iterable[Strategy] | None:
    """Candidates for an entry under `facts`, whatever the problem's shape: the planner ranks them by its cost model.

    The planner writes `wishes` over each candidate, so read them only to derive other fields. For facts that are not
    `ordinary`, offer at least one candidate that serves every call.

    @hookimpl
    def gemmforge_strategies(target):
        if target.name == "mychip":
            return [Strategy(tile=(128, 128, 32), waves=(2, 2), atom=target.atoms[0].name)]
    """


@hookspec(firstresult=True)
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    """A function from a program in the tile IR to instructions on virtual registers. It may raise Refusal.

    @hookimpl
    def gemmforge_instruction_selector(target):
        return select if target.family == "mine" else None
    """


@hookspec(firstresult=True)
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    """A function that schedules a selected function and assigns its registers. It raises Refusal rather than spill.

    @hookimpl(tryfirst=True)
    def gemmforge_register_allocator(target):
        return allocate if target.name == "gfx950" else None
    """


@hookspec
def gemmforge_edge_strategies(target: Target) -> Iterable[EdgeStrategy] | None:
    """Ways to load operands and store results. The remainder driver takes the cheapest that does not refuse.

    @hookimpl
    def gemmforge_edge_strategies(target):
        return [Predication(), Realign()] if target.family == "mine" else None
    """


@hookspec(firstresult=True)
def gemmforge_assembler(target: Target) -> Assembler | None:
    """What adds waits and hazard padding to allocated functions, makes a loadable binary of them, and checks its text.

    @hookimpl
    def gemmforge_assembler(target):
        return MyAssembler(target) if target.family == "mine" else None
    """


@hookspec
def gemmforge_devices() -> Iterable[DeviceFamily] | None:
    """Chips and emulators that can run kernels.

    @hookimpl
    def gemmforge_devices():
        return [DeviceFamily("emulator", names=lambda: ["emulator:mychip"], open=MyEmulator)]
    """


@hookspec(firstresult=True)
def gemmforge_shared_reads(program: Program) -> list[SharedRead] | None:
    """A typical read of each operand from shared memory, whose banks `gemmforge explain` draws. It is optional.

    @hookimpl
    def gemmforge_shared_reads(program):
        if program.target.family == "mine":
            return [SharedRead("a", "load.b128", [16 * lane for lane in range(8)], 16, 32, [range(8)])]
    """


@hookspec
def gemmforge_gaps(target: Target) -> Mapping[str, str] | None:
    """The conformance cases whose strategies the target refuses: parts of their names, each with the reason.

    @hookimpl
    def gemmforge_gaps(target):
        return {"/prefetch=2/": "it has one buffer"} if target.family == "mine" else None
    """


@hookspec
def gemmforge_assumptions(target: Target) -> Iterable[Assumption] | None:
    """What the kernels rely on and no document settles. `gemmforge doctor` tries each on the chip. It is optional.

    @hookimpl
    def gemmforge_assumptions(target):
        if target.family == "mine":
            return [Assumption("unaligned-loads", "a load needs no alignment", r"load\\.b128", aligned=False)]
    """
