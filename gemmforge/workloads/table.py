"""Tables with columns m, n and k: as typed, as saved by a spreadsheet, and AITER's."""

import csv
import functools
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from gemmforge.errors import RequestError
from gemmforge.workloads.record import BLOCK_SCALES, SCALES, Call, Place, Workload, blas_layout, type_name, whole

_AITER_COLUMNS = {"qdtypew", "outdtype", "cunum", "gfx", "kernelid", "scaleab"}
# Words in the name of an AITER file, with the inputs and the scales that they stand for.
_AITER_NAMES = {
    "a8w8_blockscale": ("fp8", (BLOCK_SCALES,)),
    "a8w8": ("i8", (SCALES,)),
    "a4w4": ("mxfp4", (BLOCK_SCALES,)),
    "bf16": ("bf16", ()),
}
_SYNONYMS = {"batchcount": "batch", "batchsize": "batch", "callcount": "count", "calls": "count"}
_SYNONYMS |= {"atype": "a", "btype": "b", "transposea": "transa", "transposeb": "transb"}
_NO, _YES = ("", "0", "false", "no", "none"), ("1", "true", "yes")


class Header(NamedTuple):
    separator: str
    names: tuple[str, ...]


def _names(cells: Sequence[str]) -> tuple[str, ...] | None:
    names = [re.sub(r"""[\s_"'\ufeff-]""", "", cell).lower() for cell in cells]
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
    elif re.fullmatch(r"\d{1,18}([.,]\d{0,18})?([eE]\+?0?\d)?", text):
        value = Decimal(text.replace(",", "."))
        text = str(int(value)) if value == int(value) else text
    return whole(name, text)


def _flag(name: str, text: str) -> bool:
    if text.lower() not in _NO + _YES:
        raise RequestError(f"{name} is {text[:40]!r}, not true or false")
    return text.lower() in _YES


@functools.lru_cache(maxsize=4096)
def _row(head: Header, cells: tuple[str, ...], aiter: str | None) -> tuple[Call, int]:
    """`aiter` is the file's name, if the table is AITER's."""
    if any(cells[len(head.names) :]):
        raise RequestError(f"it has more cells than the header; put quotes around a cell with {head.separator!r} in it")
    row: dict[str, str] = {}
    for name, cell in zip(head.names, cells, strict=False):
        name = "batch" if name == "b" and cell[:1].isdigit() else name
        if cell and row.setdefault(name, cell) != cell and name in (*"mnkabd", "batch", "count", "dtype", "layout"):
            raise RequestError(f"two columns give {name}: {row[name][:40]!r} and {cell[:40]!r}")
    m, n, k = (_number(name, row.get(name, ""), head.separator) for name in "mnk")
    batch, count = (_number(name, row.get(name, "1"), head.separator) for name in ("batch", "count"))
    call = Call(m, n, k, batch, bias="n" * _flag("bias", row.get("bias", "")))
    if aiter is not None:
        inputs, extras = next((found for word, found in _AITER_NAMES.items() if word in aiter), ("", ()))
        inputs = type_name(row.get("qdtypew") or row.get("dtype") or inputs)
        extras = extras or (SCALES,) * _flag("scaleAB", row.get("scaleab", ""))
        result = type_name(row.get("outdtype", "bf16"))
        return call._replace(a=inputs, b=inputs, d=result, layout="rcr", extras=extras), count
    a, b, d = (type_name(row.get(name) or row.get("dtype", "")) for name in "abd")
    layout = row.get("layout", "")
    if re.fullmatch("[nt]{2}", layout, re.IGNORECASE):
        layout = blas_layout(*layout)
    elif not layout and row.keys() & {"transa", "transb"}:
        layout = blas_layout(row.get("transa", "N"), row.get("transb", "N"))
    return call._replace(a=a, b=b, d=type_name(row.get("outdtype", d)), layout=layout), count


def read(head: Header, lines: Iterator[tuple[int, str]], place: Place, workload: Workload) -> None:
    """Takes the rest of the file. A header may come again, as when files were joined."""
    name, numbers = Path(place.file).name.lower(), list[int]()
    marked = ("tuned" in name and "gemm" in name) or _AITER_COLUMNS & {*head.names}
    aiter = marked and not {"layout", "transa", "a", "count"} & {*head.names}  # columns that AITER never has
    workload.formats["AITER CSV" if aiter else "CSV"] = None

    def source() -> Iterator[str]:
        for number, line in lines:
            if numbers or head.names[0] == "#" or not line.lstrip().startswith("#"):
                numbers.append(number)
                workload.notice(line)
                yield line

    reader = csv.reader(source(), delimiter=head.separator, skipinitialspace=True)
    swallowed = re.compile(rf"\n.*\d\s*{head.separator}\s*\d+\s*{head.separator}\s*\d")
    while True:
        numbers.clear()
        try:
            if (raw := next(reader, None)) is None:
                return
            cells = tuple(map(str.strip, raw))
            if len(numbers) > 1 and any(map(swallowed.search, raw)):
                raise RequestError(f"a quote is not closed, and takes in the rows up to line {numbers[-1]}")
            if not any(map(str.isdigit, cells)) and (names := _names(cells)):
                head = head._replace(names=names)
            elif not any(cell for column, cell in zip(head.names, cells, strict=False) if column in ("m", "n", "k")):
                workload.passed.update(["rows without sizes"] * any(cells))
            elif not cells[0].startswith("# "):
                workload.add(*_row(head, cells, name if aiter else None), place._replace(line=numbers[0]))
        except RequestError as error:
            workload.reject(place._replace(line=numbers[0]), error)
        except csv.Error as error:
            workload.reject(place._replace(line=numbers[0]), f"up to line {numbers[-1]}, this is not CSV: {error}")
