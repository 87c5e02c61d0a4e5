"""Times as ratios, tables and a plot. Every ratio is gemmforge's speed over another's: above 1, gemmforge is faster."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

OURS, BASELINE, LIMIT, BEST = "gemmforge", "torch.mm", "limit", "best peer"
PEERS = (BASELINE, "torch.compile", "triton")

Row = Mapping[str, Any]
Table = tuple[list[str], list[list[str]]]


def _times(row: Row) -> dict[str, float]:
    return {name: each["microseconds"] for name, each in row["times"].items() if "microseconds" in each}


def _label(row: Row) -> str:
    return f"{row['m']}x{row['n']}x{row['k']} {row['layout']}"


def ratios(row: Row) -> dict[str, float]:
    times = _times(row)
    if peers := [times[name] for name in PEERS if name in times]:
        times[BEST] = min(peers)
    return {name: times[name] / times[OURS] for name in (BASELINE, BEST, LIMIT) if name in times and OURS in times}


def classes(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    """For each class, the geometric mean and the worst of each ratio, over the shapes that have it."""
    found: dict[str, dict[str, Any]] = {}
    for kind in dict.fromkeys(row["class"] for row in rows):
        each = [ratios(row) for row in rows if row["class"] == kind]
        found[kind] = {"shapes": len(each), "timed": sum(map(bool, each))}
        for name in (BASELINE, BEST, LIMIT):
            if values := [ratio[name] for ratio in each if name in ratio]:
                found[kind][name] = {"mean": statistics.geometric_mean(values), "worst": min(values)}
    return found


def faults(rows: Sequence[Row]) -> list[tuple[str, str, str]]:
    """The shape, the contender and what went wrong."""
    return [
        (_label(row), name, each["fault"]) for row in rows for name, each in row["times"].items() if "fault" in each
    ]


def line(row: Row) -> str:
    times = _times(row)
    return ", ".join(f"{name} {times[name]:.1f} us" if name in times else f"{name} failed" for name in row["times"])


def tables(report: Mapping[str, Any]) -> list[Table]:
    """One of shapes and one of classes."""
    rows = report["shapes"]
    names = [name for name in (OURS, *PEERS, LIMIT) if any(name in row["times"] for row in rows)]
    others = [BASELINE, BEST, *[LIMIT] * (LIMIT in names)]
    shapes, means = [], []
    for row in rows:
        times, speeds = _times(row), ratios(row)
        cells = [f"{times[name]:.1f}" if name in times else "failed" * (name in row["times"]) for name in names]
        cells += [f"{speeds[name]:.2f}" if name in speeds else "" for name in others]
        shapes.append([row["class"], _label(row), *cells])
    for kind, each in report["classes"].items():
        cells = ["{mean:.2f} (worst {worst:.2f})".format(**each[name]) if name in each else "" for name in others]
        means.append([kind, f"{each['timed']} of {each['shapes']}", *cells])
    versus = [f"vs {name}" for name in others]
    return [
        (["class", "shape", *(f"{name} us" for name in names), *versus], shapes),
        (["geometric mean", "shapes", *versus], means),
    ]


def plot(report: Mapping[str, Any], path: Path) -> None:
    """A bar for each shape, of gemmforge's speed over torch.mm's, with a mark for each other contender's."""
    from matplotlib.figure import Figure

    marks = {"torch.compile": ("o", "#e69f00"), "triton": ("^", "#cc79a7"), LIMIT: ("|", "black")}
    groups = {kind: [row for row in report["shapes"] if row["class"] == kind] for kind in report["classes"]}
    figure = Figure(figsize=(9, 1.2 + 0.22 * len(report["shapes"]) + 0.6 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(rows) for rows in groups.values()])[:, 0]
    legend = {}
    for panel, (kind, rows) in zip(panels, groups.items(), strict=True):
        for place, times in enumerate(map(_times, rows)):
            speeds = {name: times[BASELINE] / time for name, time in times.items() if BASELINE in times}
            if OURS in speeds:
                legend[OURS] = panel.barh(place, speeds[OURS], 0.7, color="#56b4e9")
            for name in (name for name in marks if name in speeds):
                marker, colour = marks[name]
                legend[name] = panel.scatter(
                    speeds[name], place, 90 if name == LIMIT else 24, colour, marker=marker, zorder=3
                )
        legend[BASELINE] = panel.axvline(1, color="grey", linestyle="--", linewidth=1)
        panel.set_yticks(range(len(rows)), [_label(row).replace("x", "×") for row in rows], fontsize=8)
        panel.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
        mean = report["classes"][kind].get(BASELINE)
        title = f"{kind}: {mean['mean']:.2f}× {BASELINE} (geometric mean)" if mean else kind
        panel.set_title(title, loc="left", fontsize=10, parse_math=False)
    panels[-1].set_xlabel(f"speed over {BASELINE}; {report['dtype']} on {report['device']}, torch {report['torch']}")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=130)
