"""The kernels of a zebin: their code and what `.ze_info` says of them."""

import io
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import attrs
import yaml
from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from gemmforge.emulation import at_line
from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.reader.chips import Chip, chip_of
from gemmforge_intel_xe.reader.decode import decode
from gemmforge_intel_xe.reader.instruction import Instruction

WORD = 16  # bytes in an instruction
_IP_VERSION = 6  # a note's type
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@attrs.frozen(eq=False, slots=False)
class Kernel:
    name: str
    chip: Chip
    code: bytes
    position: int  # of the code, in the file
    info: Mapping[str, Any]
    assembly: str  # only for findings to quote

    def stated(self, key: str) -> Any:
        """A field of `execution_env`, or 0."""
        return self.info["execution_env"].get(key, 0)

    @property
    def entries(self) -> set[int]:
        return {0, self.stated("offset_to_skip_per_thread_data_load") // WORD}

    @cached_property
    def instructions(self) -> dict[int, Instruction]:
        """What an entry can reach, by index and in order. The rest is filler."""
        found: dict[int, Instruction] = {}
        waiting = [(entry, entry) for entry in self.entries]
        while waiting:
            at, origin = waiting.pop()
            if at in found:
                continue
            if not 0 <= at < len(self.code) // WORD:
                raise self.finding(origin, "the thread runs on beyond the kernel's code")
            try:
                found[at] = decode(self.code[at * WORD : (at + 1) * WORD], self.chip)
            except CheckFailed as error:
                raise self.finding(at, error) from None
            waiting += [(following, at) for following in successors(at, found[at])]
        return dict(sorted(found.items()))

    @cached_property
    def blocks(self) -> dict[int, range]:
        """The basic blocks, by their first instruction."""
        leaders = set(self.entries)
        for at, instruction in self.instructions.items():
            if instruction.jumps:
                leaders.update(successors(at, instruction))
        blocks, start = {}, 0
        for at, instruction in self.instructions.items():
            start = at if at in leaders else start
            if instruction.jumps or instruction.end or at + 1 in leaders:
                blocks[start] = range(start, at + 1)
        return blocks

    def finding(self, at: int, message: object) -> CheckFailed:
        """Quotes the listing, if it has a label with the kernel's name and then one instruction to a line."""
        lines = [line.partition("//")[0].strip() for line in self.assembly.splitlines()]
        start = lines.index(f"{self.name}:") if f"{self.name}:" in lines else len(lines)
        numbers = [n for n in range(start, len(lines)) if not re.fullmatch(r"([\w.$]+:|\..*)?", lines[n])]
        if at < len(numbers):
            return at_line(numbers[at] + 1, " ".join(lines[numbers[at]].split()), message)
        return CheckFailed(f"{self.name}, at byte {at * WORD}: {message}")


def successors(at: int, instruction: Instruction) -> list[int]:
    if instruction.end:
        return []
    targets = [at + jump for jump in instruction.jumps]
    if instruction.opcode == "goto" and not instruction.backward:
        del targets[1]  # UIP is where the lanes wait, not where the thread goes
    return targets if instruction.opcode == "jmpi" and not instruction.predicate else [*targets, at + 1]


def version_position(binary: bytes) -> int:
    """Where the IP version is, which decides whether a driver takes the file for a device."""
    section: Any = ELFFile(io.BytesIO(binary)).get_section_by_name(".note.intelgt.compat")
    for note in section.iter_notes() if section else ():
        kind = int.from_bytes(binary[note["n_offset"] + 8 :][:4], "little")
        if (note["n_name"], kind, note["n_descsz"]) == ("IntelGT", _IP_VERSION, 4):
            return int(note["n_offset"] + note["n_size"] - 4)
    raise CheckFailed("the zebin has no note with an IP version")


@lru_cache(maxsize=32)
def read(binary: bytes, assembly: str = "") -> dict[str, Kernel]:
    try:
        elf = ELFFile(io.BytesIO(binary))
        sections = {section.name: section for section in elf.iter_sections()}
        version = int.from_bytes(binary[version_position(binary) :][:4], "little")
        if not (chip := chip_of(version)):
            raise CheckFailed(f"the zebin is for an unknown chip, of IP version {version:#x}")
        kernels = {}
        for info in yaml.load(sections[".ze_info"].data(), _LOADER)["kernels"]:
            text = sections[f".text.{info['name']}"]
            if text["sh_offset"] + text["sh_size"] > len(binary) or not isinstance(info["execution_env"], dict):
                raise CheckFailed(f"the zebin's kernel {info['name']} is cut short")
            kernels[info["name"]] = Kernel(info["name"], chip, text.data(), text["sh_offset"], info, assembly)
    except KeyError as error:
        raise CheckFailed(f"the zebin lacks {error}") from None
    except (ELFError, ConstructError, yaml.YAMLError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CheckFailed(f"not a zebin: {error}") from None
    kernels.pop("Intel_Symbol_Table_Void_Program", None)  # the compiler's holder of global symbols, which never runs
    return kernels
