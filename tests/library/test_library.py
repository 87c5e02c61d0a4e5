"""A library from a mixed log: what it serves and names, and its C dispatcher on the stand-in HIP runtime."""

import itertools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.expr import evaluate
from gemmforge.core.problem import Shape
from gemmforge.library.cover import WORST, cover
from gemmforge.library.family import Family
from gemmforge.library.kinds import Use
from gemmforge.runtime import options

HOSTILE = '*/ #error "%s" ${x} <b>.log'
LOG = """\
hipblaslt-bench -m 24 -n 40 -k 64 -r bf16_r --d_type f32_r --transA T --bias_vector --activation_type */gelu
hipblaslt-bench -m 4096 -n 4096 -k 64 -r bf16_r --d_type f32_r --transA T --bias_vector
hipblaslt-bench -m 64 -n 64 -k 64 --a_type f4_r --b_type f4_r --scaleA 6
hipblaslt-bench -m 64 -n 64 -k 64 -r f16_r --d_type f32_c
hipblaslt-bench -m sixty
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory, succeed):
    folder = tmp_path_factory.mktemp("library")
    (log := folder / HOSTILE.replace("/", "")).write_text(LOG)
    command = ["generate", "--arch", "mi355x", "--from", log, "-o", folder / "out", "--name", "mine", "--json"]
    return json.loads(succeed("gemmforge", *command))


def test_every_line_is_served_or_named(report):
    assert [each["line"] for each in report["problems"]] == [1, 2]
    named = {key: {x["line"]: x["cause"] for x in report[key]} for key in ("partly_served", "unserved", "unread")}
    assert [list(each) for each in named.values()] == [[1], [3, 4], [5]]
    assert "gelu" in named["partly_served"][1]
    assert "mode '6'" in named["unserved"][3] and "cannot be stored as c64" in named["unserved"][4]


def test_no_text_of_the_user_reaches_the_code(report):
    for part in ("header", "launcher", "cmake"):
        text = Path(report["library"][part]).read_text()
        assert "#error" not in text and "gelu" not in text


def test_each_kernel_is_right_for_any_call(report):
    a, b = np.ones((3, 5), ml_dtypes.bfloat16), np.ones((5, 7), ml_dtypes.bfloat16)
    kernel = gemmforge.load(report["kernels"][0]["manifest"])
    assert (kernel(a, b, bias=np.ones(7, np.float32), device="emulator:gfx950") == 6).all()


def test_the_dispatcher(report, linked):
    library = linked(report)

    def dense(m, n, k, **others):
        addresses = dict.fromkeys((*"abcd", "bias"), 256)
        sizes = {"m": m, "n": n, "k": k, "lda": k, "ldb": k, "ldc": m, "ldd": m}
        return {"kind": 1, "alpha": 2} | sizes | addresses | others

    small, large = (each["kernel"] for each in report["problems"])
    assert [library.kernel(dense(24, 40, 64)), library.kernel(dense(4096, 4096, 64))] == [small, large]
    assert library.kernel(dense(32, 48, 128)) == small != library.kernel(dense(9000, 9000, 9000)) and small != large
    for wrong in ({"kind": 0}, {"kind": 2}, {"bias": 0}, {"ldd": 7}):
        assert not library.kernel(dense(8, 8, 8, **wrong)) and library.launch(dense(8, 8, 8, **wrong)) == 1

    for m, n, k in [(24, 40, 64), (19, 5, 33), (6, 5, 0)]:  # as BLAS states it: TN, and a bias for each row
        a, b = (library.array(shape, ml_dtypes.bfloat16) for shape in ((m, k), (n, k)))
        c, d, bias = (library.array(shape, np.float32) for shape in ((n, m), (n, m), (m,)))
        assert library.launch(dense(m, n, k, beta=-1, a=a, b=b, c=c, d=d, bias=bias)) == 0
        assert (d == 2 * b.astype(float) @ a.astype(float).T - c + bias).all()
    assert library.unload() == 0 and not any(library.runtime.modules)
    assert library.launch(dense(8, 8, 8)) == 1


@pytest.mark.parametrize("name", ["cuda", "stdint", "CL", "a b"])
def test_a_name_that_would_break_the_build_is_refused(name, cli, tmp_path):
    (log := tmp_path / "log").write_text(LOG)
    status, _, errors = cli("generate", "--arch", "gfx950", "--from", log, "-o", tmp_path / "out", "--name", name)
    assert status == 2 and f"the name {name!r}" in errors and not (tmp_path / "out").exists()


def test_a_log_with_nothing_to_serve_writes_nothing(cli, tmp_path):
    (log := tmp_path / "log").write_text(LOG.splitlines()[2])
    status, _, errors = cli("generate", "--arch", "gfx950", "--from", log, "-o", tmp_path / "out")
    assert status == 2 and "line 1" in errors and not (tmp_path / "out").exists()


def test_call_counts_decide_who_gets_a_kernel():
    seconds = np.array([[1.0, 1.3], [1.3, 1.0]])
    assert [cover(seconds, np.array(counts), 0.03) for counts in ([99, 1], [1, 99], [1, 1])] == [[0], [1], [0, 1]]


@pytest.mark.parametrize(("seed", "tolerance"), list(itertools.product(range(5), (0, 0.03, 10))))
def test_a_cover_keeps_its_bounds(seed, tolerance):
    draw = np.random.default_rng(seed)
    seconds = np.where(draw.random((60, 25)) < 0.3, np.inf, draw.lognormal(0, 0.4, (60, 25))).astype(np.float32)
    weights = draw.integers(0, 1000, 60)
    reached, best = seconds[:, cover(seconds, weights, tolerance)].min(axis=1), seconds.min(axis=1)
    assert weights @ reached <= (1.00001 + tolerance) * (weights @ best) and (reached <= 1.00001 * WORST * best).all()


def test_no_kernel_is_built_to_learn_that_a_pitch_is_too_small():
    backend, problem = registry.backend("xe2"), options.problem("f32", layout="crr")
    use = Use(Shape(400, 24, 56))
    family = Family(backend, problem, {use: 1}, {})
    builds = family.choose(0.03)
    _, _, facts, strategy = builds[family.serving(use)[0]]
    assert evaluate(planner.requirement(backend, problem, facts, strategy), use.call(problem) | {"units": 20})


def test_a_logs_leading_dimensions_choose_the_entry():
    backend, problem, shape = registry.backend("gfx950"), options.problem("bf16"), Shape(512, 512, 1001)
    padded = Use(shape, 1, (("lda", 1024), ("ldb", 1024)))
    family = Family(backend, problem, {padded: 1, Use(shape): 1}, {})
    builds = family.choose(0)
    assert [builds[family.serving(use)[0]].facts.a for use in (padded, Use(shape))] == [16, 1]
