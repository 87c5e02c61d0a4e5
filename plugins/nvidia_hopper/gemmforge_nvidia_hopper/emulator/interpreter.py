"""Runs a launch: checks it against the chip's limits, then schedules the warps of one cluster after another."""

import math
import random
import re
from typing import Any

import numpy as np

from gemmforge.core.launch import BoundLaunch, Launch
from gemmforge.emulation import GlobalMemory, at_line
from gemmforge.errors import CheckFailed

from . import access, arithmetic, copies, doubles, halves, synchronization, wgmma  # noqa: F401  (they fill the table)
from .decode import decode
from .parse import Name, parse
from .state import RANK_SHIFT, SHARED_START, Cluster, Grid, Warpgroup, Warps
from .tma import check_tensor_map
from .values import LANE, LANES, WARP, Fault, Value

_MOST_SHARED = 227 * 1024
_REGISTERS = 64 * 1024
_TENSOR_MAP_BYTES = 128
_PARAMETER_PITCH = 1 << 16  # apart, so that an offset past one parameter finds no other
_MOST_STEPS = 5_000_000  # of warps that never wait for another; beyond it they count as looping for ever
_FORMATS = {"i32": "<u4", "i64": "<u8", "pointer": "<u8", "f32": "<f4", "f64": "<f8"}


class Function:
    """One entry of a PTX module, decoded."""

    def __init__(self, text: str, name: str) -> None:
        self._entry = parse(text, name)
        steps = decode(self._entry)
        for index, batch in arithmetic.batches(self._entry.instructions):
            steps[index] = batch
        self._program = [(step, each.line) for step, each in zip(steps, self._entry.instructions, strict=True)]
        self._halves = any(re.match(r"cvt\.rn\.b?f16(x2)?\.f(32|64)", each.opcode) for each in self._entry.instructions)
        self._texts = {each.line: each.text for each in self._entry.instructions}
        self._symbols = {name: (index + 1) * _PARAMETER_PITCH for index, name in enumerate(self._entry.parameters)}

    def launch(self, bound: BoundLaunch, memory: GlobalMemory) -> None:
        launch = bound.launch
        try:
            self._check(bound)
            grid = Grid(memory, self._parameters(bound), launch.overlapped, self._halves)
        except Fault as fault:
            raise CheckFailed(f"cannot launch {launch.function}: {fault}") from None
        chance = random.Random(bound.grid)
        clusters = bound.grid // launch.cluster
        with np.errstate(all="ignore"):
            for number in grid.owners.order(clusters).tolist():
                self._schedule(self._start(grid, number, bound), chance)
        if clash := grid.owners.clash():
            raise at_line(clash[0], self._texts[clash[0]], clash[1])

    def _check(self, bound: BoundLaunch) -> None:
        launch, directives = bound.launch, self._entry.directives
        threads, cluster = launch.threads, launch.cluster
        rules = {
            "whole warps, 1024 threads at most": 0 < threads <= 1024 and threads % WARP == 0,
            "the threads that .reqntid says": math.prod(directives.get("reqntid", [threads])) == threads,
            "no more threads than .maxntid": math.prod(directives.get("maxntid", [threads])) >= threads,
            f"at most {_REGISTERS} registers": self._registers(launch) * threads <= _REGISTERS,
            f"at most {_MOST_SHARED} bytes of shared memory": launch.dynamic_shared_bytes <= _MOST_SHARED,
            "the cluster that .reqnctapercluster says": math.prod(directives.get("reqnctapercluster", [cluster]))
            == cluster,
            "whole clusters of 1 to 8 workgroups": 1 <= cluster <= 8 and bound.grid % cluster == 0,
            "fewer than 2^31 workgroups": 0 <= bound.grid < 2**31,
            f"{len(self._symbols)} arguments": len(bound.values) == len(self._symbols),
        }
        for rule, kept in rules.items():
            if not kept:
                raise Fault(f"it needs {rule}")

    def _registers(self, launch: Launch) -> int:
        """What each thread starts with, if ptxas takes all that it may."""
        (most,) = self._entry.directives.get("maxnreg", [min(_REGISTERS // launch.threads, 256) & -8])
        return -(-most // 8) * 8

    def _parameters(self, bound: BoundLaunch) -> dict[int, Any]:
        parameters: dict[int, Any] = {}
        for (name, address), argument, value in zip(
            self._symbols.items(), bound.launch.arguments, bound.values, strict=True
        ):
            if argument.kind == "tensor_maps":
                size = _TENSOR_MAP_BYTES * len(value)
                for index, tensor in enumerate(value):
                    check_tensor_map(tensor)
                    parameters[address + _TENSOR_MAP_BYTES * index] = tensor
            else:
                parameters[address] = np.array(value).astype(_FORMATS[argument.kind]).tobytes()
                size = len(parameters[address])
                if argument.kind == "i32" and not -(2**31) <= value < 2**32:
                    raise Fault(f"{name}, {value}, does not fit 32 bits")
            if size != self._entry.parameters[name]:
                raise Fault(f"{name} has {self._entry.parameters[name]} bytes, and its argument {size}")
        return parameters

    def _start(self, grid: Grid, number: int, bound: BoundLaunch) -> Cluster:
        launch = bound.launch
        cluster = Cluster(grid, number, launch.cluster, launch.threads, launch.dynamic_shared_bytes)
        for workgroup in cluster.workgroups:
            rank = workgroup.rank
            special: dict[Name, Value] = {
                **self._symbols,  # type: ignore[dict-item]
                **dict.fromkeys(self._entry.shared, rank << RANK_SHIFT | SHARED_START),
                "%ntid.x": launch.threads,
                "%laneid": (LANE % WARP).astype(np.uint64),
                "%ctaid.x": workgroup.number,
                "%nctaid.x": bound.grid,
                "%cluster_ctarank": rank,
                "%clusterid.x": number,
                "%nclusterid.x": bound.grid // launch.cluster,
            }
            for first in range(0, launch.threads, LANES):
                warpgroup = Warpgroup(workgroup, workgroup.warps[first // WARP], self._registers(launch))
                threads = (first + LANE).astype(np.uint64)
                Warps(warpgroup, threads < launch.threads, special | {"%tid.x": threads})
        return cluster

    def _schedule(self, cluster: Cluster, chance: random.Random) -> None:
        """Lets each set of warps run as far ahead of the others as it can, in a seeded random order."""
        running = cluster.running
        while running:
            stuck = True
            for warps in chance.sample(running, len(running)):
                if warps in running and _ready(warps):
                    stuck = False
                    if len(warps.numbers) < 4:
                        _rejoin(warps)
                    self._run(warps)
            if stuck:
                waits = (f"{_who(warps)} at line {warps.line} `{self._texts[warps.line]}`" for warps in running)
                raise CheckFailed("deadlock: " + "; ".join(waits))

    def _run(self, warps: Warps) -> None:
        program = self._program
        try:
            for _ in range(_MOST_STEPS):
                if warps.next == len(program):
                    raise Fault("the kernel does not end with ret")
                step, warps.line = program[warps.next]
                warps.next += 1
                if wait := step(warps):
                    warps.wait = wait
                    return
            raise Fault(f"the warps loop for ever: {_MOST_STEPS} instructions without a wait")
        except (Fault, CheckFailed) as fault:
            raise at_line(warps.line, self._texts.get(warps.line, ""), f"{fault} ({_who(warps)})") from None


def _ready(warps: Warps) -> bool:
    if warps.wait and warps.wait():
        warps.wait = None
    return warps.wait is None


def _rejoin(warps: Warps) -> None:
    for other in warps.cluster.running[:]:
        if other is not warps and other.warpgroup is warps.warpgroup and other.next == warps.next and _ready(other):
            warps.absorb(other)


def _who(warps: Warps) -> str:
    workgroup = warps.workgroup
    numbers = ",".join(str(warp - workgroup.warps.start) for warp in warps.numbers)
    return f"workgroup {workgroup.number}, warps {numbers}"
