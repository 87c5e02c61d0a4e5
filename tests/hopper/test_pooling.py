"""Assembling side by side changes no choice, and builds nothing twice."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import gemmforge
from gemmforge import registry
from gemmforge.core import planner, pooling
from gemmforge.core.kernel import Module
from gemmforge.core.problem import ALIGNED, Problem
from gemmforge.core.strategy import Overlap
from gemmforge.core.types import E4M3
from gemmforge.errors import Error, Refusal, Unavailable
from gemmforge.runtime import dispatch

DEVICE = "emulator:sm90"


@pytest.fixture
def afresh(monkeypatch, tmp_path):
    """Starts with empty caches, on so many cores, and returns what a stand-in for ptxas gets: text, thread."""

    def start(cores, verdict):
        seen = []

        def assemble(_, functions):
            strategies = [each.code.program.strategy for each in functions]
            seen.append((repr([functions[0].code.program.problem.shapeless, strategies]), threading.get_ident()))
            for each in strategies:
                verdict(each)
            return Module(seen[-1][0], b"", {}, (".ptx", ".cubin"))

        monkeypatch.setattr(type(registry.backend("sm90").assembler), "assemble", assemble)
        monkeypatch.setattr(type(registry.device(DEVICE)), "load", lambda *_: None)
        monkeypatch.setattr(pooling, "cores", lambda: cores)
        monkeypatch.setenv("GEMMFORGE_CACHE_DIR", str(tmp_path / str(cores)))
        for memory in ("_built", "_handles", "_prepared"):
            monkeypatch.setattr(dispatch, memory, {})
        return seen

    return start


def narrow_spills(strategy):
    if strategy.tile[not strategy.swap] < 32:
        raise Refusal("spills")


def test_prepare_builds_the_same_entries_once_each(afresh):
    found = []
    for cores in (1, 4):
        seen = afresh(cores, narrow_spills)
        gemmforge.prepare(np.ones((512, 256), np.float16).T, 4, bias=np.ones(512, np.float16), device=DEVICE)
        (ready,) = dispatch._prepared.values()
        found.append(([(m, each.entries[0].strategy) for m, each in ready], sorted(text for text, _ in seen)))
        assert {thread == threading.get_ident() for _, thread in seen} == {cores == 1}
    assert found[0] == found[1]


def test_a_call_gets_the_best_that_is_not_refused_whatever_befalls_a_later_one(afresh):
    a, order = np.ones((16, 256), np.float16), []

    def fourth(strategy):
        if strategy not in order:
            order.append(strategy)
        if order.index(strategy) != 3:
            raise Refusal("spills") if order.index(strategy) < 3 else Error("rejected")

    afresh(1, fourth)
    alone = gemmforge.kernel_for(a, a.T, device=DEVICE).strategy
    seen = afresh(4, fourth)
    assert gemmforge.kernel_for(a, a.T, device=DEVICE).strategy == alone == order[3]
    assert len(seen) == len(dict(seen)) == 6


def test_generate_has_the_same_entries(afresh):
    found = []
    for cores in (1, 4):
        seen = afresh(cores, narrow_spills)
        found.append([each.strategy for each in gemmforge.generate("sm90", shape="4x512x256").entries])
    assert found[0] == found[1] and len({thread for _, thread in seen}) > 1


def test_turns_of_promoted_sums_are_offered_only_where_they_fit():
    ranking = planner.rank(registry.backend("sm90"), Problem(E4M3, E4M3), ALIGNED, {"overlap": Overlap.TURNS})
    assert {each.tile[:2] for each, _ in ranking} == {(128, 128)}


def test_an_interrupt_leaves_no_queue_to_work_off(monkeypatch):
    monkeypatch.setattr(pooling, "cores", lambda: 2)
    done = []

    def lower(key):
        if key == 20:
            done.clear()
            raise KeyboardInterrupt
        return lambda: time.sleep(0.01) or done.append(key)

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        pooling.outcomes(lower, range(21))
    assert len(done) <= 2 and threading.active_count() == threads


def test_a_fault_of_the_machine_is_not_remembered(afresh):
    def full_disk(_):
        if faults:
            raise faults[0]

    faults, weights = [Unavailable("no room")], np.ones((64, 64), np.float16).T
    afresh(4, full_disk)
    with pytest.raises(Unavailable, match="no room"):
        gemmforge.prepare(weights, 1, device=DEVICE)
    faults.clear()
    gemmforge.prepare(weights, 1, device=DEVICE)
    assert dispatch._built and not any(isinstance(each, str) for each in dispatch._built.values())


def test_prepare_needs_no_thread(afresh, monkeypatch):
    def start(_):
        raise RuntimeError("can't start new thread")

    seen = afresh(2, lambda _: None)
    monkeypatch.setattr(threading.Thread, "start", start)
    gemmforge.prepare(np.ones((64, 64), np.float16).T, 1, device=DEVICE)
    assert len(seen) > 2


def test_a_thread_that_outlives_the_main_one_can_build():
    program = """
import threading
from gemmforge.core import pooling
from gemmforge.errors import Refusal

def refuse():
    raise Refusal("spills")

def serve():
    threading.main_thread().join()
    print(set(pooling.outcomes(lambda _: refuse, "ab")) <= set("ab"))  # Python 3.12 starts no thread now

threading.Thread(target=serve).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
