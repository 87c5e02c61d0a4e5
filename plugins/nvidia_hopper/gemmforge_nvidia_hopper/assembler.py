"""Selected functions to PTX text, and PTX to a cubin through ptxas, which allocates and schedules."""

import functools
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from gemmforge.core import ir
from gemmforge.core.kernel import Function, Module
from gemmforge.errors import Error, Refusal, Unavailable
from gemmforge.machine import toolchain
from gemmforge_nvidia_hopper.budget import REGISTER_FILE, SPARE_REGISTERS, Threads
from gemmforge_nvidia_hopper.ptx import PREFIXES, Kind

_TYPES = {"i32": "u32", "i64": "u64", "pointer": "u64", "f32": "f32", "f64": "f64"}
_HEADER = ".version 8.4\n.target sm_90a\n.address_size 64\n\n.extern .shared .align 1024 .b8 shared[];\n"


@attrs.frozen
class Code:
    program: ir.Program
    lines: Sequence[Any]
    counts: Mapping[Kind, int]  # of virtual registers
    fragment_registers: int
    register_limit: int = 0  # of every thread at the launch


def allocate(function: Function) -> Function:
    """Sets the budget within which ptxas allocates, and refuses what plainly cannot fit."""
    code, strategy = function.code, function.code.program.strategy
    if not code.program.operands:
        return function
    available = Threads.of(strategy).consumer
    if code.fragment_registers + SPARE_REGISTERS > available:
        raise Refusal(f"its fragments take {code.fragment_registers} of a lane's {available} registers")
    return attrs.evolve(function, code=attrs.evolve(code, register_limit=Threads.of(strategy).launch))


def _roomy(function: Function) -> Function:
    limit = min(REGISTER_FILE // function.launch.threads // 8 * 8, 128)
    return attrs.evolve(function, code=attrs.evolve(function.code, register_limit=limit))


def _text(function: Function) -> str:
    launch, code = function.launch, function.code
    parameters = [
        f"    .param .align 64 .b8 param_{each.name}[{128 * len(each.value)}]"
        if isinstance(each.value, tuple)
        else f"    .param .{_TYPES[each.kind]} param_{each.name}"
        for each in launch.arguments
    ]
    lines = [
        f"// assumes {code.program.facts}",
        f"// {code.program.strategy}",
        f".visible .entry {launch.function}(\n" + ",\n".join(parameters) + "\n)",
        f".reqntid {launch.threads}",
        *[f".maxnreg {code.register_limit}"] * bool(code.register_limit),
        *[f".reqnctapercluster {launch.cluster}"] * (launch.cluster > 1),
        "{",
        *(f"    .reg .{kind} {PREFIXES[kind]}<{count}>;" for kind, count in code.counts.items()),
        *map(str, code.lines),
        "}\n",
    ]
    return "\n".join(lines)


@functools.cache
def _ptxas() -> str:
    """Not nvJitLink: it compiles PTX as relocatable code, in which `setmaxnreg` is ignored and large tiles spill."""
    try:
        from cuda.pathfinder import find_nvidia_binary_utility  # type: ignore[import-untyped]

        found = find_nvidia_binary_utility("ptxas")
    except ImportError:
        found = None
    if found is None:
        raise Unavailable("sm90 needs ptxas: install gemmforge with its extra `cuda`")
    return str(found)


class Assembler:
    allocates = True

    @functools.cached_property
    def version(self) -> str:
        return subprocess.run([_ptxas(), "--version"], capture_output=True, text=True, check=True).stdout.strip()

    def assemble(self, functions: Sequence[Function]) -> Module:
        text = "\n".join([_HEADER, *map(_text, functions)])
        command = [_ptxas(), "-arch=sm_90a", "-v", "gemm.ptx", "-o", "gemm.cubin"]
        binary, log = toolchain.run("gemm.ptx", text, [command], "gemm.cubin")
        if "Insufficient registers" in log:
            raise Refusal("ptxas: one wgmma needs more registers than a lane has")
        if binary is None:
            raise Error(f"ptxas rejected the kernel: {log.strip()}")
        # Left to itself, ptxas may spill a few words of a pass to fit one more workgroup on an SM.
        spilling = re.findall(r"properties for (\w+)\n.* [1-9]\d* bytes spill stores", log)
        if free := {x.launch.function for x in functions if not x.code.register_limit} & {*spilling}:
            return self.assemble([_roomy(x) if x.launch.function in free else x for x in functions])
        # ptxas goes on when it has to undo what makes a kernel fast, and only says so.
        if complaint := re.search(r"Potential Performance Loss: (.*)|([1-9]\d* bytes spill stores)", log):
            raise Refusal(f"ptxas: {complaint[1] or complaint[2]}")
        used = dict(re.findall(r"Compiling entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL))
        resources = {
            launch.function: {"registers": int(used[launch.function]), "shared_bytes": launch.dynamic_shared_bytes}
            for launch in (function.launch for function in functions)
        }
        return Module(text, binary, resources, (".ptx", ".cubin"))

    def check(self, module: Module) -> list[str]:
        return []  # ptxas owns allocation, waits and hazards; the emulator checks the asynchronous protocol
