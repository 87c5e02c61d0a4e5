"""Replaces only gfx950's register allocator, with one that leaves v8 to v11 to a tracer or a debugger."""

import attrs

from gemmforge.core.kernel import Allocator, Function
from gemmforge.core.target import Target
from gemmforge.hookspecs import hookimpl
from gemmforge.machine.allocate import allocate
from gemmforge.machine.liveness import remove_dead_code
from gemmforge.machine.program import Register
from gemmforge.machine.schedule import schedule
from gemmforge_amd_common.isa import VGPR

GEMMFORGE_API = 1

RESERVED = range(8, 12)
_HEADROOM = 24  # VGPRs that the scheduler leaves to fragmentation


@hookimpl
def gemmforge_register_allocator(target: Target) -> Allocator | None:
    return allocate_around if target.name == "gfx950" else None


def allocate_around(function: Function) -> Function:
    """If the rest does not fit, `allocate` raises Refusal and the planner tries its next candidate."""
    code, program = function.code, function.code.program
    remove_dead_code(program)
    schedule(program, VGPR, code.room - len(RESERVED) - _HEADROOM)
    used = allocate(program, [code.budget], suits)
    used[VGPR] = max(used[VGPR], RESERVED.stop)
    return attrs.evolve(function, code=attrs.evolve(code, used=used))


def suits(register: Register, index: int) -> bool:
    return VGPR not in register.files or index >= RESERVED.stop or index + register.size <= RESERVED.start
