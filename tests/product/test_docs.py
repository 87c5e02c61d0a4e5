"""The examples in the manual, and the expert layers, run as they are written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["epilogues.md", "usage.md"])
def test_a_pages_examples(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert len(blocks) > 3
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize("arch", ["gfx950", "sm90", "xe2"])
def test_expert_layers_match_torch(arch, request):
    pytest.importorskip("torch")
    if arch != "sm90" and not request.config.getoption("gemmforge_full"):
        pytest.skip("needs the full run")
    main = runpy.run_path(str(ROOT / "examples" / "experts.py"))["main"]
    assert main(["--small", "--device", f"emulator:{arch}"]) == 0
