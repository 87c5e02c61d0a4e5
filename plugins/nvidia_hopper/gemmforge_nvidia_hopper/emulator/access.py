"""Loads and stores by threads: parameters, global memory, shared memory and its 8×8 matrices."""

import functools
from typing import Any

import numpy as np

from .decode import Scope, instruction, names
from .parse import Address, Name
from .state import Step, Warps
from .values import LANES, POISON_WORD, WARP, Array, Fault, extend, flushed, ones, to_float

_SHAPE = r"(?:\.v([24]))?\.(?:[buf]|s(?!16))(16|32|64)"
_CACHE = r"(?:\.(?:ca|cg|cs|lu|cv|wb|wt|nc|L[12]::(?:evict_\w+|no_allocate|cache_hint|\d+B)))*"
_SHARED = r"\.shared(?:::cta)?"


def _addresses(warps: Warps, address: Address) -> Array:
    return warps.each(address.base) + (address.offset & ones(64))


def _vector(operand: Any, count: str) -> tuple[Any, ...]:
    if len(names(operand)) != int(count or 1):
        raise ValueError(operand)
    return names(operand)


def _cells(warps: Warps, sources: tuple[Any, ...], bits: int) -> Array:
    """The registers of each enabled lane as a row of 16-bit cells."""
    rows = np.empty((len(warps.lanes), len(sources)), f"<u{bits // 8}")
    for column, name in enumerate(sources):
        rows[:, column] = warps.each(name & ones(bits) if isinstance(name, int) else name)
    return rows.view(np.uint16)


@instruction(r"ld\.param\.[bsuf](16|32|64)", writes=True)
def _load_parameter(width: str, result: str, address: Address) -> Step:
    def step(warps: Warps) -> None:
        value = warps.grid.parameters.get(warps.same(address.base) + address.offset)
        if not isinstance(value, bytes) or 8 * len(value) < int(width):
            raise Fault(f"no parameter of {width} bits is at this address")
        warps.registers[result] = int.from_bytes(value, "little") & ones(int(width))

    return step


def _global_addresses(warps: Warps, address: Address, width: int) -> Array:
    addresses = _addresses(warps, address)
    if np.bitwise_or.reduce(addresses) % width:
        raise Fault(f"a global address is not aligned to {width} bytes")
    return addresses


@instruction(rf"ld\.global{_CACHE}{_SHAPE}", writes=True)
def _load_global(count: str, bits: str, operand: Any, address: Address, _policy: str = "") -> Step:
    results, size = _vector(operand, count), int(bits) // 8

    def step(warps: Warps) -> None:
        width = size * len(results)
        data = warps.load_global(_global_addresses(warps, address, width), width)
        warps.assign(results, data.view(f"<u{size}").T)

    return step


@instruction(r"prefetch\.global\.L2")
def _prefetch_line(address: Address) -> Step:
    """Held to the bounds of a load, though the chip may ignore a bad address. It gets no value, so needs no order."""

    def step(warps: Warps) -> None:
        warps.grid.memory.gather(_addresses(warps, address), 1)

    return step


@instruction(rf"st\.global{_CACHE}{_SHAPE}")
def _store_global(count: str, bits: str, address: Address, operand: Any, _policy: str = "") -> Step:
    sources = _vector(operand, count)

    def step(warps: Warps) -> None:
        cells = _cells(warps, sources, int(bits))
        owners = warps.warp_of(warps.lanes) - warps.workgroup.warps.start
        warps.store_global(_global_addresses(warps, address, 2 * cells.shape[1]), cells, int(bits) // 8, owners)

    return step


@instruction(r"red(?:\.relaxed)?(?:\.gpu)?\.global\.(add\.f32|max\.s32)")
def _update_global(kind: str, address: Address, source: Name) -> Step:
    """The addition flushes subnormal inputs and results (PTX ISA, red)."""

    def step(warps: Warps) -> None:
        memory, addresses, values = warps.global_memory(), _global_addresses(warps, address, 4), warps.each(source)
        if warps.grid.poisoned_at and (values == POISON_WORD).any():
            raise Fault(f"adds poison: line {warps.grid.poisoned_at} is the last to use what was never written")
        warps.grid.owners.atomic(addresses, warps.workgroup.number, warps.line)
        while len(addresses):  # lanes that share an address take turns
            places, first = np.unique(addresses, return_index=True)
            old, new = memory.gather(places, 4).view("<u4")[:, 0], values[first].astype("<u4")
            if kind == "max.s32":
                memory.scatter(places, np.maximum(old.view("<i4"), new.view("<i4")))
            else:
                memory.scatter(places, flushed(flushed(to_float(old)) + flushed(to_float(new))))
            addresses, values = np.delete(addresses, first), np.delete(values, first)

    return step


def _locate(warps: Warps, addresses: Array, width: int) -> Array:
    """The row of cells at each shared address."""
    offsets = warps.workgroup.offsets(addresses, width, width).astype(np.intp)
    return (offsets >> 1)[:, None] + np.arange(width // 2)


def _read_shared(warps: Warps, lanes: Array, addresses: Array, width: int) -> Array:
    cells = _locate(warps, addresses, width)
    if not warps.workgroup.shadow.read(warps.warp_of(lanes)[:, None], cells, warps.line):
        warps.grid.poisoned_at = warps.line
    return warps.workgroup.cells[cells]


def _write_shared(warps: Warps, lanes: Array, addresses: Array, data: Array) -> None:
    cells = _locate(warps, addresses, 2 * data.shape[1])
    warps.workgroup.shadow.write(warps.warp_of(lanes)[:, None], cells, warps.line)
    _deposit(warps.workgroup.cells, cells, data)


def _deposit(memory: Array, places: Array, data: Array) -> None:
    memory[places] = data
    if (memory[places] != data).any():
        raise Fault("two lanes race to write different values to the same shared memory")


@instruction(rf"ld(?:\.volatile)?{_SHARED}{_SHAPE}", writes=True)
def _load_shared(count: str, bits: str, operand: Any, address: Address) -> Step:
    results, size = _vector(operand, count), int(bits) // 8

    def step(warps: Warps) -> None:
        cells = _read_shared(warps, warps.lanes, _addresses(warps, address), size * len(results))
        warps.assign(results, cells.view(f"<u{size}").T)

    return step


@instruction(rf"st(?:\.volatile)?{_SHARED}{_SHAPE}")
def _store_shared(count: str, bits: str, address: Address, operand: Any) -> Step:
    sources = _vector(operand, count)
    return lambda warps: _write_shared(
        warps, warps.lanes, _addresses(warps, address), _cells(warps, sources, int(bits))
    )


@instruction(rf"ld(?:\.volatile)?(?:(\.global){_CACHE}|{_SHARED})\.(?:[bu]8|s(8|16))", writes=True)
def _load_narrow(in_global: str, signed: str, result: Any, address: Address) -> Step:
    """A signed number fills a register of 32 bits."""
    results, size = _vector(result, ""), int(signed or 8) // 8

    def step(warps: Warps) -> None:
        if in_global:
            values = warps.load_global(_global_addresses(warps, address, size), size).view(f"<u{size}")
        elif size == 2:
            values = _read_shared(warps, warps.lanes, _addresses(warps, address), size)
        else:
            at = _bytes(warps, address)
            if not warps.workgroup.shadow.read(warps.warp_of(warps.lanes)[:, None], at >> 1, warps.line, at & 1):
                warps.grid.poisoned_at = warps.line
            values = warps.workgroup.cells.view(np.uint8)[at]
        warps.assign(results, (extend(values.astype(np.uint64), 8 * size) & ones(32) if signed else values).T)

    return step


@instruction(rf"st(?:(\.global){_CACHE}|{_SHARED})\.[bsu]8")
def _store_byte(in_global: str, address: Address, operand: Any) -> Step:
    (source,) = names(operand)

    def step(warps: Warps) -> None:
        workgroup, owners = warps.workgroup, warps.warp_of(warps.lanes)
        data = warps.each(source).astype(np.uint8)[:, None]
        if in_global:
            return warps.store_global(_addresses(warps, address), data, 1, owners - workgroup.warps.start)
        at = _bytes(warps, address)
        workgroup.shadow.write(owners[:, None], at >> 1, warps.line, at & 1)
        return _deposit(workgroup.cells.view(np.uint8), at, data)

    return step


def _bytes(warps: Warps, address: Address) -> Array:
    return warps.workgroup.offsets(_addresses(warps, address), 1, 1).astype(np.intp)[:, None]


# Lanes 8i to 8i + 7 give the addresses of the rows of matrix i. Register i of lane l holds columns 2(l % 4) and
# 2(l % 4) + 1 of row l // 4 of that matrix, or of its transpose (PTX ISA, ldmatrix and stmatrix).
_MATRICES = rf"matrix\.sync\.aligned(?:\.m8n8\.x([124])|\.x([124])\.m8n8)(\.trans)?{_SHARED}\.b16"


@functools.cache
def _row_givers(count: int) -> Array:
    return np.flatnonzero(np.arange(LANES) % WARP < 8 * count)


def _rows(warps: Warps, address: Address, count: int) -> tuple[Array, Array]:
    givers = _row_givers(count)[: 8 * count * len(warps.numbers)]
    return warps.lanes[givers], _addresses(warps, address)[givers]


@instruction("ld" + _MATRICES, Scope.WARP, writes=True)
def _load_matrices(count: str, count_first: str, transposed: str, operand: Any, address: Address) -> Step:
    results = _vector(operand, count or count_first)

    def step(warps: Warps) -> None:
        matrices = _read_shared(warps, *_rows(warps, address, len(results)), 16).reshape(-1, len(results), 8, 8)
        by_register = matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        warps.assign(results, np.ascontiguousarray(by_register).reshape(len(results), -1).view(np.uint32))

    return step


@instruction("st" + _MATRICES, Scope.WARP)
def _store_matrices(count: str, count_first: str, transposed: str, address: Address, operand: Any) -> Step:
    sources = _vector(operand, count or count_first)

    def step(warps: Warps) -> None:
        by_register = np.array([warps.each(name) for name in sources], np.uint32).view(np.uint16)
        matrices = by_register.reshape(len(sources), -1, 8, 8).transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        _write_shared(warps, *_rows(warps, address, len(sources)), matrices.reshape(-1, 8))

    return step


@instruction(r"createpolicy\.fractional\.L2::evict_\w+\.b64", writes=True)
def _create_policy(result: str, _fraction: int = 0) -> Step:
    return lambda warps: warps.registers.update({result: 0})
