"""The `gemmforge` command. Each subcommand imports what it needs, so that start-up stays quick."""

import atexit
import gc
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gemmforge
from gemmforge import inventory
from gemmforge.bench.cli import bench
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
    print_json,
)
from gemmforge.doctor import doctor
from gemmforge.explain.cli import explain
from gemmforge.library import cli as library
from gemmforge.scaffold import new_plugin
from gemmforge.tuning.cli import tune

if TYPE_CHECKING:
    from gemmforge.runtime.api import Kernel

app = typer.Typer(
    help="Generates GEMM kernels that are right at any size and have no speed cliff at odd ones.",
    epilog="Exit status: 0 done, 1 a check failed, 2 a request that cannot be served.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Seed = Annotated[int, typer.Option(min=0, help="Of the random values.")]


def _entries(kernel: "Kernel") -> list[dict[str, Any]]:
    return [
        {
            "name": entry.name,
            "assumes": str(entry.facts),
            "strategy": str(entry.strategy),
            "decisions": entry.decisions,
            "resources": {each.function: dict(kernel.resources[each.function]) for each in entry.launches},
        }
        for entry in kernel.entries
    ]


@app.command()
def generate(
    arch: Annotated[str, typer.Option(help="An architecture or a product; see `gemmforge archs`.")],
    dtype: Type = "bf16",
    out_dtype: OutType = None,
    accumulate: SumType = None,
    layout: Layout = "rcr",
    shape: Annotated[str, typer.Option(metavar="MxNxK", help="Only steers the strategy.")] = "4096x4096x4096",
    epilogue: Epilogue = None,
    conjugate: Conjugate = None,
    scales: Scales = None,
    batch: Batch = None,
    groups: Groups = None,
    triangle: Triangle = None,
    strategy: Wishes = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")] = Path(),
    name: Annotated[str | None, typer.Option(help="Of the files and of the launcher's C functions.")] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Write a library for a log or a list of shapes.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, metavar="PERCENT", help="Modelled time that a library may lose by sharing kernels.")
    ] = 3,
    scheduler: library.Scheduler = None,
    workers: library.Workers = None,
    as_json: Json = False,
) -> None:
    """Write a kernel's assembly, binary, manifest and C launcher, or with --from a library of kernels."""
    more: dict[str, Any] = {"scales": scales, "batch": batch, "groups": groups, "triangle": triangle}
    if source:
        from gemmforge.library.kinds import Settings
        from gemmforge.runtime import options

        if options.parse_shape(shape) != options.LARGE:
            raise gemmforge.RequestError("--from gives the shapes: leave --shape out")
        if (batch, groups, triangle) != (None, None, None):
            raise gemmforge.RequestError("--from gives the batches, and has no --groups or --triangle: leave them out")
        settings = Settings(accumulate, epilogue, conjugate, options.wishes(strategy), tolerance / 100, scales)
        workload = library.read(source, dtype, out_dtype, layout, arch)
        library.generate(workload, settings, output, name, scheduler, workers, as_json)
        return
    kernel = gemmforge.generate(
        arch,
        dtype=dtype,
        out_dtype=out_dtype,
        accumulate=accumulate,
        layout=layout,
        shape=shape,
        epilogue=epilogue,
        conjugate=conjugate,
        strategy=strategy,
        **more,
    )
    paths, problem = kernel.write(output, name), kernel.problem
    name = paths["manifest"].stem
    if as_json:
        files = {part: str(path.absolute()) for part, path in paths.items()}
        about = {"name": name, "arch": kernel.arch, "strategy": str(kernel.strategy)}
        print_json({"kernels": [about | files | {"entries": _entries(kernel)}]})
        return
    print(f"{name}: {problem.a} x {problem.b} into {problem.d}, layout {problem.layout}, for {kernel.arch}")
    for entry in _entries(kernel):
        print(f"\nentry {entry['name']}, which assumes {entry['assumes']}\n  {entry['strategy']}")
        for function, used in entry["resources"].items():
            print(f"  {function}: {', '.join(f'{resource} {amount}' for resource, amount in used.items())}")
    print("", *(f"{part:9} {path}" for part, path in paths.items()), sep="\n")


@app.command()
def run(
    shape: Annotated[str, typer.Option(metavar="MxNxK")],
    device: Annotated[str | None, typer.Option(help="See `gemmforge devices`. By default, the first GPU.")] = None,
    dtype: Type = "bf16",
    out_dtype: OutType = None,
    accumulate: SumType = None,
    layout: Layout = "rcr",
    epilogue: Epilogue = None,
    conjugate: Conjugate = None,
    scales: Scales = None,
    batch: Batch = None,
    groups: Groups = None,
    triangle: Triangle = None,
    strategy: Wishes = None,
    alpha: float = 1.0,
    beta: Annotated[float, typer.Option(help="Unless it is 0, a random C is added.")] = 0.0,
    manifest: Annotated[Path | None, typer.Option(help="Run this saved kernel, with its types and layout.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Generate a kernel, run it on random values and compare the result with the reference."""
    from gemmforge import registry
    from gemmforge.runtime import options, trial

    opened, start = registry.device(device), time.perf_counter()
    more: dict[str, Any] = {"scales": scales, "batch": batch, "groups": groups, "triangle": triangle}
    problem = options.problem(dtype, out_dtype, accumulate, layout, shape, epilogue, conjugate, **more)
    if manifest and (strategy or problem != options.problem("bf16", shape=shape)):
        raise gemmforge.RequestError(
            "a manifest fixes the types, layout, epilogue and strategy: leave those options out"
        )
    saved = gemmforge.load(manifest) if manifest else None
    result = trial.run(opened, problem, strategy, saved, alpha, beta, seed)
    if as_json:
        about = {"device": opened.name, "arch": opened.arch, "emulated": opened.emulated, "shape": str(problem.shape)}
        print_json(about | result._asdict() | {"passed": not result.failure})
    if result.failure:
        raise gemmforge.CheckFailed(result.failure)
    if not as_json:
        print(f"passed: {result.case}\n{'emulated' if opened.emulated else 'run'} on {opened.identity}", end="")
        print(f" in {time.perf_counter() - start:.1f} s, generation and reference included")
        print(f"largest error: {result.error:.2f} of its bound\nstrategy: {result.strategy or 'nothing to launch'}")


@app.command()
def conform(
    device: Annotated[list[str] | None, typer.Option(help="May be repeated. By default, all that are there.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Add the long sweeps.")] = False,
    random: Annotated[int, typer.Option(min=0, metavar="N", help="Run N random cases in place of the usual ones.")] = 0,
    case: Annotated[str | None, typer.Option(help="Only the cases whose names hold this text.")] = None,
    seed: Seed = 0,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Only part I of N, counted from 1.")] = None,
    gaps: Annotated[Path | None, typer.Option(metavar="FILE", help="The cases that are known not to pass.")] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For one product. By default 120, and 900 in an emulator.")
    ] = 0,
    product: Annotated[
        str | None, typer.Option(metavar="NUMBER:MxNxK", help="Only this product of a case, as a failure prints it.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JUnit report.")] = None,
    scheduler: library.Scheduler = None,
    workers: library.Workers = None,
    as_json: Json = False,
) -> None:
    """Run the conformance suite."""
    import gemmforge_conformance

    report = gemmforge_conformance.run(
        device or [],
        full=full,
        random=random,
        case=case,
        seed=seed,
        shard=shard,
        gaps=gaps,
        product=product,
        timeout=timeout,
        junit=junit,
        quiet=as_json,
        workers=workers,
        scheduler=scheduler,
    )
    if as_json:
        print_json(report)
    if report["failed"]:
        raise typer.Exit(1)


app.command()(inventory.archs)
app.command()(inventory.devices)
app.command()(library.problems)
app.command()(doctor)
app.command()(bench)
app.command()(tune)
app.command()(explain)
app.command()(new_plugin)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gemmforge {version('gemmforge')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Print it.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is ours, and most of its objects are modules' that last to its end
        atexit.register(gc.freeze)
        if sys.argv[1:2] == ["generate"]:  # elsewhere a few objects of garbage can hold large arrays
            gc.set_threshold(10_000)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            app(arguments, prog_name="gemmforge")
    except (gemmforge.Error, MemoryError, OSError) as error:
        failed = isinstance(error, gemmforge.CheckFailed)
        print(f"{'failed' if failed else 'error'}: {str(error) or type(error).__name__}", file=sys.stderr)
        sys.exit(1 if failed else 2)
