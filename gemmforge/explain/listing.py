"""Finds the sections, loops and main loop of any target's assembly, from its comments and labels alone."""

import re
from collections import Counter
from typing import Any

_COMMENT = re.compile(r"\s*(?:;|//)\s*(.*)")
_LABEL = re.compile(r"\s*([\w.$]+):\s*")
# After a predicate or an execution mask, if there is one.
_MNEMONIC = re.compile(r"\s*(?:@\S+\s+|\(\S+\)\s+)?([a-z]\w*(?:\.\w+)?)(?:[\s.;:]|$)")


def annotate(assembly: str, atom: str) -> dict[str, Any]:
    """Lines count from 1, and ranges include their end. `main_loop` is None for text without labels."""
    lines = assembly.splitlines()
    mnemonics = [match[1] if (match := _MNEMONIC.match(line)) and not _LABEL.fullmatch(line) else "" for line in lines]
    multiplies = _multiplies(lines, mnemonics, atom)
    notes = {number: match[1] for number, line in enumerate(lines) if (match := _COMMENT.fullmatch(line))}

    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for number, line in enumerate(lines):
        if label := _LABEL.fullmatch(line):
            labels[label[1]] = number
        elif mnemonics[number]:
            ends |= {labels[word]: number for word in re.findall(r"[\w.$]+", line) if word in labels}
    loops = sorted((range(start, end + 1) for start, end in ends.items()), key=len)
    noted = (loop for loop in loops if any(notes.get(number) == "main loop" for number in loop))
    main = next(noted, None) or next((loop for loop in loops if any(multiplies[number] for number in loop)), None)

    titles = {0: "header"} | {number: note for number, note in notes.items() if "=" not in note}
    if main:
        titles = {number: title for number, title in titles.items() if number not in main}
        titles |= {main.start: "main loop"} | ({} if main.stop in titles else {main.stop: "after the main loop"})
    starts = sorted(number for number in titles if number < len(lines))
    return {
        "main_loop": main
        and {
            "lines": [main.start + 1, main.stop],
            "instructions": dict(Counter(filter(None, mnemonics[main.start : main.stop])).most_common()),
        },
        "loops": sorted([loop.start + 1, loop.stop] for loop in loops),
        "sections": [
            {"title": titles[start], "lines": [start + 1, stop], "multiplies": sum(multiplies[start:stop])}
            for start, stop in zip(starts, [*starts[1:], len(lines)], strict=True)
        ],
        "multiply_lines": [number + 1 for number, multiply in enumerate(multiplies) if multiply],
        "assembly": assembly,
    }


def _multiplies(lines: list[str], mnemonics: list[str], atom: str) -> list[bool]:
    """Which lines have three operands or more, and the longest start of the atom's name that any such line has."""
    pairs = zip(lines, mnemonics, strict=True)
    names = [{*mnemonic.partition(".")[0].split("_")} if len(line.split()) > 3 else set() for line, mnemonic in pairs]
    words = atom.partition(".")[0].split("_")
    tries = ([name.issuperset(words[:count]) for name in names] for count in range(len(words), 0, -1))
    return next(filter(any, tries), [False] * len(lines))
