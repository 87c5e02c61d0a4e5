"""oneDNN's two forms of a matmul: benchdnn batch files and ONEDNN_VERBOSE logs."""

import functools
import itertools
import math
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from gemmforge.core.problem import MAX_DIMENSIONS, Batching
from gemmforge.errors import RequestError
from gemmforge.workloads.attributes import HINTS, Attributes, order
from gemmforge.workloads.record import Call, Calls, Place, Workload, type_name, whole

BENCHDNN = "benchdnn file"
STARTS = re.compile(r"(?:\S*benchdnn\s+)?(?=--[a-z]|\d+(?:x\d+)+:)")
_SIZES = r"\d{1,18}(?:x\d{1,18})+"
_PROBLEM = re.compile(rf"({_SIZES}):({_SIZES})(?::({_SIZES}))?(?:_?n(.*))?")
_WORD = re.compile(r'(?:[^\s"]|"[^"]*"|")+')
_EVENT = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,(?:v\d,)?(?:[\d.]+,)?(?:primitive,)?(exec,[^,]*,([^,]*),?(.*))?")
_DESCRIPTOR = re.compile(r"[\s,](src|wei|bia|dst)[_:](\w+):[^:]*:[^:]*:([^:]*)([^\s,]*)")
_OPTIONS = ("dt", "cfg", "stag", "wtag", "dtag", "strides", "bia-dt", "bia-mask", "encoding", "grouped")
_MOST_COMBINATIONS = 1 << 16


def _order(tag: str, strides: str, rank: int) -> str:
    if strides:
        steps = [whole("a stride", each) for each in strides.split("x")]
        return "c" if steps[-2:-1] == [1] and steps[-1] != 1 else "r"
    return order(tag, rank)


def _stacked(tag: str, rank: int) -> bool:
    """Whether its matrices lie one after another."""
    return tag in ("", "any", "abx") or tag[: rank - 2].lower() == string.ascii_lowercase[: rank - 2]


def _call(sizes: str, dtypes: Sequence[str], tags: Sequence[str], options: Mapping[str, str]) -> Call:
    if not (found := _PROBLEM.fullmatch(sizes)):
        raise RequestError(f"{sizes[:60]!r} is not a problem such as 64x32:32x16")
    left, right, result = ([int(size) for size in each.split("x")] if each else [] for each in found.groups()[:3])
    (*first, m, k), (*second, depth, n) = left, right
    if len(first) != len(second) or k != depth or result[-2:] not in ([], [m, n]):
        raise RequestError(f"the sizes {sizes[:60]!r} do not agree as MxK:KxN:MxN")
    pairs = list(zip(first, second, strict=True))
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise RequestError(f"the batch sizes of {sizes[:60]!r} do not broadcast")
    batch, rank = math.prod(y if x == 1 else x for x, y in pairs), len(left)
    a, b, d = map(type_name, dtypes)
    if (a, b) == ("f32", "f32") and options.get("attr-fpmath", "").startswith("tf32"):
        a = b = "tf32"
    strides = [*options.get("strides", "").split(":"), "", ""]
    layout = "".join(_order(tag, steps, rank) for tag, steps in zip(tags, strides, strict=False))

    attributes = Attributes(Call(m, n, k, batch, a, b, d, layout), rank)
    attributes.read(options)
    call, last = attributes.call, string.ascii_lowercase[rank - 2 : rank]
    foreign = [tag for tag in tags if tag not in ("", "any", "abx") and not (tag.isalpha() and tag[-1] in last)]
    without = [f"the layout {tag[:20]!r}: pass a row-major matrix" for tag in foreign]
    lacks = next((f"gemmforge reads no --{x}" for x in ("encoding", "grouped") if options.get(x, "").strip(":")), "")

    # Neighbouring dimensions of the batch are one, if every array has both or neither.
    apart = any(strides) or not all(_stacked(tag, rank) for tag in tags)
    patterns = [
        (x > 1, y > 1, axis * apart, *(mask >> axis & 1 for mask in attributes.masks))
        for axis, (x, y) in enumerate(pairs)
        if max(x, y) > 1
    ]
    dimensions = len(list(itertools.groupby(patterns)))
    without += [f"all but {MAX_DIMENSIONS} dimensions of its batch"] * (dimensions > MAX_DIMENSIONS)
    pitches = {f"ld{x}": max(map(int, y.split("x")[-2:])) for x, y in zip("abd", strides, strict=False) if y}
    return call._replace(
        batching=Batching(min(dimensions, MAX_DIMENSIONS)) if dimensions else None,
        strides=tuple(pitches.items()),
        without=(*call.without, *without),
        lacks=call.lacks or lacks,
    )


def verbose(text: str) -> Calls:
    if not (event := _EVENT.search(text)):
        return None
    if event[2] not in ("matmul", "gemm_api"):
        return []
    fields, _, time = event[3].rstrip(", ").rpartition(",")
    if not re.fullmatch(r"\s*[\d.]+(e[-+]?\d+)?.{0,200}", time) or _PROBLEM.match(time):
        raise RequestError("the line is cut short: it does not end in sizes and a time")
    return _verbose(fields)


@functools.lru_cache(maxsize=4096)
def _verbose(fields: str) -> Calls:
    descriptors = {found[1]: found for found in _DESCRIPTOR.finditer(f",{fields}")}
    if missing := [name for name in ("src", "wei", "dst") if name not in descriptors]:
        raise RequestError(f"it has no descriptor for {missing[0]}")
    options = dict(re.findall(r"(attr-[a-z-]+):?([^\s,]*)", fields))
    options |= {"attr-dropout": "1"} if "attr-dropout" in options else {}  # which may have no value
    steps = (re.match(rf":({_SIZES}):", descriptors[name][4]) for name in ("src", "wei", "dst"))
    options["strides"] = ":".join(each[1] if each else "" for each in steps)
    if bias := descriptors.get("bia"):
        options |= {"bia-dt": bias[2], "bia-mask": bias[4].partition("_mask")[2]}
    dtypes, tags = ([descriptors[name][group] for name in ("src", "wei", "dst")] for group in (2, 3))
    return [(_call(fields.rpartition(",")[2].strip(), dtypes, tags, options), 1)]


@attrs.define
class Benchdnn:
    """A stream of words, in which an option holds until it is set again."""

    workload: Workload
    options: dict[str, list[str]] = attrs.Factory(dict)

    def line(self, text: str, place: Place, include: Callable[[str], None]) -> bool:
        """Whether the line is of this format. In a log, options are some other program's."""
        formats, start = self.workload.formats, STARTS.match(text)
        if formats.keys() - {BENCHDNN} or not (start or formats):
            return False
        for word in _WORD.findall(text, start.end() if start else 0):
            if word.startswith("#"):
                break
            try:
                self._word(word if '"' in word else word.partition("#")[0], place, include)
            except RequestError as error:
                if formats:
                    self.workload.reject(place, error)
                else:
                    self.workload.passed["words before the first problem"] += 1
        return True

    def _word(self, word: str, place: Place, include: Callable[[str], None]) -> None:
        name, _, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            if problem := _PROBLEM.fullmatch(word) or STARTS.match(word):
                self.workload.formats[BENCHDNN] = None
            repeats = re.search(r'\*(\d{1,18})"?$', word) if problem else None  # in its name
            for call in self._calls(word):
                self.workload.add(call, int(repeats[1]) if repeats else 1, place)
        elif name == "batch" and value and not value.isdigit():
            self.workload.formats[BENCHDNN] = None
            include(value)
        elif name == "reset":
            self.options.clear()
        elif (name := name.replace("_", "-")) in _OPTIONS or (name.startswith("attr-") and name not in HINTS):
            self.options[name] = value.split(",")

    def _calls(self, word: str) -> Iterator[Call]:
        if math.prod(map(len, self.options.values())) > _MOST_COMBINATIONS:
            raise RequestError(f"its options have more than {_MOST_COMBINATIONS} combinations")
        for values in itertools.product(*self.options.values()):
            options = dict(zip(self.options, values, strict=True))
            if options.get("cfg"):
                raise RequestError(f"its types are in --cfg={options['cfg'][:40]!r}: give them as --dt=A:B:D")
            dtypes = (options.get("dt") or "f32").split(":")
            if len(dtypes) not in (1, 3):
                raise RequestError(f"--dt={options['dt'][:40]!r} is not one type or three")
            tags = [options.get(tag, "") for tag in ("stag", "wtag", "dtag")]
            yield _call(word, dtypes * (3 // len(dtypes)), tags, options)
