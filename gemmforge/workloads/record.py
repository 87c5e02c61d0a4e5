"""What the readers find: distinct calls with their counts, and the lines that could not be read."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from gemmforge.core import types
from gemmforge.core.problem import MAX_SIZE, Batching, Problem, Shape
from gemmforge.core.scaling import MX_SCALING, WHOLE, Output, Scaling
from gemmforge.errors import RequestError
from gemmforge.runtime import options
from gemmforge.workloads.operations import Operation

BY_TENSOR, BY_ROW = Scaling(), Scaling((1, WHOLE), layout="c")
KEPT_REMARKS = 1000
_OPEN = {"fp8": "e4m3", "bf8": "e5m2"}  # names that leave the kind to the chip
_SPELLINGS = {"f8": "fp8", "float8": "fp8", "fp8": "fp8", "bf8": "bf8", "float4_e2m1fn_x2": "mxfp4"}
_SPELLINGS |= {"s8": "i8", "s32": "i32", "s4": "i4", "f8_e4m3": "e4m3", "f8_e5m2": "e5m2", "f4_e2m1": "mxfp4"}
_SPELLINGS |= {name: name for name in types.MX}
_CHIP = re.compile(r"gfx[0-9]{2,3}[0-9a-f]")


class Call(NamedTuple):
    """A product as a file states it. An empty type or layout is one that the file leaves unsaid."""

    m: int
    n: int
    k: int
    batch: int = 1
    a: str = ""
    b: str = ""
    d: str = ""
    layout: str = ""
    bias: str = ""  # the dimension that a bias runs along: n, or m as in hipBLASLt
    bias_type: str = ""  # by default, D's
    c_type: str = ""  # likewise
    conjugate: str = ""
    scaling: tuple[Scaling | None, Scaling | None] = (None, None)
    operations: tuple[Operation, ...] = ()  # after C and the bias
    output: Output = Output()
    batching: Batching | None = None  # by default, a batch has one stride
    strides: tuple[tuple[str, int], ...] = ()  # in elements, by their names in a call: lda, a_stride0
    without: tuple[str, ...] = ()  # in words: what else it asks for, which is left to the caller
    lacks: str = ""  # why no kernel is of use to it

    @property
    def features(self) -> list[str]:
        """All that sets its kind apart, beside types and layout."""
        words = [f"bias:{self.bias}" + f":{self.bias_type}" * bool(self.bias_type)] * bool(self.bias)
        words += [f"c:{self.c_type}"] * bool(self.c_type) + [f"conjugate:{self.conjugate}"] * bool(self.conjugate)
        words += [f"{name}:{_scaling(each)}" for name, each in zip("ab", self.scaling, strict=True) if each]
        words += map(str, self.operations)
        words += (
            [f"d:{_scaling(self.output.scaling)}" + ":computed" * self.output.computed] if self.output.scaling else []
        )
        words += ["amax"] * self.output.amax + ["seed"] * self.output.stochastic
        words += [f"{name}_sums" for name in self.output.totals]
        if batching := self.batching:
            words.append("pointers" if batching.pointers else f"batch{batching.dimensions}".removesuffix("1"))
        return words

    def __str__(self) -> str:
        batch = f"{self.batch} of " * (self.batch > 1)
        return f"{batch}{self.m}x{self.n}x{self.k} {self.a},{self.b}->{self.d} {self.layout}"


def _scaling(scaling: Scaling) -> str:
    if scaling == MX_SCALING:
        return "mx"
    rows, k = scaling.block
    words = [{(WHOLE, WHOLE): "tensor", (1, WHOLE): "row"}.get(scaling.block, f"{rows}x{k}")]
    words += [str(scaling.scale or "none")] * (scaling.scale != types.F32) + [f"zero:{scaling.zero}"] * bool(
        scaling.zero
    )
    return ":".join(words + ["c"] * bool(rows and k and scaling.layout == "c"))


COLUMNS = Call._fields[:8]
Calls = Sequence[tuple[Call, int]] | None  # a line's calls and their counts; None if it is not of the reader's format


class Place(NamedTuple):
    file: str
    line: int


class Remark(NamedTuple):
    file: str
    line: int
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause}"


@attrs.define
class Tally:
    calls: int
    first: Place


@attrs.frozen
class Defaults:
    """The command's options, for what a file leaves unsaid."""

    dtype: str = "bf16"
    out_dtype: str | None = None
    layout: str = "rcr"
    arch: str = ""


@functools.lru_cache(maxsize=256)
def type_name(spelling: str) -> str:
    name = spelling.strip().lower().rpartition(".")[2]
    return name and (_SPELLINGS.get(name) or types.dtype(name).name)


def whole(name: str, text: str | None) -> int:
    if not text or not re.fullmatch(r"\+?[0-9]{1,18}", text):
        raise RequestError(f"{name} is {text[:40]!r}, not a whole number from 0" if text else f"{name} is missing")
    return int(text)


def blas_layout(first: str, second: str) -> str:
    """Column-major matrices, of which a transposed one is row-major."""
    letters = {"n": "c", "t": "r", "c": "r"} | {"false": "c", "true": "r", "0": "c", "1": "r", "no": "c", "yes": "r"}
    for each in (first, second):
        if each.lower() not in letters:
            raise RequestError(f"a transpose is N, T or C, not {each[:40]!r}")
    return f"{letters[first.lower()]}{letters[second.lower()]}c"


def strides(call: Call, given: Mapping[str, str | None]) -> tuple[tuple[str, int], ...]:
    """Those that differ from dense matrices'. They only steer, so a doubtful one is left out."""
    found = {}
    for name, letter, sizes in zip("abd", call.layout, ((call.m, call.k), (call.k, call.n), call[:2]), strict=True):
        rows, dense = sizes if letter == "r" else sizes[::-1]
        for key in [f"ld{name}", *[f"{name}_stride0"] * (call.batch > 1)]:
            if re.fullmatch("[0-9]{1,10}", text := given.get(key) or "") and int(text) > dense:
                found[key] = int(text)
            dense = found.get(key, dense) * rows
    return tuple(found.items())


def on_chip(call: Call, chip: str) -> Call:
    """Settles the 8-bit floats whose kind goes unsaid: CDNA3 has the fnuz ones."""
    kinds = {name: kind + "fnuz" * chip.startswith("gfx94") for name, kind in _OPEN.items()}
    named: dict[str, Any] = {x: kinds.get(getattr(call, x), getattr(call, x)) for x in ("a", "b", "d", "c_type")}
    return call._replace(**named)


@functools.lru_cache(maxsize=4096)
def _completed(call: Call, defaults: Defaults, chip: str) -> Call:
    pair = defaults.dtype.split(",")
    if len(pair) > 2:
        raise RequestError(f"dtype {defaults.dtype!r} is one type, or two for A and B")
    a, b = call.a or call.b or type_name(pair[0]), call.b or call.a or type_name(pair[-1])
    d = call.d or type_name(defaults.out_dtype or "")
    if not d:
        narrow = {a, b} & {*_OPEN, *types.MX}
        d = "bf16" if narrow else options.problem((a, b)).d.name
    layout = (call.layout or defaults.layout).strip().lower()
    if max(call[:4]) > MAX_SIZE:
        raise RequestError(f"{Shape(*call[:3])} is out of range: each size, and the batch, is at most {MAX_SIZE}")
    Problem(layout=layout)
    d = "f32" if d == "tf32" else d
    narrow_d = d in _OPEN or types.dtype(d).bits <= 8  # see `stating.addend_type`
    bias_type, c_type = (each if narrow_d or each != d else "" for each in (call.bias_type, call.c_type))
    batching = call.batching or (Batching(1) if call.batch > 1 else None)
    call = call._replace(a=a, b=b, d=d, layout=layout, bias_type=bias_type, c_type=c_type, batching=batching)
    return on_chip(call, chip) if chip else call


@attrs.define
class Workload:
    """Memory grows with the distinct calls alone. Each remark goes to `tell` at once, and the first ones are kept."""

    defaults: Defaults = Defaults()
    tell: Callable[[Remark], None] = lambda _: None
    calls: dict[Call, Tally] = attrs.Factory(dict)
    formats: dict[str, None] = attrs.Factory(dict)
    passed: Counter[str] = attrs.Factory(Counter)  # what needs no kernel, by kind
    unread: list[Remark] = attrs.Factory(list)
    unread_lines: int = 0
    _chip: str = ""  # the last that the file has named
    _first_chip: str = ""

    def __attrs_post_init__(self) -> None:
        _completed(Call(1, 1, 1), self.defaults, "")  # a wrong option is one error, not one for each line

    def notice(self, text: str) -> None:
        if "gfx" in text and (found := _CHIP.search(text)):
            self._chip, self._first_chip = found[0], self._first_chip or found[0]

    def add(self, call: Call, count: int, place: Place) -> None:
        call = _completed(call, self.defaults, self._chip)
        if not count:
            self.passed["problems with a count of 0"] += 1
        elif not all(call[:4]):
            self.passed["calls with a size of 0"] += count
        elif tally := self.calls.get(call):
            tally.calls += count
        else:
            self.calls[call] = Tally(count, place)

    def reject(self, place: Place, cause: object) -> None:
        self.unread_lines += 1
        self.tell(remark := Remark(*place, str(cause)))
        if len(self.unread) < KEPT_REMARKS:
            self.unread.append(remark)

    def close(self) -> None:
        """Calls that came before the file named its chip take that one, or else the target."""
        calls, self.calls = self.calls, {}
        for call, tally in calls.items():
            settled = on_chip(call, self._first_chip or self.defaults.arch)
            self.calls.setdefault(settled, Tally(0, tally.first)).calls += tally.calls

    def rows(self) -> Counter[tuple[object, ...]]:
        """Counts by COLUMNS."""
        rows: Counter[tuple[object, ...]] = Counter()
        for call, tally in self.calls.items():
            rows[call[: len(COLUMNS)]] += tally.calls
        return rows

    def features(self) -> dict[tuple[object, ...], list[str]]:
        """By COLUMNS, each way in which that problem is asked for."""
        found: dict[tuple[object, ...], dict[str, None]] = {}
        for call in self.calls:
            found.setdefault(call[: len(COLUMNS)], {})[" ".join(call.features)] = None
        return {row: list(each) for row, each in found.items()}

    def __str__(self) -> str:
        counts = {"problems": len(self.rows()), "calls": sum(tally.calls for tally in self.calls.values())}
        counts |= self.passed + Counter({"lines not read": self.unread_lines})
        return f"{' and '.join(self.formats)}; {', '.join(f'{kind}: {count}' for kind, count in counts.items())}"
