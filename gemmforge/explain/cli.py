"""The command, and the explanation as text."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmforge import storage
from gemmforge.command import (
    Batch,
    Conjugate,
    Epilogue,
    Groups,
    Json,
    Layout,
    OutType,
    Scales,
    SumType,
    Triangle,
    Type,
    Wishes,
    print_table,
)
from gemmforge.errors import RequestError

_SHOWN = 8  # candidates, and reasons for refusals


def explain(
    arch: Annotated[str | None, typer.Option(help="An architecture or a product; see `gemmforge archs`.")] = None,
    device: Annotated[str | None, typer.Option(help="Instead, this device's architecture.")] = None,
    dtype: Type = "bf16",
    out_dtype: OutType = None,
    accumulate: SumType = None,
    layout: Layout = "rcr",
    shape: Annotated[str, typer.Option(metavar="MxNxK")] = "4096x4096x4096",
    epilogue: Epilogue = None,
    conjugate: Conjugate = None,
    scales: Scales = None,
    batch: Batch = None,
    groups: Groups = None,
    triangle: Triangle = None,
    strategy: Wishes = None,
    entry: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="aligned, unaligned, general or matmul. By default, a dense call's."),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw it all on one self-contained page.")] = None,
    as_json: Json = False,
) -> None:
    """Say why a strategy wins, why the others do not, and where its cycles go."""
    from gemmforge import registry
    from gemmforge.explain import report
    from gemmforge.runtime import options

    if (arch is None) == (device is None):
        raise RequestError("give one of --arch and --device, such as --arch gfx950")
    if html and storage.path(html).is_dir():
        raise RequestError(f"{html} is a folder; name a file for the page")
    backend = registry.backend(registry.device(device).arch if arch is None else arch)
    more: dict[str, Any] = {"scales": scales, "batch": batch, "groups": groups, "triangle": triangle}
    problem = options.problem(dtype, out_dtype, accumulate, layout, shape, epilogue, conjugate, **more)
    data = report.explain(backend, problem, options.wishes(strategy), entry)
    if html:
        from gemmforge.explain.page import render

        storage.write({storage.path(html): render(data).encode()})
    if as_json:
        print(json.dumps(data))
        return
    _print_choice(data)
    _print_cycles(data)
    _print_code(data)
    print(f"\nWrote {html}" if html else "\n--html FILE draws the tiles, lanes and banks, and has the assembly.")


def _print_choice(data: dict[str, Any]) -> None:
    print(f"{data['arch']}: {data['problem']}, shape {'x'.join(map(str, data['shape'].values()))}")
    print(f"entry {data['entry']}, which assumes {data['assumes']}")
    print(f"\nStrategy\n{data['strategy']}\n{data['why']}\n{'; '.join(data['decisions'])}")
    for function, used in data["resources"].items():
        print(f"{function}: {', '.join(f'{resource} {amount}' for resource, amount in used.items())}")

    candidates = data["candidates"]
    shown = candidates[: [each["outcome"] for each in candidates].index("won") + _SHOWN]
    print(f"\nCandidates, {len(shown)} of {data['ranked']} (times are modelled, not measured)")
    rows = ((f"{c['modelled_microseconds']:.1f}", c["outcome"], c["reason"], c["differs"]) for c in shown)
    print_table(("µs", "outcome", "why", "differs in"), rows)
    if refusals := data["refusals"]:
        print(f"\nRefused, for {min(len(refusals), _SHOWN)} of {len(refusals)} reasons")
        for each in refusals[:_SHOWN]:
            print(f"{each['count']} such as {each['differs'][0]}", *each["reason"].split("; ")[:_SHOWN], sep="\n  ")
    print("\nEdge strategies")
    print_table(
        ("matrix", "edge", "outcome", "why"),
        ((e["matrix"].upper(), e["edge"], e["outcome"], e["reason"]) for e in data["edges"]),
    )


def _print_cycles(data: dict[str, Any]) -> None:
    cycles = data["cycles"]
    print(
        "\nWhere the cycles go (modelled: {modelled_microseconds:,.1f} µs, {modelled_tflops:,.2f} TFLOP/s)".format_map(
            cycles
        )
    )
    print("{tiles} tiles on {units} compute units; rounds: {rounds}; steps along K: {steps}".format_map(cycles))
    shares = cycles["shares"].items()
    print_table(("share", "cycles", "for"), ((f"{x / cycles['total']:.1%}", f"{x:,.0f}", name) for name, x in shares))
    print(f"One step, side by side: {', '.join(f'{name} {x:,.0f}' for name, x in cycles['step'].items())}")
    print(f"\nRegions of D. {data['tiles']['note']}".rstrip(". "))
    regions = data["tiles"]["regions"]
    print_table(
        ("region", "elements", "tiles"), ((r["name"], "{}x{}".format(*r["shape"]), r["tiles"]) for r in regions)
    )
    print("K: {whole} whole steps of {tile}, and a tail of {remainder}".format_map(data["tiles"]["axes"]["k"]))


def _print_code(data: dict[str, Any]) -> None:
    if loop := data["main_loop"]:
        print("\nMain loop: {} instructions, lines {} to {}".format(sum(loop["instructions"].values()), *loop["lines"]))
        print(", ".join(f"{count} {name}" for name, count in loop["instructions"].items()))
    if loop := data["loop_cycles"]:
        trip = "In the cycle model, a trip of {waves} waves takes {cycles:,.0f} cycles"
        print(f"{trip}, and the {{multiplier}} unit multiplies for {{multiplying:.1%}}".format_map(loop))
        for title, key in (("It is idle for", "idle"), ("Units at work", "busy")):
            print(f"{title}: {', '.join(f'{name} {share:.1%}' for name, share in loop[key].items()) or 'nothing'}")
    print("\nLayouts, in one atom")
    for each in data["layouts"]:
        if each["lanes"] is None:
            print(f"{each['name']}: read in place from shared memory")
        else:
            own = [(i, j) for i, row in enumerate(each["lanes"]) for j, lane in enumerate(row) if lane == 0]
            size = f"{len(each['lanes'])}x{len(each['lanes'][0])} ({' by '.join(each['axes'])})"
            places = " ".join(f"{i},{j}" for i, j in own[:_SHOWN]) + " ..." * (len(own) > _SHOWN)
            print(f"{each['name']}: {size}; lane 0 holds {len(own)}: {places}")
    for read in data["banks"] or ():
        degree = "no" if read["conflict_degree"] == 1 else f"{read['conflict_degree']}-way"
        print(f"{read['operand'].upper()} by {read['instruction']}: {degree} bank conflicts")
