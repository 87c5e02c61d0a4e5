"""Writes a zebin: the ELF file that Intel's drivers load, with a section of code and a symbol for each kernel."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from gemmforge.core.launch import Launch, argument_places
from gemmforge_intel_xe.chips import Chip

_PROGRAM, _SYMBOLS, _STRINGS, _NOTE, _ZE_INFO = 1, 2, 3, 7, 0xFF000011  # section types
_INTEL_GT, _RELOCATABLE = 205, 1
_IP_VERSION = 6  # the note that alone decides which devices take the file
_FILLER = 128  # bytes after a kernel's end, which the instruction prefetcher may read


class Listing(NamedTuple):
    launch: Launch
    code: bytes
    environment: dict[str, Any]  # what the kernel needs of the hardware, under the names of `.ze_info`


class _Section(NamedTuple):
    name: str
    type: int
    data: bytes
    flags: int = 0
    link: int = 0
    info: int = 0
    entry_size: int = 0


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        """The driver's own parser wants a list indented below its key."""
        super().increase_indent(flow, False)


def _describe(listing: Listing) -> dict[str, Any]:
    arguments, table = listing.launch.arguments, []
    for index, (argument, (offset, size)) in enumerate(zip(arguments, argument_places(arguments), strict=True)):
        row = {"arg_type": "arg_byvalue", "offset": offset, "size": size, "arg_index": index}
        if argument.kind == "pointer":
            row |= {"arg_type": "arg_bypointer", "addrmode": "stateless", "addrspace": "global"}
            row["access_type"] = "readwrite"
        table.append(row)
    return {"name": listing.launch.function, "execution_env": listing.environment, "payload_arguments": table}


def zebin(chip: Chip, listings: Sequence[Listing]) -> bytes:
    info = {"version": "1.8", "kernels": [_describe(listing) for listing in listings]}
    architecture, release, revision = chip.version
    note = struct.pack("<3I8sI", 8, 4, _IP_VERSION, b"IntelGT", architecture << 22 | release << 14 | revision)
    strings = bytearray(1)

    def name(text: str) -> int:
        strings.extend(f"{text}\0".encode())
        return len(strings) - len(text) - 1

    sections, symbols = [], bytes(24)
    for number, (launch, code, _) in enumerate(listings, 1):
        padded = code + bytes(_FILLER + -len(code) % 64)
        sections.append(_Section(f".text.{launch.function}", _PROGRAM, padded, flags=6))
        symbols += struct.pack("<IBBHQQ", name(launch.function), 2, 0, number, 0, len(padded))  # a local function
    last = len(sections) + 4
    sections += [
        _Section(".symtab", _SYMBOLS, symbols, link=last, info=len(listings) + 1, entry_size=24),
        _Section(".ze_info", _ZE_INFO, yaml.dump(info, Dumper=_Dumper, sort_keys=False, explicit_start=True).encode()),
        _Section(".note.intelgt.compat", _NOTE, note),
    ]
    names = [name(each) for each in (*(section.name for section in sections), ".strtab")]
    sections.append(_Section(".strtab", _STRINGS, bytes(strings)))

    body, headers = b"", bytes(64)
    for at, (_, type, data, flags, link, more, entry_size) in zip(names, sections, strict=True):
        headers += struct.pack("<IIQQQQIIQQ", at, type, flags, 0, 64 + len(body), len(data), link, more, 0, entry_size)
        body += data + bytes(-len(data) % 16)
    fields = (_RELOCATABLE, _INTEL_GT, 1, 0, 0, 64 + len(body), 0, 64, 0, 0, 64, last + 1, last)
    return struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1\0\2", *fields) + body + headers
