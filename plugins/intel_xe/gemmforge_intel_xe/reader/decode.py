"""From 128 bits to an instruction. The tests compare every field with Intel's assembler."""

from functools import lru_cache
from typing import Any, TypeVar

from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.reader.chips import Chip
from gemmforge_intel_xe.reader.instruction import FILES, SIZES, Annotation, Instruction, Operand
from gemmforge_intel_xe.reader.messages import describe, signed

Value = TypeVar("Value")

_ONE = {0x61: "mov", 0x64: "not", 0x77: "bfrev", 0x43: "frc", 0x44: "rndu", 0x45: "rndd", 0x46: "rnde", 0x47: "rndz"}
_ONE |= {0x4A: "lzd", 0x4C: "fbl", 0x4D: "cbit"}
_TWO = {0x62: "sel", 0x65: "and", 0x66: "or", 0x67: "xor", 0x68: "shr", 0x69: "shl", 0x6C: "asr", 0x6E: "ror"}
_TWO |= {0x6F: "rol", 0x70: "cmp", 0x40: "add", 0x41: "mul", 0x42: "avg", 0x49: "mach", 0x4E: "addc", 0x4F: "subb"}
_TWO |= {0x53: "macl", 0x38: "math"}
_THREE = {0x52: "add3", 0x58: "dp4a", 0x5B: "mad", 0x6B: "bfn", 0x72: "csel"}
_OTHERS = {0x01: "sync", 0x20: "jmpi", 0x2E: "goto", 0x2F: "join", 0x31: "send", 0x59: "dpas", 0x5A: "dpasw"}
_OPCODES = _ONE | _TWO | _THREE | _OTHERS | {0x60: "nop"}

_TYPES = {0: "ub", 1: "uw", 2: "ud", 3: "uq", 4: "b", 5: "w", 6: "d", 7: "q", 9: "hf", 10: "f", 11: "df", 13: "bf"}
_IMMEDIATES = _TYPES | {0: "uv", 4: "v", 8: "vf"}
_PRECISIONS = {(0, 0): "ub", (4, 0): "b", (0, 1): "u4", (4, 1): "s4", (0, 2): "u2", (4, 2): "s2"}
_PRECISIONS |= {(9, 0): "hf", (13, 0): "bf", (14, 0): "tf32"}
_CONDITIONS = {0: "", 1: "eq", 2: "ne", 3: "gt", 4: "ge", 5: "lt", 6: "le"}
_MATH = {1: "inv", 2: "log", 3: "exp", 4: "sqt", 5: "rsqt"}
_SYNC = {0: "nop", 2: "allrd", 3: "allwr", 14: "bar"}
_ARCHITECTURE = {0: "null", 1: "a", 2: "acc", 3: "f", 8: "cr"}
_STRIDES = {0: 0, 1: 1, 2: 2, 3: 4, 4: 8, 5: 16, 6: 32}
_WIDTHS = {0: 1, 1: 2, 2: 4, 3: 8, 4: 16}


def _look(table: dict[Any, Value], code: object, what: str) -> Value:
    if code not in table:
        raise CheckFailed(f"unknown {what} {code}")
    return table[code]


@lru_cache(maxsize=1 << 15)
def _operand(*fields: Any) -> Operand:
    """Equal operands are one object, which works out its offsets once."""
    return Operand(*fields)


class _Word:
    def __init__(self, bits: int, chip: Chip) -> None:
        self.bits, self.chip = bits, chip
        self.opcode = _look(_OPCODES, self(0, 7), "opcode")
        if self.opcode == ("dpasw" if chip.wide else "macl"):
            raise CheckFailed(f"{chip.name} has no {self.opcode}")
        self.lanes = 1 << self(18 if chip.wide else 16, 3)

    def __call__(self, low: int, count: int = 1) -> int:
        return self.bits >> low & (1 << count) - 1

    def common(self) -> dict[str, Any]:
        wide = self.chip.wide
        control = self(26, 2) if wide else self(24, 4)
        if wide:
            predicate, group = ("", "each", "any", "all")[control], self.lanes
        elif control in (2, 3, 14, 15):
            raise CheckFailed(f"unknown predicate control {control}")
        else:
            predicate = ("", "each")[control] if control < 2 else ("any", "all")[control % 2]
            group = 1 << max(control // 2 - 1, 0)
        return {
            "opcode": self.opcode,
            "lanes": self.lanes,
            "channel": 8 * self(24, 2) if wide else 4 * self(19, 3),
            "no_mask": bool(self(31)),
            "predicate": predicate,
            "group": group,
            "invert": bool(self(28)),
            "flag": FILES["f"] + 2 * (self(21, 3) if wide else self(22, 2)),
            "atomic": bool(self(32)),
            "annotation": self._wide_annotation() if wide else self._narrow_annotation(),
        }

    def _narrow_annotation(self) -> Annotation:
        if self(15):
            use = "set" if self.opcode in ("send", "dpas", "dpasw", "math") else "dst"
            return Annotation(self(12, 3), "A" * (self.opcode == "send"), self(8, 4), use)
        if use := {2: "dst", 3: "src", 4: "set"}.get(self(12, 3), ""):
            return Annotation(token=self(8, 4), use=use)
        return Annotation(self(8, 3), _look({0: "", 1: "A", 2: "F", 3: "I", 10: "L"}, self(11, 4), "pipe"))

    def _wide_annotation(self) -> Annotation:
        if mode := self(16, 2):
            if self.opcode == "send":
                pipe, use = "AFI"[mode - 1], "set"
            elif self.opcode == "dpas":
                pipe, use = "", ("set", "src", "dst")[mode - 1]
            else:
                pipe, use = "A" * (mode == 3), "src" if mode == 2 else "dst"
            return Annotation(self(13, 3), pipe, self(8, 5), use)
        if self(15):
            return Annotation(token=self(8, 5), use=_look({0: "dst", 1: "src", 2: "set"}, self(13, 2), "token use"))
        return Annotation(self(8, 3), _look(dict(enumerate(("", *"AFILM"))), self(11, 4), "pipe"))

    def place(self, low: int, last_bit: int = 0) -> tuple[str, int]:
        """The register file and offset of the 16 bits at `low`. A wide chip keeps a byte offset's last bit apart."""
        number, byte = self(low + 8, 8), 2 * self(low + 3, 5) + last_bit if self.chip.wide else self(low + 3, 5)
        if self(low + 2):
            return "r", FILES["r"] + number * self.chip.grf + byte
        file, index = _look(_ARCHITECTURE, number >> 4, "architecture register"), number & 15
        if index >= {"acc": 8, "f": 4 if self.chip.wide else 2}.get(file, 1):
            raise CheckFailed(f"there is no register {file}{index}")
        return file, FILES[file] + index * (4 if file == "f" else self.chip.grf) + byte

    def modifiers(self, low: int) -> tuple[bool, bool]:
        return bool(self(low + 1)), bool(self(low))

    def immediate(self, code: int) -> Operand:
        kind = _look(_IMMEDIATES, code, "type")
        bits = self(96, 32) | self(64, 32) << 32 if SIZES[kind] == 8 else self(96, 32)
        return _operand("imm", kind, bits & 0xFFFF if kind in ("w", "uw", "hf", "bf") else bits, self.lanes)

    def source(self, low: int, type_at: int, modifiers_at: int, immediate_at: int) -> Operand:
        if self(immediate_at):
            return self.immediate(self(type_at, 4))
        if self(low + 16):
            raise CheckFailed("unknown operand: it is addressed indirectly")
        vertical = _look(_STRIDES, self(low + 20, 3 if self.chip.wide else 4), "vertical stride")
        region = (vertical, _look(_WIDTHS, self(low + 17, 3), "width"), _STRIDES[self(low, 2)])
        (file, start), kind = self.place(low, self(low + 23)), _look(_TYPES, self(type_at, 4), "type")
        return _operand(file, kind, start, self.lanes, region, *self.modifiers(modifiers_at))

    def arithmetic(self) -> dict[str, Any]:
        return {"saturate": bool(self(34)), "writes_accumulator": not self.chip.wide and bool(self(33))}

    def binary(self) -> dict[str, Any]:
        if self(35):
            raise CheckFailed("unknown operand: it is addressed indirectly")
        (file, start), kind = self.place(48, self(33)), _look(_TYPES, self(36, 4), "type")
        destination = _operand(file, kind, start, self.lanes, (_STRIDES[self(48, 2)], 1, 0))
        sources, fields = [self.source(64, 40, 44, 46)], self.arithmetic()
        if self.opcode == "math":
            fields["function"] = _look(_MATH, self(92, 4), "math function")
        elif sources[0].file != "imm" or sources[0].size < 8:
            fields["condition"] = _look(_CONDITIONS, self(92, 4), "condition")
        if self(0, 7) in _TWO and self.opcode != "math":
            sources.append(self.source(96, 88, 120, 47))
        return {**fields, "destination": destination, "sources": tuple(sources)}

    def short_type(self, low: int) -> int:
        return self(39) << 3 | self(low, 3)

    def ternary(self) -> dict[str, Any]:
        def source(low: int, type_at: int, modifiers_at: int, immediate: int, vertical: int | None) -> Operand:
            kind, horizontal = _look(_TYPES, self.short_type(type_at), "type"), _STRIDES[self(low, 2)]
            if immediate:
                return _operand("imm", kind, self(low, 16), self.lanes)
            if vertical is None:
                region = (horizontal, 1, 0)
            else:
                vertical = (0, 1, 4, 8)[vertical]
                width = max(vertical // horizontal, 1) if vertical and horizontal else self.lanes if horizontal else 1
                region = (vertical, min(width, self.lanes), horizontal)
            modifiers = (False, False) if self.opcode == "bfn" else self.modifiers(modifiers_at)
            file, start = self.place(low)
            return _operand(file, kind, start, self.lanes, region, *modifiers)

        (file, start), kind = self.place(48), _look(_TYPES, self.short_type(36), "type")
        fields = self.arithmetic()
        if self.opcode == "bfn":
            fields["function"] = self(84, 4) | self(92, 4) << 4
        else:
            fields["condition"] = _look(_CONDITIONS, self(92, 4), "condition")
        sources = (
            source(64, 40, 44, self(46), self(35) | self(43) << 1),
            source(96, 88, 86, 0, self(83) | self(91) << 1),
            source(112, 80, 84, self(47), None),
        )
        destination = _operand(file, kind, start, self.lanes, (1 + self(48), 1, 0))
        return {**fields, "destination": destination, "sources": sources}

    def dpas(self) -> dict[str, Any]:
        if self(48, 2) != 3:
            raise CheckFailed("a DPAS's systolic depth is 8")
        kinds = [_look(_TYPES, self.short_type(low), "type") for low in (36, 40)]
        kinds += [_look(_PRECISIONS, (self.short_type(a), self(b, 2)), "precision") for a, b in ((88, 86), (80, 84))]
        places = (self.place(low) for low in (48, 64, 96, 112))
        destination, *sources = (_operand(file, kind, start) for (file, start), kind in zip(places, kinds, strict=True))
        return {"function": self(43, 3) + 1, "destination": destination, "sources": tuple(sources)}

    def send(self) -> dict[str, Any]:
        if self(48, 2):
            raise CheckFailed("unknown message: its descriptor is in a register")
        descriptor = self(81, 11) | self(113, 9) << 11 | self(51, 5) << 20 | self(67, 5) << 25 | self(122, 2) << 30
        extended = self(99, 5) << 6 | self(35, 13) << 11 | self(64, 2) << 24 | self(96, 2) << 26 | self(124, 4) << 28
        destination, *sources = (
            _operand("r", "ud", FILES["r"] + self(low + 8, 8) * self.chip.grf) if self(low + 2) else _NULL
            for low in (48, 64, 96)
        )
        message = describe(self(92, 4), descriptor, extended)
        return {"destination": destination, "sources": tuple(sources), "message": message, "end": bool(self(34))}

    def sync(self) -> dict[str, Any]:
        if not self(46) and self(66):
            raise CheckFailed("unknown operand: a sync takes an immediate or null")
        sources = (self.immediate(self(40, 4)),) if self(46) else ()
        return {"function": _look(_SYNC, self(92, 4), "sync function"), "sources": sources}

    def branch(self) -> dict[str, Any]:
        offsets = [signed(self(low, 32), 32) for low in (96, 64)[: 1 + (self.opcode == "goto")]]
        if not self(46) or any(offset % 16 for offset in offsets):
            raise CheckFailed("a branch needs an immediate offset to the start of an instruction")
        return {"jumps": tuple(offset // 16 for offset in offsets), "backward": self.opcode == "goto" and self(33) == 1}


_NULL = Operand("null", "ud", 0)
_FORMS = dict.fromkeys([*_ONE.values(), *_TWO.values()], _Word.binary) | dict.fromkeys(_THREE.values(), _Word.ternary)
_FORMS |= dict.fromkeys(("jmpi", "goto", "join"), _Word.branch) | dict.fromkeys(("dpas", "dpasw"), _Word.dpas)
_FORMS |= {"send": _Word.send, "sync": _Word.sync}


@lru_cache(maxsize=1 << 16)
def decode(code: bytes, chip: Chip) -> Instruction:
    """Raises CheckFailed for what it does not know, compacted instructions included."""
    bits = int.from_bytes(code, "little")
    if bits >> 29 & 1:
        raise CheckFailed("unknown instruction: it is compacted")
    word = _Word(bits, chip)
    if word.opcode == "nop":
        return Instruction("nop")
    return Instruction(**word.common(), **_FORMS[word.opcode](word))
