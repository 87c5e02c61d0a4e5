"""What the commands share: options, and printing a table."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Type = Annotated[str, typer.Option(metavar="TYPE", help="Of A and B, or of each as a pair: bf16,u4.")]
OutType = Annotated[str | None, typer.Option(metavar="TYPE", help="Of C and D. By default, of the inputs.")]
SumType = Annotated[str | None, typer.Option(metavar="TYPE", help="Of the sums. By default f32, i32 or f64.")]
Conjugate = Annotated[str | None, typer.Option(metavar="a|b|ab", help="Conjugate these complex operands.")]
Layout = Annotated[str, typer.Option(help="A letter each for A, B and D: r for row-major, c for column-major.")]
Epilogue = Annotated[
    str | None,
    typer.Option(metavar="WORDS", help="Such as bias,gelu: bias, relu, gelu, gelu_tanh, silu, gated, out_scale, amax."),
]
Scales = Annotated[
    str | None, typer.Option(metavar="BLOCKS", help="Of A and B: tensor, row, 1x128,128x128 or none,1x128:f16:u8.")
]
Batch = Annotated[int | None, typer.Option(metavar="COUNT", help="A strided batch of products in one launch.")]
Groups = Annotated[int | None, typer.Option(metavar="COUNT", help="Groups of A's rows, each with its own B.")]
Triangle = Annotated[str | None, typer.Option(metavar="lower|upper", help="Write only this half of D.")]
Wishes = Annotated[str | None, typer.Option(metavar="FIELDS", help="Fields to fix: tile=256x256x64,waves=2x2.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as capture:
        console.print(table)
    print(*map(str.rstrip, capture.get().splitlines()), sep="\n")
