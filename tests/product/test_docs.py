"""The manual: its examples run as they are written, and its links lead somewhere."""

import contextlib
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest

from gemmforge import cli, isolation, jobs, registry

ROOT, STAND_INS = Path(__file__).parents[2], Path(__file__).with_name("stand_ins")
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
OWN_TESTS = {"plugins.md"}  # tests/extend types it into a shell
EMULATOR = "emulator:gfx950"
FILES = {
    "gemms.log": "hipblaslt-bench -m 8 -n 64 -k 64 --transA T -r bf16_r\n",
    "shapes.csv": "m,n,k\n8,64,64\n",
}
C_NAMES = "int64_t m, int64_t n, int64_t k, void *a, void *b, void *d, void *workspace, hipStream_t stream"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def having(language):
    return [page for page in PAGES if page not in OWN_TESTS and blocks(page, language)]


class Started(BaseException):
    """A long command has taken its options, and is about to run its first job."""


def start(*_, **__):
    raise Started


ON_GPU = [page for page in having("python") if 'device="cuda"' in "".join(blocks(page, "python"))]


@pytest.mark.parametrize(("page", "gpu"), [*((x, False) for x in having("python")), *((x, True) for x in ON_GPU)])
def test_python(page, gpu, monkeypatch, tmp_path):
    """Without a GPU, its tensors are small ones on the CPU."""
    monkeypatch.chdir(tmp_path)
    code, scope = "\n".join(blocks(page, "python")), {}
    if gpu and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    if page in ON_GPU and not gpu:
        pytest.importorskip("torch")
        code = re.sub(r"\b\d{3,}\b", lambda size: str(int(size[0]) % 29 + 2), code.replace('"cuda"', '"cpu"'))
        monkeypatch.setattr(registry, "device", lambda name, usual=registry.device: usual(name or EMULATOR))
    exec(compile(code, page, "exec"), scope)
    for name in (name for name in scope if name.startswith("test_")):
        scope[name](registry.device(EMULATOR))


def command(words, monkeypatch, capsys):
    """The suite, the doctor and the tuner have tests of their own, and here only start: on an emulator, for a GPU."""
    if words[0] == "bench":
        monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", start)
    if words[0] in ("conform", "doctor", "tune"):
        words = [re.sub(r"^(cuda|hip|opencl):\d$", EMULATOR, word) for word in words]
        words += ["--device", EMULATOR] * {"--device", "--replay"}.isdisjoint(words)
        monkeypatch.setattr(isolation.Child, "call", start)
        monkeypatch.setattr(jobs.Runner, "call", start)
        monkeypatch.setattr("gemmforge_conformance.suite.select", start)
        monkeypatch.setattr("gemmforge_conformance.doctor.replay", start)
    with contextlib.suppress(Started):
        with pytest.raises(SystemExit) as stopped:
            cli.main(words + ["--workers", "1"] * (words[0] == "generate"))
        assert stopped.value.code == 0 or "need Triton" in capsys.readouterr().err, words


@pytest.mark.parametrize("page", having("sh"))
def test_commands_and_c(page, monkeypatch, tmp_path, capsys):
    """Installing and CMake are in test_install.py and tests/library."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    lines = (line for block in blocks(page, "sh") for line in block.splitlines() if not line.startswith("cd "))
    for program, *words in filter(None, (shlex.split(x, comments=True) for line in lines for x in line.split("&&"))):
        if Path(program).name == "gemmforge":
            with monkeypatch.context() as patch:
                command(words, patch, capsys)
        elif program == "cc":
            subprocess.run([program, "-fsyntax-only", "-I", STAND_INS, *words], check=True)
    for include, _, body in (block.partition("\n") for block in blocks(page, "c")):
        Path("example.c").write_text(f"{include}\nvoid example({C_NAMES}) {{{body}}}")
        subprocess.run(["cc", "-fsyntax-only", "-Werror", "-I", STAND_INS, "-Igenerated", "example.c"], check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (file, anchor)


@pytest.mark.parametrize("arch", ["gfx950", "sm90", "xe2"])
def test_expert_layers_match_torch(arch, request):
    pytest.importorskip("torch")
    if arch != "sm90" and not request.config.getoption("gemmforge_full"):
        pytest.skip("needs the full run")
    main = runpy.run_path(str(ROOT / "examples" / "experts.py"))["main"]
    assert main(["--small", "--device", f"emulator:{arch}"]) == 0
