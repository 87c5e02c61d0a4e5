"""A launch packed as the driver wants it, which later calls reuse by patching only what has moved."""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Mapping
from ctypes import c_int, c_uint, c_void_p
from typing import Any, NamedTuple

import numpy as np

from gemmforge.core.expr import Expr
from gemmforge.core.launch import Argument, BoundLaunch, Launch, TensorMap
from gemmforge.device import MOVING, PERIOD
from gemmforge_nvidia_hopper.cuda_driver import call, entry_point, failure

_MAP_BYTES = 128  # the size of a CUtensorMap, and its alignment
_MAP_WORDS = _MAP_BYTES // 8
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType: the unsigned integer of each size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_ZERO = 0, 2, 0
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_FEW_MAPS = 16  # a loop patches so many as soon as numpy does
_FORMATS: dict[str, Any] = {"i32": "i", "i64": "q", "pointer": "Q", "f32": "f", "f64": "d", "tensor_maps": "Q"}


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


class Patch(NamedTuple):
    """A scalar argument, or the bases of all of an argument's tensor maps, that move with one name of MOVING."""

    argument: int
    name: str


class _Whole(NamedTuple):
    """The cell of a scale that is an i32, which a call gives as any number."""

    cell: memoryview
    argument: Argument

    def __setitem__(self, index: int, value: float) -> None:
        self.cell[index] = self.argument.evaluate({str(self.argument.value): value}, {})


@functools.lru_cache(maxsize=4096)
def _drift(value: Expr) -> Mapping[str, int] | None:
    """By how much `value` grows when each address grows by PERIOD; None if that is not a constant."""
    if value.variables.isdisjoint(MOVING):
        return {}
    if value.op == "variable":
        return {value.detail: PERIOD}
    drifts = [drift for drift in map(_drift, value.args) if drift is not None]
    if len(drifts) < len(value.args):
        return None
    if value.op in ("bounded", "argument") or not any(drifts):
        return drifts[0]
    if value.op == "sum":
        pairs = list(zip(drifts, value.detail[1:], strict=True))
        totals = {name: sum(drift.get(name, 0) * each for drift, each in pairs) for name in MOVING}
        return {name: total for name, total in totals.items() if total}
    by = value.args[1].constant if value.op in ("div", "mod") else None
    if by and not any(step % by for step in drifts[0].values()):
        return {name: step // by for name, step in drifts[0].items()} if value.op == "div" else {}
    return None


def patches(launch: Launch) -> list[Patch] | None:
    """What follows the call's addresses and floats; None unless each is one of them plus a constant."""
    found, fixed = [], [launch.grid]
    for index, argument in enumerate(launch.arguments):
        if isinstance(argument.value, str):
            found += [Patch(index, argument.value)] * (argument.value in MOVING)
            continue
        maps = argument.value if isinstance(argument.value, tuple) else ()
        fixed += [size for each in maps for size in (*each.extents, *each.strides, *each.box)]
        drift, *others = [_drift(each.base) for each in maps] or [_drift(argument.value)]
        if drift is None or list(drift.values()) not in ([], [PERIOD]) or any(other != drift for other in others):
            return None
        found += [Patch(index, name) for name in drift]
    return found if all(_drift(value) == {} for value in fixed) else None


def _address(memory: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _encode(where: int, each: TensorMap[int]) -> None:
    encode = entry_point("cuTensorMapEncodeTiled", c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4)
    rank = len(each.extents)
    status = encode(
        where,
        _MAP_TYPES[each.element_bytes],
        rank,
        each.base,
        (ctypes.c_uint64 * rank)(*each.extents),
        (ctypes.c_uint64 * rank)(*each.strides),
        (c_uint * rank)(*each.box),
        (c_uint * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[each.swizzle],
        _PROMOTE_128_BYTES,
        _FILL_ZERO,
    )
    if status:
        raise failure(f"encoding {each}", status)


def _mover(bases: np.ndarray, sums: list[tuple[int, int]]) -> Callable[[tuple[Any, ...]], None]:
    """Sets all the bases in one step, each to a value of MOVING plus a constant."""
    places, constants = np.array(sums, np.int64).T.copy()
    needed, sources = np.unique(places, return_inverse=True)
    addresses, pick = np.zeros(len(needed) + 1, np.int64), operator.itemgetter(*needed.tolist(), needed.item(0))
    pack: Callable[..., None] = struct.Struct(
        f"{len(addresses)}q"
    ).pack_into  # one more, so that `pick` always gives a tuple

    def move(moving: tuple[Any, ...]) -> None:
        pack(addresses, 0, *pick(moving))
        np.add(addresses[sources], constants, bases)

    return move


class PackedLaunch:
    """The driver copies the arguments during each launch, so one block serves every stream and every graph."""

    def __init__(self, context: int, function: int, bound: BoundLaunch) -> None:
        """`context` must be current."""
        launch = bound.launch
        self._context, self._bound, self._lock = context, bound, threading.Lock()
        self._get_context = entry_point("cuCtxGetCurrent", c_void_p)
        self._launch = entry_point("cuLaunchKernelEx", *[c_void_p] * 4, blocks=True)
        self._current = c_void_p()
        self._current_at = ctypes.addressof(self._current)
        self._pack_arguments()

        wanted = [_Attribute(_CLUSTER_DIMENSION, 0, (launch.cluster, 1, 1))] * (launch.cluster > 1)
        wanted += [_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))] * launch.overlapped
        attributes = (_Attribute * len(wanted))(*wanted) if wanted else None
        self._configuration = _Configuration(
            (bound.grid, 1, 1), (launch.threads, 1, 1), launch.dynamic_shared_bytes, None, attributes, len(wanted)
        )
        self._parameters = (ctypes.addressof(self._configuration), function, ctypes.addressof(self._pointers), None)

        self._moving: tuple[Any, ...] = ()  # what the block holds now
        self._patches: list[tuple[Any, int, int]] = []  # a cell, the place in MOVING of its value, a constant
        self._move_maps: Callable[[tuple[Any, ...]], None] | None = None

    def _pack_arguments(self) -> None:
        arguments, values = self._bound.launch.arguments, self._bound.values
        sizes = [len(value) * _MAP_BYTES if isinstance(value, tuple) else 8 for value in values]
        block = bytearray(sum(sizes) + _MAP_BYTES)
        start = _address(block)
        offset = -start % _MAP_BYTES
        count = sum(len(value) for value in values if isinstance(value, tuple))
        self._maps = np.frombuffer(block, np.int64, count * _MAP_WORDS, offset).reshape(count, _MAP_WORDS)
        self._pointers, self._cells = (c_void_p * len(sizes))(), {}
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):  # maps first, so that they are aligned
            self._pointers[index] = start + offset
            self._cells[index] = memoryview(block)[offset : offset + sizes[index]].cast(_FORMATS[arguments[index].kind])
            if isinstance(values[index], tuple):
                for number, each in enumerate(values[index]):
                    _encode(start + offset + number * _MAP_BYTES, each)
            else:
                self._cells[index][0] = values[index]
            offset += sizes[index]

    def follow(self, moves: list[Patch], first: Mapping[str, Any]) -> bool:
        """Makes `run` take the values of MOVING, if it can. `first` is the call that was packed.

        A call to the driver for each tensor map would cost more than the launch, so the address is written in place.
        Maps are opaque, and so this holds only where the driver's own replacement is seen to do exactly that.
        """
        replace = entry_point("cuTensorMapReplaceAddress", c_void_p, c_void_p)
        maps: dict[int, tuple[int, int]] = {}  # by their number in the block: a place in MOVING, and a constant
        for index, name in moves:
            cell, value, argument = self._cells[index], self._bound.values[index], self._bound.launch.arguments[index]
            place = MOVING.index(name)
            if isinstance(argument.value, str):
                self._patches.append((_Whole(cell, argument) if argument.kind == "i32" else cell, place, 0))
            elif isinstance(value, tuple):
                numbered = enumerate(value, (_address(cell) - self._maps.ctypes.data) // _MAP_BYTES)
                maps |= {number: (place, each.base - first[name]) for number, each in numbered}
            else:
                self._patches.append((cell, place, value - first[name]))
        for number, (place, constant) in maps.items():
            words = self._maps[number]
            wanted = [first[MOVING[place]] + constant + PERIOD, *words[1:].tolist()]
            if replace(words.ctypes.data, wanted[0]) or words.tolist() != wanted:
                return False
        if len(maps) > _FEW_MAPS and len(maps) == len(self._maps):
            self._move_maps = _mover(self._maps[:, 0], [maps[number] for number in sorted(maps)])
        else:
            self._patches += [(self._maps[number].data, *each) for number, each in maps.items()]
        return True

    def run(self, moving: tuple[Any, ...], stream: int) -> None:
        with self._lock:
            self._get_context(self._current_at)
            foreign = self._current.value != self._context
            if foreign:
                call("cuCtxPushCurrent", self._context)
            try:
                if moving != self._moving:
                    self._moving = ()
                    for cell, place, constant in self._patches:
                        cell[0] = moving[place] + constant
                    if self._move_maps:
                        self._move_maps(moving)
                    self._moving = moving
                self._configuration.stream = stream
                status = self._launch(*self._parameters)
            finally:
                if foreign:
                    call("cuCtxPopCurrent")
        if status:
            raise failure(f"launching {self._bound.launch.function}", status)
