"""The tuning file: a line of JSON for each winner that `gemmforge tune` has found.

Lines are only ever appended, and each states its version. So a damaged line costs no other, processes can write at
once, and `cat` merges files. Of two lines for one problem and chip, the later counts.
"""

import contextlib
import fcntl
import functools
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from gemmforge import storage
from gemmforge.core.problem import MAX_DIMENSIONS, Batching, Facts, Problem, Shape
from gemmforge.core.scaling import Scaling
from gemmforge.core.strategy import Strategy, Wishes, parse_wishes
from gemmforge.core.types import dtype
from gemmforge.errors import RequestError
from gemmforge.quantized.options import scalings
from gemmforge.runtime.dense import dense_call
from gemmforge.runtime.options import parse_shape
from gemmforge.runtime.views import View

FORMAT, VERSION = "gemmforge tuning", 1
VARIABLE = "GEMMFORGE_TUNING_FILE"
# What a line says of its problem. Every other field has its default, which is what it was before that field existed.
_FIELDS: dict[str, Any] = {"shape": parse_shape, "layout": str.lower, "conjugate": str.lower, "triangle": str.lower}
_FIELDS |= dict.fromkeys(("a", "b", "d", "accumulate", "c", "bias"), dtype)
_FURTHER = ("scales", "batch", "list", "groups", "epilogue")
Key = tuple[str, Problem, str]  # an architecture, a problem without its epilogue, and that in words


class Winner(NamedTuple):
    problem: Problem
    units: int
    strategy: str
    place: str  # file and line

    @property
    def facts(self) -> Facts:
        """Of the call that was timed."""
        return Facts.of(self.problem, timed_call(self.problem))

    @property
    def wishes(self) -> Wishes:
        """A field newer than the line has its default. One that is gone, or whose value is, is left to the plugin."""
        found = {each.name: each.default for each in attrs.fields(Strategy) if each.default is not attrs.NOTHING}
        for item in self.strategy.split(","):
            found.pop(item.partition("=")[0].strip(), None)
            with contextlib.suppress(RequestError):
                found |= parse_wishes(item)
        return found

    def passed_over(self, reason: object) -> None:
        message = f"{self.place}: the winner for {self.problem.shape} is not used, and the planner chooses: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def timed_call(problem: Problem) -> dict[str, int]:
    """On dense matrices, of which a single row has the aligned stride that `matmul` gives it."""
    call = dense_call(problem)
    if problem.epilogue.gated:  # B is one matrix of two halves
        call |= {name: 2 * call[name] for name in problem.batching.strides("b")} | {"bias_spacing": 1}
        if problem.layout[1] == "r":
            call |= {"ldb": 2 * call["ldb"], "b_gap": problem.width("b", call)}
    for name in "abd":
        (rows, columns), each = tuple(problem.dimensions(name)), problem.dtype(name)
        if call[rows] == 1:
            call[f"ld{name}"] = View(0, (1, call[columns]), (0, each.size), each).readings()["r"]
    return call


def path() -> Path:
    default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "gemmforge", "tuning.jsonl")
    return storage.path(os.environ.get(VARIABLE) or default)


def _scales(scaling: Scaling | None) -> str:
    """A vector of scales is the same in either layout."""
    if scaling is None:
        return "none"
    upright = all(scaling.block) and scaling.layout == "c"
    return "{}x{}:{}:{}".format(*scaling.block, scaling.scale or "none", scaling.zero or "none") + ":c" * upright


def _stated(problem: Problem) -> dict[str, str] | None:
    """None if a line cannot say it. An epilogue's function goes unsaid, as its recorded form may change."""
    epilogue, output, batching = problem.epilogue, problem.output, problem.batching
    summed = output.totals or any(x and (x.ordered or x.summed) for x in problem.scaling)
    if problem.batch_invariant or epilogue.custom or summed:
        return None
    words = ["function"] * bool(epilogue.steps) + ["matrix"] * sum(each.along == "mn" for each in epilogue.inputs)
    words += ["computed scales" if output.computed else "out_scale"] * bool(output.scaling)
    words += ["amax"] * output.amax + ["seed"] * output.stochastic + ["gated"] * epilogue.gated
    words += [name for name in ("gather", "scatter", "row_scale") if getattr(batching, name)]
    found = {name: getattr(problem, name) for name in _FIELDS}
    found["scales"] = ",".join(map(_scales, problem.scaling)) * any(problem.scaling)
    if batching != Batching():
        kind = "groups" if batching.groups else "list" if batching.pointers else "batch"
        found[kind] = f"{problem.count}" + f":{batching.dimensions}" * (batching.dimensions > 1)
    found["epilogue"] = ",".join(words)
    return {name: str(value) for name, value in found.items() if value}


def tunable(problem: Problem) -> bool:
    return _stated(problem) is not None


def line(problem: Problem, arch: str, units: int, strategy: str, notes: Mapping[str, Any]) -> str:
    """`notes` are for people: no reader depends on them."""
    stated = _stated(problem)
    assert stated, "a line cannot say all of this problem"
    chip = {"format": FORMAT, "version": VERSION, "arch": arch, "units": units}
    return json.dumps(chip | {"problem": stated, **notes, "strategy": strategy})


def append(file: Path, *lines: str) -> None:
    """Adds those that are not there yet. With none, it only finds out whether it could."""
    with storage.doing(f"write {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
    with storage.doing(f"write {file}"), file.open("ab") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        data = storage.read(file)
        start = json.dumps({"format": FORMAT}).encode()
        if FORMAT.encode() not in data and not start.startswith(data.strip(b"\xef\xbb\xbf \t\r\n")):
            raise RequestError(f"{file} is not a tuning file in UTF-8, so nothing is added to it: name another")
        if new := "".join(f"{each}\n" for each in lines if each.encode() not in data):
            unwritten = b"\n" * (data[-1:] not in b"\n") + new.encode()
            try:
                while unwritten:
                    unwritten = unwritten[os.write(opened.fileno(), unwritten) :]
                os.fsync(opened.fileno())
            except OSError:
                os.ftruncate(opened.fileno(), len(data))  # a full disk leaves no half line
                raise
    read.cache_clear()


def _problem(stated: Mapping[str, str]) -> Problem:
    if unknown := stated.keys() - {*_FIELDS, *_FURTHER}:
        raise RequestError(f"its problem has {min(unknown)!r}, which this gemmforge does not tune")
    if missing := _FIELDS.keys() - stated.keys() - {"c", "bias", "conjugate", "triangle"}:
        raise KeyError(min(missing))
    fields = {name: _FIELDS[name](value.strip()) for name, value in stated.items() if name in _FIELDS}
    if len(stated.keys() & {"batch", "list", "groups"}) > 1:
        raise RequestError("its problem has more than one of batch, list and groups")
    for name, batching in (("list", Batching(1, pointers=True)), ("groups", Batching(groups=True))):
        fields |= {"count": int(stated[name]), "batching": batching} if name in stated else {}
    if "batch" in stated:
        count, dimensions, *_ = *map(int, stated["batch"].split(":")), 1
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise RequestError(f"its batch has {dimensions} dimensions")
        fields |= {"count": count, "batching": Batching(dimensions)}
    return Problem(**fields, scaling=scalings("e4m3", stated.get("scales")))


def _winner(text: str, place: str) -> tuple[Key, Winner]:
    data = json.loads(text)
    if data["format"] != FORMAT:
        raise RequestError("it is no line of a tuning file")
    if int(data["version"]) > VERSION:
        raise RequestError(f"it has version {data['version']}, and this gemmforge reads {VERSION}: upgrade gemmforge")
    if "=" not in data["strategy"]:
        raise RequestError("its strategy is empty")
    winner = Winner(_problem(data["problem"]), int(data["units"]), data["strategy"].strip(), place)
    return (data["arch"].strip().lower(), winner.problem, data["problem"].get("epilogue", "").strip()), winner


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    try:
        data = storage.read(file)
    except RequestError as error:
        if os.path.exists(file) or os.environ.get(VARIABLE):
            warnings.warn(f"no tuning file is used: {error}", RuntimeWarning, stacklevel=1)
        return
    encoding = "utf-8" if FORMAT.encode() in data else json.detect_encoding(data)  # which zeros from a crash mislead
    for number, text in enumerate(data.decode(encoding, "replace").splitlines(), 1):
        if (text := text.strip("\ufeff \t")) and not text.startswith(("#", "//")):
            yield number, text


@functools.cache
def read(file: Path) -> dict[Key, dict[int, Winner]]:
    """By key, then by compute units. Read once, so that a process's calls keep their bits."""
    found: dict[Key, dict[int, Winner]] = {}
    faults = []
    for number, text in _lines(file):
        try:
            key, winner = _winner(text, place := f"{file}, line {number}")
        except KeyError as error:
            faults.append(f"{place}: it has no {error}")
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            faults.append(f"{place}: {error if isinstance(error, RequestError) else f'it is damaged ({error})'}")
        else:
            chips = found.setdefault(key, {})
            chips.pop(winner.units, None)
            chips[winner.units] = winner
    if faults:
        more = f" with {len(faults) - 1} more" * (len(faults) > 1)
        warnings.warn(f"{faults[0]}. It is passed over{more}; other lines are used", RuntimeWarning, stacklevel=1)
    return found


def find(arch: str, problem: Problem, units: int, any_chip: bool = False) -> Winner | None:
    """The winner on a chip with these compute units or, with `any_chip`, else the architecture's latest.

    It also serves with a C or a bias that has no winner of its own.
    """
    if (found := read(path())) and (stated := _stated(problem)):
        bare = _problem(stated)
        for bias, c in itertools.product((problem.bias, None), (problem.c, None)):
            chips = found.get((arch, attrs.evolve(bare, c=c, bias=bias), stated.get("epilogue", "")), {})
            if chips and (units in chips or any_chip):
                return chips.get(units) or next(reversed(chips.values()))
    return None


def shapes(arch: str) -> set[Shape]:
    return {problem.shape for each, problem, _ in read(path()) if each == arch}
