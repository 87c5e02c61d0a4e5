"""What gets built when: the caches, `prepare`, and the check before first use."""

from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.runtime import cache


def multiply(m, n=8, k=8, **options):
    result = gemmforge.matmul(np.ones((m, k), np.float16), np.ones((n, k), np.float16).T, device="toy:0", **options)
    assert (result == k).all()


def test_a_new_shape_builds_only_a_new_strategy(toy):
    for m, n, k in [(10, 8, 8), (11, 16, 24), (3, 800, 8), (120, 8, 8), (130, 64, 16)]:
        multiply(m, n, k)
    assert [each.tile[0] for each in toy.planner.built] == [16, 128] and toy.chip.loads == 2


def test_a_known_remainder_is_part_of_the_key(toy):
    for m in (3, 19, 4):
        multiply(m, strategy="tile=16x8x8,remainders=known/split/split")
    assert len(toy.planner.built) == 2


def test_kernels_and_refusals_outlive_the_process(toy):
    for _ in range(2):
        multiply(30)
        multiply(31)
        toy.restart()
    assert [each.tile[0] for each in toy.planner.built] == [32, 16]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(b"64", b"32")])
def test_a_damaged_entry_is_built_again(toy, damage):
    multiply(8)
    (entry,) = cache.directory().iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    toy.restart()
    multiply(8)
    assert len(toy.planner.built) == 2 and entry.read_bytes() == sound


def test_another_assembler_or_generator_builds_again(toy, monkeypatch):
    multiply(8)
    toy.restart()
    toy.assembler.version = "2"
    multiply(8)
    toy.restart()
    monkeypatch.setattr(cache, "generator", lambda: "edited")
    multiply(8)
    assert len(toy.planner.built) == 3


def test_the_key_follows_a_plugins_source(tmp_path, monkeypatch):
    (tmp_path / "gemmforge_helper").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for text in ("x = 1", "x = 2", "x = 1"):
        (tmp_path / "gemmforge_helper/__init__.py").write_text(text)
        digests.add(cache._source_digest.__wrapped__(frozenset()))
    assert len(digests) == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(toy):
    cache.directory().write_text("a file")
    with pytest.warns(RuntimeWarning, match="GEMMFORGE_CACHE_DIR"):
        multiply(8)


def test_readers_never_see_half_of_a_write(toy):
    value = "x" * 500_000
    cache.write("key", value)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: cache.write("key", value) or cache.read("key"), range(40))) == {value}
    assert len(list(cache.directory().iterdir())) == 1


def test_threads_build_and_load_once(toy):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(multiply, [8] * 32))
    assert len(toy.planner.built) == toy.chip.loads == 1


@pytest.mark.parametrize(("k", "n"), [(8, 16), (7, 5), (1, 8), (8, 1), (1, 1), (12, 6), (0, 3)])
@pytest.mark.parametrize("view", ["rows", "columns", "stepped"])
def test_nothing_is_built_or_loaded_after_prepare(toy, k, n, view):
    whole = np.ones((2 * k, 2 * n), np.float16)
    b = {"rows": whole[:k, :n].copy(), "columns": whole[:k, :n].copy("F"), "stepped": whole[::2, ::2]}[view]
    gemmforge.prepare(b, max_m=100, device="toy:0")
    before = len(toy.planner.built), toy.chip.loads
    for m in (1, 2, 3, 4, 17, 33, 50, 64, 99, 100):
        for start in (0, 1, 2, 4):
            a = np.ones(start + m * k, np.float16)[start:].reshape(m, k)
            assert (gemmforge.matmul(a, b, device="toy:0") == k).all()
            for bias in (np.ones(n, np.float16), np.ones(n, np.float32)):
                assert (gemmforge.matmul(a[None], b, bias=bias, device="toy:0") == k + 1).all()
    assert (len(toy.planner.built), toy.chip.loads) == before


def test_prepare_covers_a_narrow_bias_under_a_wide_result(toy):
    b = np.ones((8, 8), np.float16)
    gemmforge.prepare(b, max_m=8, device="toy:0", out_dtype="f32")
    before = len(toy.planner.built)
    assert (gemmforge.matmul(b, b, bias=b[0], device="toy:0", out_dtype="f32") == 9).all()
    assert len(toy.planner.built) == before


def test_prepare_keeps_the_best_strategy_for_each_m(toy):
    b = np.ones((8, 8), np.float16)
    gemmforge.prepare(b, max_m=128, device="toy:0")
    chosen = [gemmforge.kernel_for(np.ones((m, 8), np.float16), b, device="toy:0").strategy for m in (5, 70, 110)]
    assert [each.tile[0] for each in chosen] == [16, 64, 128]


def test_the_checkers_run_in_generate_and_before_first_use(toy):
    toy.assembler.check = lambda module: ["line 7: a missing wait"]
    with pytest.raises(gemmforge.CheckFailed, match="line 7: a missing wait"):
        gemmforge.generate("toy")
    toy.chip.emulated = False
    with pytest.raises(gemmforge.CheckFailed, match="line 7: a missing wait"):
        multiply(8)


def test_a_first_use_that_passes_is_remembered_for_that_driver(toy, monkeypatch):
    toy.chip.emulated = False
    launches = []
    for identity in ("driver 1", "driver 1", "driver 2"):
        monkeypatch.setattr(type(toy.chip), "identity", identity)
        toy.restart()
        toy.chip.calls.clear()
        multiply(8)
        launches.append(len(toy.chip.calls))
    assert launches[0] == launches[2] > 3 and launches[1] == 1


def test_a_first_use_that_fails_raises_every_time_and_leaves_out_alone(toy):
    toy.chip.emulated, toy.chip.error = False, 1
    out = np.zeros((8, 8), np.float16)
    for _ in range(2):
        with pytest.raises(gemmforge.CheckFailed, match="gemmforge doctor --device toy:0"):
            multiply(8, out=out)
    assert not out.any()


def test_a_target_that_has_been_run_is_not_checked(toy):
    toy.chip.emulated, toy.target = False, attrs.evolve(toy.target, evidence="run")
    registry.unregister("toy")
    registry.register(toy, "toy")
    multiply(8)
    assert len(toy.chip.calls) == 1


def test_a_batch_past_one_launch_is_refused_and_not_launched_matrix_by_matrix():
    a = np.ones((1 << 14, 1, 2, 2), np.float16)
    with pytest.raises(gemmforge.RequestError, match="split the batch"):
        gemmforge.kernel_for(a, a.swapaxes(0, 1), device="emulator:gfx1201")


def test_a_call_past_a_limit_is_not_told_that_its_types_are_missing(interpreter):
    a, rows = np.ones((4, 8), np.float16), np.lib.stride_tricks.as_strided(np.int32([0]), (1 << 30,), (4,))
    with pytest.raises(gemmforge.Refusal, match="past a limit of one launch"):
        gemmforge.kernel_for(a, a.T[None], offsets=np.int32([1]), gather=rows, device="toy:0")
