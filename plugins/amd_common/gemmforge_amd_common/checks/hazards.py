"""Checks that enough wait states separate the two instructions of each hazard, along every path."""

from collections.abc import Iterator

from gemmforge_amd_common.checks.hazard_rules import Effects, effects, forwarded
from gemmforge_amd_common.listing.operands import name_first
from gemmforge_amd_common.listing.program import Descriptor, Program

Open = dict[str, list[tuple[int, int, int]]]  # by hazard: when it closes, its registers, and who opened it


def check(program: Program, descriptor: Descriptor) -> Iterator[tuple[int, str]]:
    """Each block is walked once for what it opens, and again, as far as need be, for what reaches it still open."""
    findings: list[tuple[int, str]] = []
    reached = program.reached(descriptor.name)
    table = {at: effects(program.code[at], program.chip) for span, _ in reached for at in span}
    work: list[tuple[int, Open, bool]] = [(span.start, {}, True) for span, _ in reached]
    followed = set()
    while work:
        start, still_open, opening = work.pop()
        span, successors = program.blocks[start]
        left = _walk(program, table, span, still_open, opening, findings)
        for successor in successors:
            new: Open = {}
            for hazard, entry in left:
                if (successor, hazard, entry) not in followed:
                    followed.add((successor, hazard, entry))
                    new.setdefault(hazard, []).append(entry)
            if new:
                work.append((successor, new, False))
    yield from findings


def _walk(
    program: Program, table: dict[int, Effects], span: range, live: Open, opening: bool, findings: list[tuple[int, str]]
) -> list[tuple[str, tuple[int, int, int]]]:
    """Returns what is still open after the block, timed from its end."""
    now, code = 0, program.code
    last = {hazard: max(entries)[0] for hazard, entries in live.items()}
    horizon = max(last.values(), default=0)
    for at in span:
        if not opening and now >= horizon:
            return []
        opens, exposed, states, closes = table[at]
        for hazard, registers in exposed:
            if last.get(hazard, 0) > now:
                live[hazard] = entries = [entry for entry in live[hazard] if entry[0] > now]
                for end, held, first in entries:
                    if held & registers and not forwarded(hazard, code[first], code[at]):
                        name = name_first(held & registers, program.chip.cdna)
                        after = f"{end - now} more wait states are needed after line {program.lines[first]}"
                        findings.append((at, f"hazard on {name}: {hazard}, and {after}"))
        now += states
        if closes:
            live[closes], last[closes] = [], 0
        if opening:
            for hazard, registers, length in opens:
                if last.get(hazard, 0) <= now:
                    live[hazard], last[hazard] = [], now
                live[hazard].append((now + length, registers, at))
                last[hazard] = max(last[hazard], now + length)
    return [(hazard, (end - now, held, at)) for hazard in live for end, held, at in live[hazard] if end > now]
