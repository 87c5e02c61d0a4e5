"""Compares the atoms' layouts and cycles with AMD's matrix instruction calculator, for every chip that it covers.

    python benchmarks/amd_calculator.py PATH/TO/matrix_calculator.py

The calculator is ROCm/amd_matrix_instruction_calculator on GitHub. The exit status is 1 if any row disagrees.
"""

import contextlib
import csv
import functools
import io
import re
import runpy
import sys
from collections.abc import Callable, Iterator

from gemmforge import registry
from gemmforge.core.target import Atom

COVERED = {"gfx90a": "cdna2", "gfx942": "cdna3", "gfx1100": "rdna3", "gfx1201": "rdna4"}


def disagreements(calculate: Callable[..., str], atom: Atom) -> Iterator[str]:
    for matrix, layout in (("A", atom.first), ("B", atom.second and atom.second.transposed()), ("D", atom.accumulator)):
        assert layout
        table = [row for row in csv.reader(calculate("-M", f"-{matrix}", "--csv").splitlines()) if row[0].isdigit()]
        theirs = [[tuple(map(int, re.findall(r"\d+", cell))) for cell in row[1:]] for row in table]
        registers = range(layout.size("register"))
        if theirs != [[layout.coordinates(lane=lane, register=i) for i in registers] for lane in range(atom.lanes)]:
            yield f"{matrix}'s layout"
    instructions = len(atom.details.steps(atom, 128, 0, (False, False))) if atom.details else 1
    cycles = instructions * int(re.findall(r"Execution cycles: (\d+)", calculate("-d"))[0])
    if cycles != atom.cycles:
        yield f"{cycles} cycles, not {atom.cycles}"


def main(path: str) -> int:
    run = runpy.run_path(path)["parse_and_run"]

    def calculate(*arguments: str) -> str:
        sys.argv = [path, *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run()
        return output.getvalue()

    wrong = 0
    for arch, family in COVERED.items():
        atoms = [atom for atom in registry.target(arch).atoms if not atom.vector]
        for atom in atoms:
            ask = functools.partial(calculate, "-a", family, "-i", atom.name.partition(".")[0])
            if found := list(disagreements(ask, atom)):
                wrong += 1
                print(f"{arch} {atom.name} disagrees: {', '.join(found)}")
        print(f"{arch}: {len(atoms)} rows compared")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
