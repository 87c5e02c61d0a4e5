"""A full disk, a kill, a file in the way and a cache past its size: nothing is lost, and the cause is named."""

import contextlib
import os
import resource
import stat
import sys
from pathlib import Path

import pytest

import gemmforge
from gemmforge import storage
from gemmforge.machine import toolchain
from gemmforge.runtime import cache, winners
from gemmforge_nvidia_hopper.assembler import _ptxas


@contextlib.contextmanager
def disk_with_room_for(size):
    """In each file. Python ignores the signal, so a write fails as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def kernels(toy):
    return gemmforge.generate("toy"), gemmforge.generate("toy", strategy="stages=3")


def test_a_full_disk_leaves_the_earlier_kernel_whole(kernels, tmp_path):
    saved = kernels[0].save(tmp_path / "out", "gemm")
    before = contents(saved.parent)
    with pytest.raises(gemmforge.RequestError, match=r"write .*gemm\.[ch]: File too large"), disk_with_room_for(1000):
        kernels[1].save(saved.parent, "gemm")
    assert contents(saved.parent) == before


@pytest.mark.parametrize("renames", range(5))
@pytest.mark.parametrize("earlier", [False, True])
def test_after_a_kill_a_kernel_is_whole_or_refused_and_can_be_saved_again(
    kernels, tmp_path, monkeypatch, earlier, renames
):
    if earlier:
        kernels[0].save(tmp_path, "gemm")
    steps = iter([Path.replace] * renames + [lambda *_: sys.exit()])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", lambda *paths: next(steps)(*paths))
        kernels[1].save(tmp_path, "gemm")
    if earlier and not renames:
        assert gemmforge.load(tmp_path / "gemm.json") == kernels[0]
    else:
        with pytest.raises(gemmforge.RequestError, match="generate the kernel again" if earlier else "cannot read"):
            gemmforge.load(tmp_path / "gemm.json")
    assert gemmforge.load(kernels[1].save(tmp_path, "gemm")) == kernels[1]


@pytest.mark.parametrize("file", ["main.c", "main.h", "main.json", "main.s"])
def test_a_users_own_file_is_not_overwritten(kernels, tmp_path, file):
    (folder := tmp_path / "out").mkdir()
    (folder / file).write_text("/* calls gemmforge */")
    with pytest.raises(gemmforge.RequestError, match=f"{file} is not a file that gemmforge generated"):
        kernels[0].save(folder, "main")
    assert contents(folder) == {file: b"/* calls gemmforge */"}


def test_links_and_pipes_are_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        storage.write({link: b"one", pipe: b"two"})
        assert (reader.read(), (tmp_path / "file").read_bytes()) == (b"two", b"one")
    assert link.is_symlink() and stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "weights.bin").open("wb") as sparse:
        sparse.truncate(storage.MAX_BYTES + 1)
    for use in (gemmforge.load, winners.append):
        with pytest.raises(gemmforge.RequestError, match="larger than the limit of 256 MiB"):
            use(path)


def test_a_full_disk_leaves_no_half_line_in_the_tuning_file(tmp_path):
    first, second = (f'{{"format": "{winners.FORMAT}", "units": {units}}}' for units in (1, 2))
    winners.append(file := tmp_path / "tuning.jsonl", first)
    with pytest.raises(gemmforge.RequestError, match=r"write .*jsonl: File too"), disk_with_room_for(len(first) + 9):
        winners.append(file, second)
    assert file.read_text() == first + "\n"


def test_a_full_disk_leaves_nothing_in_the_cache(toy):
    with pytest.warns(RuntimeWarning, match=r"its cache in .* \(File too large\)"), disk_with_room_for(100):
        kernel = gemmforge.generate("toy")
    assert kernel.binary and not contents(cache.directory())


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [
        ("ulimit -f 1; trap '' XFSZ", "cut short"),
        ("ulimit -f 1", "stopped"),
        ("echo No space left on device >&2; exit 1", "No space left"),
    ],
)
def test_an_assembler_without_room_gives_no_binary_and_no_verdict(prelude, cause):
    text = ".version 8.4\n.target sm_90a\n.address_size 64\n.visible .entry a() { ret; }"
    command = ["sh", "-c", f'{prelude}; exec "$0" -arch=sm_90a a.ptx -o a.cubin', _ptxas()]
    with pytest.raises(gemmforge.Unavailable, match=f"{cause}.* TMPDIR"):
        toolchain.run("a.ptx", text, [command], "a.cubin")


def test_the_cache_keeps_to_its_size_and_to_what_is_used(toy, monkeypatch):
    monkeypatch.setenv(cache.SIZE_VARIABLE, "1")
    storage.write({cache.directory() / "notes.txt": b"a user's", cache.directory() / f".{'0' * 32}.tmp": b"a kill's"})
    for number in range(30):
        cache.write(str(number), "x" * 100_000)
        for path in cache.directory().iterdir():  # a second passes
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.read("0")
    kept = contents(cache.directory())
    assert [number for number in range(30) if cache.read(str(number))] == [0, *range(21, 30)]
    assert len(kept) == 11 and "notes.txt" in kept and sum(map(len, kept.values())) <= 1 << 20
