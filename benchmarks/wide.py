"""gemmforge beside its peers, through every interface and on every target, as one Markdown table.

    python benchmarks/wide.py [--seed N] [SECTION ...]

A ratio is above 1 where gemmforge is the better. By default it runs every section that the machine allows, on shapes
drawn from a new seed. The exit status is 1 if a section fails, or a row misses what is wanted of it.
"""

import argparse
import importlib
import importlib.util
import random
import sys
import traceback
from collections.abc import Iterator

import xe_tools
from rows import Row, show

from gemmforge import registry

# Each is a module with a function `rows(seed)`, and what it needs.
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


def measured(sections: list[str], seed: int, failed: list[str]) -> Iterator[Row]:
    for name in sections:
        try:
            yield from importlib.import_module(name).rows(seed)
        except Exception:  # the other sections are still worth their time
            traceback.print_exc()
            failed.append(name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    given = parser.parse_args()
    if unknown := set(given.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}; there are {', '.join(SECTIONS)}")
    asked, failed = given.sections or list(SECTIONS), []
    left_out = {name: missing for name in asked if (missing := list(filter(lacks, SECTIONS[name])))}
    rows = show(measured([name for name in asked if name not in left_out], given.seed, failed))
    print(f"\nSeed {given.seed}.", *(f"`{name}` needs {', '.join(needs)}." for name, needs in left_out.items()))
    worst = sorted((row for row in rows if row.peer), key=lambda row: row.ratio)[:10]
    print("\nThe worst:", *(f"- {row.ratio:.2f}: {row.what}" for row in worst), sep="\n")
    return int(bool(failed or (given.sections and left_out) or any(row.missed for row in rows)))


if __name__ == "__main__":
    sys.exit(main())
