"""gemmforge beside its peers, through every interface and on every target, as one Markdown table.

    python benchmarks/wide.py [--seed N] [SECTION ...]
    python benchmarks/wide.py hopper --kinds fp8,gptq --times times.jsonl

A ratio is above 1 where gemmforge is the better. By default it runs every section that the machine allows, on shapes
drawn from a new seed. The exit status is 1 if a row fails, or misses what is wanted of it.
"""

import argparse
import importlib
import importlib.util
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import xe_tools
from failures import attempted
from rows import Row, show

from gemmforge import registry

# Each is a module with a function `rows(seed)`, and what it needs. That of `hopper` is in `hopper_rows`.
SECTIONS = {
    "hopper": ("cuda:0", "torch", "triton"),
    "interfaces": ("cuda:0", "torch", "cupy", "triton"),
    "startup": ("torch", "triton", "cuda"),
    "amd_loops": ("triton",),
    "amd_work": (),
    "xe_loops": ("ocloc",),
    "xe_few_rows": (),
}


def lacks(need: str) -> bool:
    if need == "ocloc":
        return bool(xe_tools.MISSING)
    return need not in registry.devices()[0] if ":" in need else not importlib.util.find_spec(need)


def section(name: str, given: argparse.Namespace) -> Iterator[Row]:
    if name == "hopper":
        return importlib.import_module("hopper_rows").rows(given.seed, given.kinds, given.times)
    return importlib.import_module(name).rows(given.seed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    parser.add_argument("--kinds", type=lambda text: text.split(","), default=[], help="of `hopper`; by default all")
    parser.add_argument("--times", type=Path, help="receives each of `hopper.py`'s timings as soon as it is taken")
    given = parser.parse_args()
    if unknown := set(given.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}; there are {', '.join(SECTIONS)}")
    asked = given.sections or list(SECTIONS)
    left_out = {name: missing for name in asked if (missing := list(filter(lacks, SECTIONS[name])))}
    rows = show(row for name in asked if name not in left_out for row in attempted(name, section, name, given))
    print(f"\nSeed {given.seed}.", *(f"`{name}` needs {', '.join(needs)}." for name, needs in left_out.items()))
    worst = sorted((row for row in rows if row.peer), key=lambda row: row.ratio)[:10]
    print("\nThe worst:", *(f"- {row.ratio:.2f}: {row.what}" for row in worst), sep="\n")
    return int(bool((given.sections and left_out) or any(row.missed for row in rows)))


if __name__ == "__main__":
    sys.exit(main())
