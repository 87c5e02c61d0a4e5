"""`gemmforge explain`: its figures against the planner's, the emulator's and a browser's."""

import functools
import json
import math
import os
import re
import shutil
import subprocess

import attrs
import matplotlib.image
import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.cli import main
from gemmforge.core import planner
from gemmforge.core.kernel import SharedRead
from gemmforge.core.problem import ALIGNED, Facts
from gemmforge.errors import Refusal
from gemmforge.explain import page, report
from gemmforge.runtime import options

RAGGED = "200x168x328"


@functools.cache
def explained(arch, shape=RAGGED, strategy="", **keywords):
    problem = options.problem("bf16", shape=shape, **keywords)
    return report.explain(registry.backend(arch), problem, options.wishes(strategy))


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201", "sm90", "xe2"])
def test_the_parts_add_up(arch):
    data = explained(arch)
    problem = options.problem("bf16", shape=RAGGED)
    ranking = dict(planner.rank(registry.backend(arch), attrs.evolve(problem, c=problem.d), ALIGNED))
    seconds = next(seconds for strategy, seconds in ranking.items() if str(strategy) == data["strategy"])
    assert sum(data["cycles"]["shares"].values()) == pytest.approx(seconds * registry.target(arch).costs.clock, abs=5)
    assert sum(math.prod(region["shape"]) for region in data["tiles"]["regions"]) == 200 * 168
    assert all(each["reason"] for each in data["candidates"] if each["outcome"] != "won")

    lines = [number for each in data["sections"] for number in range(each["lines"][0], each["lines"][1] + 1)]
    assert lines == list(range(1, len(data["assembly"].splitlines()) + 1))
    strategy = options.wishes(data["strategy"])
    atom, (first, last) = registry.target(arch).atom(strategy["atom"]), data["main_loop"]["lines"]
    each_step = (
        math.prod(strategy["tile"]) // math.prod(atom.shape) // math.prod(strategy["waves"]) // strategy["teams"]
    )
    assert sum(first <= line <= last for line in data["multiply_lines"]) == each_step * max(strategy["unroll"], 1)
    if arch.startswith("gfx"):
        assert {each["instruction"] for each in data["banks"]} < set(data["main_loop"]["instructions"])
        loop = data["loop_cycles"]
        assert first <= loop["lines"][0] < loop["lines"][1] == last
        assert loop["multiply_adds"] == math.prod(strategy["tile"]) * max(strategy["unroll"], 1) * loop["workgroups"]
        assert loop["multiplying"] + sum(loop["idle"].values()) == pytest.approx(1)
    drawn = page.render(json.loads(json.dumps(data)))
    assert "Multiplies are green" in drawn and ("in the cycle model" in drawn) == arch.startswith("gfx")


def test_it_explains_what_generate_writes(capsys, tmp_path):
    shape = "67x35x129"
    main_arguments = ["explain", "--arch", "mi355x", "--shape", shape, "--html", str(tmp_path / "new/page.html")]
    with pytest.raises(SystemExit, match="0"):
        main(main_arguments)
    text, entry = capsys.readouterr().out, gemmforge.generate("gfx950", shape=shape).entries[1]
    assert f"entry {entry.name}" in text and str(entry.strategy) in text and "modelled, not measured" in text
    assert (tmp_path / "new/page.html").read_text("utf-8").endswith("</html>")


def test_a_refused_candidate_is_listed_with_its_reason_as_text():
    backend, best = registry.backend("gfx950"), explained("gfx950")["strategy"]

    def select(program):
        if str(program.strategy) == best:
            raise Refusal("<script>no</script> & never")
        return backend.select(program)

    # Another version, so that the cache has neither the kernel nor, afterwards, the refusal.
    assembler = type("Other", (type(backend.assembler),), {"version": "refusing"})(backend.target)
    picky = attrs.evolve(backend, select=select, assembler=assembler)
    data = report.explain(picky, options.problem("bf16", shape=RAGGED), {})
    assert [each["outcome"] for each in data["candidates"][:3]] == ["refused", "won", "lost"]
    assert data["candidates"][0]["strategy"] == best and "built and refused" in data["why"]
    html = page.render(data)
    assert "&lt;script&gt;no&lt;/script&gt; &amp; never" in html
    assert not re.search(r"<script|<link|<img|src=|href=\"[^#]|url\([^#]|@import", html)


def test_lanes_and_banks():
    data = explained("gfx950")
    a, b, sums = (np.array(each["lanes"]) for each in data["layouts"])
    i, k = np.indices((16, 32))
    assert (a == i + 16 * (k // 8)).all() and (b == a).all()  # CDNA 4 ISA, 7.1.4
    assert (sums == (i + 16 * (k // 4))[:, :16]).all()  # B is the first operand, so it is transposed
    assert {(each["instruction"], each["conflict_degree"]) for each in data["banks"]} == {("ds_read_b128", 1)}
    assert (
        explained("gfx950", layout="crr")["banks"][0]["instruction"]
        in explained("gfx950", layout="crr")["main_loop"]["instructions"]
    )

    clashing = report._banks(SharedRead("a", "load", [0, 0, 128, 8], 8, 32, [range(4)]))
    assert clashing["conflict_degree"] == 2 and clashing["phases"][0][:3] == [[[0, 1], [2]], [[0, 1], [2]], [[3]]]
    assert page.render(data | {"banks": [clashing]}).count('class="conflict"') == 2


@pytest.mark.parametrize("shape", ["1x1x0", "2000000000x3x2000000000"])
def test_extreme_shapes_make_a_small_page(shape):
    assert len(page.render(explained("gfx950", shape))) < 2_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one of --arch and --device"),
        ("--arch gfx950 --entry fast", "there are aligned, unaligned, general and matmul"),
        ("--arch gfx950 --shape 0x4x4", "is empty"),
        ("--arch gfx950 --html .", "is a folder"),
        ("--device emulator:gfx942 --strategy tile=512x512x64", "bytes of LDS"),
    ],
)
def test_a_bad_request_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_regions(tmp_path):
    (tmp_path / "page.html").write_text(page.render(explained("gfx950")), "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync window-size=1200,4000 screenshot=shot.png user-data-dir=profile"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), (tmp_path / "page.html").as_uri()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=300)
    pixels = (matplotlib.image.imread(tmp_path / "shot.png")[..., :3] * 255).round().astype(int) @ [1 << 16, 1 << 8, 1]
    interior, edge, corner = ((pixels == colour).sum() for colour in (0xB6D7F2, 0xF7CD8A, 0xEF9A86))
    assert interior > edge > corner > 200


def test_an_operand_that_is_expanded_first_is_counted():
    backend, problem = registry.backend("gfx90a"), options.problem("e4m3", shape=RAGGED)
    wishes = options.wishes("scales=bf16/bf16/plain")
    data = report.explain(backend, problem, wishes, "matmul")
    best = next(iter(planner.rank(backend, problem, Facts.of(problem, problem.dense_call()), wishes)))
    assert data["cycles"]["shares"]["conversions and scales"] > 0
    assert data["cycles"]["total"] == pytest.approx(best.seconds * backend.target.costs.clock)


@pytest.mark.parametrize(
    ("stated", "products"),
    [
        ({"dtype": "mxfp4", "batch": 3}, 3 * 40 * 48),
        ({"dtype": "bf16", "groups": 4, "epilogue": "silu,gated"}, 40 * 48),
        ({"dtype": "bf16", "triangle": "upper"}, int(np.triu(np.ones((40, 48))).sum())),
    ],
    ids=["scaled batch", "gated groups", "triangle"],
)
def test_other_kinds_of_product(stated, products):
    backend, problem = registry.backend("gfx950"), options.problem(shape="40x48x256", **stated)
    data = report.explain(backend, problem, {}, "matmul")
    seconds = {str(each): time for each, time in planner.rank(backend, problem, ALIGNED)}[data["strategy"]]
    assert data["cycles"]["modelled_microseconds"] == pytest.approx(seconds * 1e6)
    assert data["cycles"]["modelled_tflops"] == pytest.approx(2 * products * 256 / seconds / 1e12)
    assert "40 × 48 × 256" in page.render(data)
