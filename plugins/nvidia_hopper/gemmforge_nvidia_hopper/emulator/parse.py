"""Reads PTX text into entries of instructions."""

import re
from collections.abc import Iterator
from typing import Any

from attrs import field, frozen

from gemmforge.errors import CheckFailed

_ENTRY = re.compile(r"\.entry\s+(\w+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_PARAMETER = re.compile(r"\.param\b.*?\.[bsuf](\d{1,3})\b.*?(\w+)\s*(?:\[(\d{1,9})\])?\s*$", re.DOTALL)
_DIRECTIVE = re.compile(r"\.(\w+)([\s\d,]*)")
_SHARED = re.compile(r"\.extern\s+\.shared\b[^;]*?(\w+)\[\]")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_ADDRESS = re.compile(r"\[\s*([^\s+,\]]+)\s*(?:\+\s*(-?\w+))?\s*(?:,\s*(\{.*\}))?\s*\]")

Name = str | int
"""A register or symbol by its name, or an immediate by its bits."""


@frozen
class Address:
    """`[base + offset]`, or `[tensor map, {coordinates}]`."""

    base: Name
    offset: int
    coordinates: tuple[Name, ...]


@frozen
class Instruction:
    """One statement. An operand is a `Name`, a tuple of them or an `Address`; a branch's is an index."""

    line: int
    text: str
    opcode: str
    operands: tuple[Any, ...]
    guard: str | None
    negated: bool

    def registers(self) -> Iterator[Name]:
        for operand in self.operands:
            if isinstance(operand, Address):
                yield from (operand.base, *operand.coordinates)
            else:
                yield from operand if isinstance(operand, tuple) else (operand,)


@frozen
class Entry:
    """One kernel of a module."""

    name: str
    parameters: dict[str, int]  # bytes of each
    directives: dict[str, tuple[int, ...]]
    shared: tuple[str, ...]  # the names of dynamic shared memory
    instructions: list[Instruction] = field(repr=False)


def parse(text: str, name: str) -> Entry:
    """The entry `name` of the module `text`."""
    text = re.sub(r"//.*", "", text)
    for match in _ENTRY.finditer(text):
        if match[1] == name:
            break
    else:
        raise CheckFailed(f"the module has no entry {name}")
    parameters = {}
    for declaration in filter(str.strip, (match[2] or "").split(",")):
        if not (found := _PARAMETER.search(declaration)):
            raise CheckFailed(f"{name}: unknown parameter `{declaration.strip()}`")
        parameters[found[2]] = int(found[1]) // 8 * int(found[3] or 1)
    directives = {key: tuple(map(int, re.findall(r"\d{1,18}", value))) for key, value in _DIRECTIVE.findall(match[3])}
    body = _body(text[match.end() :], text.count("\n", 0, match.end()) + 1)
    return Entry(name, parameters, directives, tuple(_SHARED.findall(text)), body)


def _body(text: str, first_line: int) -> list[Instruction]:
    statements: list[tuple[int, str, list[dict[str, int]]]] = []
    scopes: list[dict[str, int]] = [{}]  # labels are local to their braces
    for number, line in enumerate(map(str.strip, text.split("\n")), first_line):
        if line == "{":
            scopes = [{}, *scopes]
        elif line == "}":
            if not (scopes := scopes[1:]):
                break
        elif line.endswith(":"):
            scopes[0][line[:-1]] = len(statements)
        elif line and not line.startswith((".reg", ".loc\t", ".loc ", ".pragma")):
            statements.append((number, line, scopes))
    return [_instruction(*statement) for statement in statements]


def _instruction(line: int, text: str, scopes: list[dict[str, int]]) -> Instruction:
    match = _INSTRUCTION.match(text[:-1])
    if not match or not text.endswith(";") or ";" in text[:-1]:
        raise CheckFailed(f"line {line}: `{text}` is not one statement")
    negated, guard, opcode, rest = match.groups()
    try:
        operands = tuple(map(_operand, _OPERAND.findall(rest)))
    except ValueError:
        raise CheckFailed(f"line {line}: `{text}` has a malformed number") from None
    if opcode in ("bra", "bra.uni"):
        operands = tuple(scope[rest] for scope in scopes if rest in scope)[:1]
        if not operands:
            raise CheckFailed(f"line {line}: `{text}` names an unknown label")
    return Instruction(line, " ".join(text.split()), opcode, operands, guard, bool(negated))


def _operand(text: str) -> Any:
    if text[0] == "{" or "|" in text:
        return tuple(map(_name, re.findall(r"[^{},|\s]+", text)))
    if match := _ADDRESS.match(text):
        return Address(_name(match[1]), int(match[2] or "0", 0), _operand(match[3]) if match[3] else ())
    return _name(text)


def _name(text: str) -> Name:
    if text[0] not in "-0123456789":
        return text
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)
