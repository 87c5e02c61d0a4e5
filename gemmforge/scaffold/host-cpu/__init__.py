"""gemmforge's plugin for mychip: the host CPU, through C."""

from collections.abc import Iterable

from gemmforge.core.edges import EdgeStrategy
from gemmforge.core.kernel import Allocator, Assembler, Selector
from gemmforge.core.problem import Problem
from gemmforge.core.strategy import Strategy
from gemmforge.core.target import Target
from gemmforge.device import DeviceFamily
from gemmforge.hookspecs import hookimpl

from .assembler import Compiler
from .device import Cpu
from .edges import Guards
from .selector import select
from .target import TARGET, strategies

GEMMFORGE_API = 0


@hookimpl
def gemmforge_targets() -> Iterable[Target]:
    return [TARGET]


@hookimpl
def gemmforge_strategies(target: Target, problem: Problem) -> Iterable[Strategy] | None:
    return strategies(target, problem) if target.family == TARGET.family else None


@hookimpl
def gemmforge_instruction_selector(target: Target) -> Selector | None:
    return select if target.family == TARGET.family else None


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    """The C compiler allocates. A plugin that writes assembly composes the passes of `gemmforge.machine` here."""
    return (lambda function: function) if target.family == TARGET.family else None


@hookimpl
def gemmforge_edge_strategies(target: Target) -> Iterable[EdgeStrategy] | None:
    return [Guards()] if target.family == TARGET.family else None


@hookimpl
def gemmforge_assembler(target: Target) -> Assembler | None:
    return Compiler() if target.family == TARGET.family else None


@hookimpl
def gemmforge_devices() -> Iterable[DeviceFamily]:
    return [DeviceFamily(TARGET.name, lambda: [f"{TARGET.name}:0"], Cpu)]
