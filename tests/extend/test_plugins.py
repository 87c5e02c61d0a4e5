"""A third party's paths through docs/plugins.md. The page's own commands and code are what runs."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmforge
from gemmforge import registry, scaffold
from gemmforge_amd_common.assembler import assemble

ROOT = Path(__file__).parents[2]
NEW = "v_mfma_f32_16x16x64_bf16"


def section(title):
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    return next(part for part in re.split(r"\n#{2,} ", page) if part.startswith(title))


def commands(title):
    return re.search(r"```sh\n(.*?)```", section(title), re.S)[1].splitlines()


def replace_file(user, title):
    path, code = re.search(r"```python\n# (\S+)\n(.*?)```", section(title), re.S).groups()
    assert (user.folder / path).exists()
    (user.folder / path).write_text(code)


@pytest.fixture
def scaffolded(tmp_path, monkeypatch):
    """Registers a new plugin in this process."""
    names = []

    def make(name, like=None):
        scaffold.write(tmp_path, name, like)
        monkeypatch.syspath_prepend(tmp_path / name)
        registry.register(__import__(f"gemmforge_{name.lower().replace('-', '_')}"), name)
        names.append(name)

    yield make
    for name in names:
        registry.unregister(name)


def test_a_new_family_installs_and_conforms(user):
    *first, run, conform = commands("A chip of a new family")
    for line in first:
        user.type(line)
    assert sum(len(path.read_text().splitlines()) for path in user.folder.glob("acme/*/*.py")) < 600
    assert user.json(run).items() >= {"passed": True, "emulated": False, "arch": "acme"}.items()
    report = user.json(f"{conform} --shard 1/20")
    assert report["passed"] > 30 and not report["failed"] and report["devices"][0]["level"] == "run"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_host_plugin_converts_every_value(scaffolded, dtype):
    name = f"My-{np.dtype(dtype).name}"
    scaffolded(name)
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)[:, None]
    with np.errstate(all="ignore"):
        for factor in (1, 1.5, 0.75):  # the last two round, with ties, into the subnormals and to infinity
            product = gemmforge.matmul(every, np.full((1, 1), factor, dtype), device=f"{name}:0")
            expected = (every.astype(np.float32) * np.float32(factor)).astype(dtype)
            np.testing.assert_array_equal(product.astype(np.float32), expected.astype(np.float32))


def test_the_tutorial(user):
    *first, run = commands("1.")
    for line in first:
        user.type(line)
    assert user.json(run).items() >= {"passed": True, "emulated": True, "arch": "mychip"}.items()
    for step in ("2.", "3."):
        replace_file(user, step)
        assert re.search(r"fails with `(.*?)`", section(step))[1] in user.type(run, status=1).stderr
    replace_file(user, "4.")

    run, explain, conform = commands("5.")
    assert NEW in user.json(run)["strategy"]
    assert NEW in user.json(f"{explain} --shape 64x64x512")["main_loop"]["instructions"]
    assert user.json(f"{conform} --case atom={NEW}")["passed"] >= 2

    target = user.folder / "mychip/gemmforge_mychip/target.py"
    target.write_text(
        target.read_text().replace("(4, ROW, 4)], register=[(4, ROW, 1)]", "(4, ROW, 1)], register=[(4, ROW, 4)]")
    )
    assert "wrong" in user.type(run, status=1).stderr


@pytest.mark.parametrize("operands", ["a[8:11], v[4:7], v[100:103], a[8:11]", "v[0:3], a[4:7], v[12:15], v[16:19]"])
def test_the_tutorials_encoding_is_llvms_for_a_real_instruction(operands):
    scope = {"re": re}
    exec(re.search(r"def words.*?\n\n", section("3."), re.S)[0], scope)
    assert assemble(scope["words"](0x35, operands), "gfx950") == assemble(
        f"v_mfma_f32_16x16x32_bf16 {operands}", "gfx950"
    )


@pytest.mark.parametrize("like", ["h100", "xe2", "derived"])
def test_every_family_can_be_derived_from(scaffolded, like):
    if like == "derived":
        scaffolded(like, "gfx1201")
    scaffolded(name := f"like_{like}", like)
    a = (np.arange(19 * 40).reshape(19, 40) % 5).astype(ml_dtypes.bfloat16)
    product = gemmforge.matmul(a, a.T, out_dtype="f32", device=f"emulator:{name}")
    np.testing.assert_array_equal(product, a.astype(np.float32) @ a.astype(np.float32).T)
    assert registry.device(f"{name}:0").arch == name


@pytest.mark.parametrize(
    ("name", "like", "message"),
    [
        *((name, None, "is not a name") for name in ("", "../up", "my chip", "9lives", "a:0", "trailing-", "é")),
        *((name, None, "has the name") for name in ("gfx950", "H100", "cuda", "emulator", "amd-common")),
        ("mine", None, "is there already"),
        ("fresh", "gfx951", "did you mean gfx950"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, name, like, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").touch()
    with pytest.raises(gemmforge.RequestError, match=message):
        scaffold.write(tmp_path, name, like)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "notes"]


def test_the_examples_replace_an_allocator_and_add_an_edge_strategy(user):
    def vgprs(assembly):
        tuples = re.findall(r"\bv\[?(\d+)(?::(\d+))?", assembly)
        return {number for first, last in tuples for number in range(int(first), int(last or first) + 1)}

    options = "--shape 67x35x129 --strategy routes=staged,edges=clamp/clamp/auto,split=1,stream=no,teams=1"
    user.install(ROOT / "examples/plugins/clamp")
    explained = user.json(f"gemmforge explain --arch gfx950 {options}")
    assert "global_load_ushort" in explained["main_loop"]["instructions"] and "exec" not in explained["assembly"]
    assert vgprs(explained["assembly"]) >= {8, 9, 10, 11}

    user.install(ROOT / "examples/plugins/reserve")
    assert vgprs(user.json(f"gemmforge explain --arch gfx950 {options}")["assembly"]).isdisjoint({8, 9, 10, 11})
    report = user.json("gemmforge conform --device emulator:gfx950 --case edge=clamp")
    assert report["passed"] >= 5 and not report["skipped"]
