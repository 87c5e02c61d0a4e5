"""Tables with columns m, n and k: as typed, as saved by a spreadsheet, and AITER's."""

import csv
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from gemmforge.core.scaling import MX_SCALING, Scaling, implied
from gemmforge.errors import RequestError
from gemmforge.quantized.options import scalings
from gemmforge.workloads.operations import UNARY, Operation
from gemmforge.workloads.record import BY_ROW, BY_TENSOR, Call, Place, Workload, blas_layout, type_name, whole

_AITER_COLUMNS = {"qdtypew", "outdtype", "cunum", "gfx", "kernelid", "scaleab"}
# Words in the name of an AITER file, with the inputs and the scales that they stand for.
_AITER_NAMES: dict[str, tuple[str, tuple[Scaling | None, Scaling | None]]] = {
    "a8w8_blockscale": ("fp8", (Scaling((1, 128)), Scaling((128, 128)))),
    "a8w8": ("i8", (BY_ROW, BY_ROW)),
    "a4w4": ("mxfp4", (MX_SCALING, MX_SCALING)),
    "bf16": ("bf16", (None, None)),
}
_SYNONYMS = {"batchcount": "batch", "batchsize": "batch", "callcount": "count", "calls": "count"}
_SYNONYMS |= {"atype": "a", "btype": "b", "transposea": "transa", "transposeb": "transb"}
_SYNONYMS |= {"adtype": "a", "bdtype": "b", "ddtype": "d", "datatype": "dtype"}
_RESULT = ("d_type", "out_dtype")  # without the underscore, these would be other columns
_TOTAL = re.compile("(grand |sub)?totals?:?", re.IGNORECASE)  # a spreadsheet's row of sums, which is no problem
_NO, _YES = ("", "0", "false", "no", "none"), ("1", "true", "yes")


class Header(NamedTuple):
    separator: str
    names: tuple[str, ...]


def _names(cells: Sequence[str]) -> tuple[str, ...] | None:
    words = (cell.strip(" \"'\ufeff\r\n").lower() for cell in cells)
    names = ["d" if word in _RESULT else re.sub(r"[\s_-]", "", word) for word in words]
    return tuple(_SYNONYMS.get(name, name) for name in names) if {*"mnk"} <= {*names} else None


def header(line: str) -> Header | None:
    """A comment is none, but a first column may be called #."""
    for separator in ",;\t":
        if line.count(separator) > 1 and len(line) < csv.field_size_limit():
            names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            if names and (names[0] == "#" or not names[0].startswith("#")):
                return Header(separator, names)
    return None


def _number(name: str, text: str, separator: str) -> int:
    """As a spreadsheet shows a whole number: 4096, 4096.0, 4,096, 4 096, 4.096E+03, and beside semicolons 4.096."""
    if text.isdigit():
        return whole(name, text)
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise RequestError(
            f"{name} is {text!r}, which may be {text[:-4]} or {text[:-4]}000: write it without the point"
        )
    marks = r",\s'’_" + "." * (separator == ";")
    if grouped := re.fullmatch(rf"([1-9]\d{{0,2}}(?:([{marks}])\d{{3}})(?:\2\d{{3}})*)(?:(?!\2)[.,]0*)?", text):
        text = re.sub(r"\D", "", grouped[1])
    elif found := re.fullmatch(r"\d{1,18}(?:[.,](\d{0,18}))?(?:[eE]\+?0?(\d))?", text):
        if found[1] and len(found[1]) < int(found[2] or 0):
            raise RequestError(f"{name} is {text!r}, which a spreadsheet may have rounded: write all its digits")
        value = Decimal(text.replace(",", "."))
        text = str(int(value)) if value == int(value) else text
    return whole(name, text)


def _flag(name: str, text: str) -> bool:
    if text.lower() not in _NO + _YES:
        raise RequestError(f"{name} is {text[:40]!r}, not true or false")
    return text.lower() in _YES


def fields(head: Header, cells: Sequence[str]) -> tuple[tuple[int, int, int], dict[str, str]]:
    """A row's m, n and k, and all its cells that are not empty, by column."""
    if any(cells[len(head.names) :]):
        raise RequestError(f"it has more cells than the header; put quotes around a cell with {head.separator!r} in it")
    row: dict[str, str] = {}
    for name, cell in zip(head.names, cells, strict=False):
        name = "batch" if name == "b" and cell[:1].isdigit() else name
        if cell and row.setdefault(name, cell) != cell and name in (*"mnkabd", "batch", "count", "dtype", "layout"):
            raise RequestError(f"two columns give {name}: {row[name][:40]!r} and {cell[:40]!r}")
    m, n, k = (_number(name, row.get(name, ""), head.separator) for name in "mnk")
    return (m, n, k), row


@functools.lru_cache(maxsize=4096)
def _row(head: Header, cells: tuple[str, ...], aiter: str | None) -> tuple[Call, int]:
    """`aiter` is the file's name, if the table is AITER's."""
    (m, n, k), row = fields(head, cells)
    batch, count = (_number(name, row.get(name, "1"), head.separator) for name in ("batch", "count"))
    call = Call(m, n, k, batch, bias="n" * _flag("bias", row.get("bias", "")))
    if aiter is not None:
        return _aiter(call, row, aiter), count
    a, b, d = (type_name(row.get(name) or row.get("dtype", "")) for name in "abd")
    layout = row.get("layout", "")
    if re.fullmatch("[nt]{2}", layout, re.IGNORECASE):
        layout = blas_layout(*layout)
    if row.keys() & {"transa", "transb"}:
        stated = blas_layout(row.get("transa", "N"), row.get("transb", "N"))
        if layout and layout.lower()[:2] != stated[:2]:
            raise RequestError(f"the layout is {layout[:40]!r}, but transA and transB make it {stated}")
        layout = layout or stated
    call = call._replace(a=a, b=b, d=type_name(row.get("outdtype", d)), layout=layout)
    if (activation := row.get("activation", "").lower()) in UNARY:
        call = call._replace(operations=(Operation(activation),))
    elif activation not in _NO:
        call = call._replace(without=(f"the activation {activation[:40]!r}",))
    first, second = scalings("e4m3", row.get("scales"))  # the operands' types may be unsettled yet
    return call._replace(scaling=(first or implied(a or b), second or implied(b or a))), count


def _aiter(call: Call, row: dict[str, str], name: str) -> Call:
    inputs, scaling = next((found for word, found in _AITER_NAMES.items() if word in name), ("", (None, None)))
    inputs = type_name(row.get("qdtypew") or row.get("dtype") or inputs)
    if not any(scaling):
        usual = BY_TENSOR if _flag("scaleAB", row.get("scaleab", "")) else BY_ROW if "qdtypew" in row else None
        scaling = (implied(inputs) or usual,) * 2
    result = type_name(row.get("outdtype") or row.get("d", "bf16"))
    shuffled = "bpreshuffle" in name or _flag("bpreshuffle", row.get("bpreshuffle", ""))
    without = ("shuffled weights: pass plain ones",) * shuffled
    return call._replace(a=inputs, b=inputs, d=result, layout="rcr", scaling=scaling, without=without)


def rows(
    head: Header, lines: Iterator[tuple[int, str]], reject: Callable[[int, object], None]
) -> Iterator[tuple[int, Header, tuple[str, ...]]]:
    """The rest of the file, each row with its line and header. A header may come again, as when files were joined."""
    numbers = list[int]()

    def source() -> Iterator[str]:
        for number, line in lines:
            if numbers or head.names[0] == "#" or not line.lstrip().startswith("#"):
                numbers.append(number)
                yield line

    reader = csv.reader(source(), delimiter=head.separator, skipinitialspace=True)
    while True:
        numbers.clear()
        try:
            if (raw := next(reader, None)) is None:
                return
        except csv.Error as error:
            reject(numbers[0], f"up to line {numbers[-1]}, this is not CSV: {error}")
            continue
        cells = tuple(map(str.strip, raw))
        if len(numbers) > 1 and any(_is_row(line, head.separator) for cell in raw for line in cell.splitlines()[1:]):
            reject(numbers[0], f"a quote is not closed, and takes in the rows up to line {numbers[-1]}")
        elif not any(map(str.isdigit, cells)) and (names := _names(cells)):
            head = head._replace(names=names)
        elif any(cells) and not cells[0].startswith("# ") and not _TOTAL.fullmatch(next(filter(None, cells))):
            yield numbers[0], head, cells


def _is_row(text: str, separators: str) -> bool:
    """Whether text that stands in one cell has three numbers of its own."""
    return sum(cell.strip(' "')[:1].isdigit() for cell in re.split(f"[{separators}]", text)) >= 3


def read(head: Header, lines: Iterator[tuple[int, str]], place: Place, workload: Workload) -> None:
    name = Path(place.file).name.lower()
    marked = ("tuned" in name and "gemm" in name) or _AITER_COLUMNS & {*head.names}
    aiter = marked and not {"layout", "transa", "transb", "a", "count"} & {*head.names}  # AITER never has these
    workload.formats["AITER CSV" if aiter else "CSV"] = None

    def reject(line: int, cause: object) -> None:
        workload.reject(place._replace(line=line), cause)

    for line, own, cells in rows(head, lines, reject):
        workload.notice(text := " ".join(cells))
        try:
            if any(cell for column, cell in zip(own.names, cells, strict=False) if column in ("m", "n", "k")):
                workload.add(*_row(own, cells, name if aiter else None), place._replace(line=line))
            elif _is_row(text, ",;\t "):
                reject(line, f"it has numbers, but none under m, n and k; the header's separator is {own.separator!r}")
            else:
                workload.passed["rows without sizes"] += 1
        except RequestError as error:
            reject(line, error)
