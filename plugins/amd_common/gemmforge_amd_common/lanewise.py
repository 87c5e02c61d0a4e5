"""Selects the lane operations."""

from __future__ import annotations

from collections.abc import Sequence

from gemmforge.core import ir, lanes
from gemmforge.core.expr import Expr, Level
from gemmforge.core.formula import Formula
from gemmforge.machine.program import Instruction, Register
from gemmforge_amd_common.code import Source, is_vector
from gemmforge_amd_common.context import Context
from gemmforge_amd_common.isa import LDS_OFFSETS, MOVE, VGPR
from gemmforge_amd_common.numbers import Numbers, variables
from gemmforge_amd_common.reach import LOADS, STORES, guarded, pointer

OPERATIONS = (lanes.Let, lanes.Index, lanes.Fetch, lanes.Put, lanes.Atomic, lanes.Exchange, lanes.Meet)

_SCRATCH = "scratch"  # the series of its reads and writes
_ATOMICS = {"add": "global_atomic_add_f32", "max": "global_atomic_smax"}
_XOR_SHIFT, _KEEP_LANE = 10, 0x1F  # of ds_swizzle_b32's offset (CDNA 4 ISA, 12.12)


class Lanewise:
    """Scratch memory starts at `start` in LDS."""

    def __init__(self, context: Context, start: int) -> None:
        self.context, self.code, self.integers, self.start = context, context.code, context.integers, start
        self.variables = variables(context)
        self.memory = self.code.program.token()  # keeps loads on their side of stores
        self.stores = False  # whether the program has lanes write global memory

    def survey(self, body: ir.Block) -> None:
        writes = (op for op in ir.walk(body) if isinstance(op, lanes.Put | lanes.Atomic))
        self.stores = any(getattr(op, "space", "global") == "global" for op in writes)

    def select(self, op: ir.Op) -> None:
        code, numbers = self.code, Numbers(self.context)
        match op:
            case lanes.Let():
                self._let(op.name, numbers.one(op.value))
            case lanes.Index():
                self._index(op.variable, numbers.one(op.value))
            case lanes.Fetch() if self._is_scalar(op):
                self._fetch_scalar(op)
            case lanes.Fetch():
                self._fetch(op)
            case lanes.Put():
                words = [numbers.one(word) for word in op.words[: -(-op.size // 4)]]
                self._put(op, code.copy(code.vgpr(len(words)), words) if words[1:] else code.in_vgpr(words[0]))
            case lanes.Atomic():
                value, (address, field) = code.in_vgpr(numbers.one(op.value)), pointer(self.context, op.address)
                modifiers = f"{field} {code.dialect.device_scope}".strip()
                self._access(op.guard, _ATOMICS[op.kind], address, value, "off", modifiers=modifiers)
            case lanes.Exchange():
                value, pattern = code.in_vgpr(numbers.one(op.value)), op.mask << _XOR_SHIFT | _KEEP_LANE
                code.emit("ds_swizzle_b32", result := code.vgpr(), value, modifiers=f"offset:{pattern}")
                self._bind([op.name], result)
            case lanes.Meet():
                code.emit("s_barrier", writes=[self.memory]).awaits = [(_SCRATCH, 0)]

    def _let(self, name: Formula, value: Source) -> None:
        if name.detail not in self.variables:
            self.variables[name.detail] = self.code.vgpr(name.dtype.size // 4)
        home = self.variables[name.detail]
        sources: list[Source] = [value] if isinstance(value, int) else list(value)
        for word, source in zip(home, sources, strict=True):
            if home.files == (VGPR,):
                self.code.emit("v_mov_b32", word, source)
            else:
                self.code.emit(MOVE, word, self.code.in_vgpr(source))

    def _bind(self, names: Sequence[Formula], data: Register) -> None:
        """New variables live where their values arrive, so that nothing waits for those until it needs them."""
        for name, word in zip(names, data, strict=True):
            if self.variables.setdefault(name.detail, word) is not word:
                self._let(name, word)

    def _index(self, variable: Expr, value: Source) -> None:
        code, per_lane = self.code, variable.level == Level.LANE
        if variable.op == "const":
            return
        if is_vector(value) and not per_lane:
            value = code.scalar("v_readfirstlane_b32", value)
        if variable.detail not in self.integers.variables:
            self.integers.variables[variable.detail] = code.vgpr() if per_lane else code.sgpr()
        code.copy(self.integers.variables[variable.detail], [value])
        self.integers.forget(variable.variables)

    def _is_scalar(self, op: lanes.Fetch) -> bool:
        """The scalar cache is quick and waits behind no copy, but it does not see the stores of its own launch."""
        uniform = op.space == "global" and op.address.level < Level.LANE and op.guard.constant == 1 and op.size >= 4
        return uniform and not self.stores

    def _fetch_scalar(self, op: lanes.Fetch) -> None:
        code, count = self.code, len(op.words)
        address = code.copy(code.sgpr(2), self.integers.words(op.address, 2))
        code.emit("s_load_dword" + f"x{count}" * (count > 1), data := code.sgpr(count), address, 0)
        self._bind(op.words, code.copy(code.vgpr(count), list(data)))

    def _fetch(self, op: lanes.Fetch) -> None:
        code, data = self.code, self.code.vgpr(len(op.words))
        operands: list[Register | str]
        if op.space == "global":
            address, field = pointer(self.context, op.address)
            name, operands = f"global_load_{LOADS[op.size]}", [address, "off"]
        else:
            address, field = self._scratch(op.address)
            name, operands = f"ds_read_{'u' if op.size < 4 else 'b'}{8 * op.size}", [address]
        zeros = code.copy(data, [0] * data.size).units if op.guard.constant != 1 else ()
        with guarded(self.context, op.guard) as active:
            load = code.emit(name, data, *operands, modifiers=field, reads=[self.memory, *zeros, *active])
        load.joins = None if op.space == "global" else _SCRATCH
        self._bind(op.words, data)

    def _put(self, op: lanes.Put, data: Register) -> None:
        if op.space == "global":
            address, field = pointer(self.context, op.address)
            self._access(op.guard, f"global_store_{STORES[op.size]}", address, data, "off", modifiers=field)
        else:
            address, field = self._scratch(op.address)
            self._access(op.guard, f"ds_write_b{8 * op.size}", address, data, modifiers=field).joins = _SCRATCH

    def _access(self, guard: Expr, name: str, *operands: Register | str, modifiers: str) -> Instruction:
        with guarded(self.context, guard) as active:
            return self.code.emit(name, *operands, modifiers=modifiers, reads=active, writes=[self.memory])

    def _scratch(self, address: Expr) -> tuple[Register, str]:
        moving, constant = (address + self.start).split()
        field = max(constant, 0) % LDS_OFFSETS * (moving.lo >= 0)
        return self.integers.vector(moving + constant - field), f"offset:{field}" * bool(field)
