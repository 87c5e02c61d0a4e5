"""The example, at a tiny size, on generated kernels in an emulator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_gpt2_learns_as_it_does_with_torch():
    pytest.importorskip("torch")
    sizes = "--layers 1 --width 64 --vocabulary 131 --context 16 --batch 1 --steps 1"
    example = Path(__file__).parents[2] / "examples" / "train_gpt2.py"
    command = [sys.executable, example, *sizes.split(), "--modes", "eager", "--emulator", "gfx950", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    losses = json.loads(done.stdout)["eager"]["losses"]
    assert len(losses["torch"]) == 3 and losses["gemmforge"] == pytest.approx(losses["torch"], rel=1e-3)
