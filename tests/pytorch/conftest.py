"""The runtime's toy chip, which multiplies any type at the addresses that it is given."""

import runpy
from pathlib import Path

import pytest

from gemmforge.emulation.memory import poisoned

product = runpy.run_path(str(Path(__file__).parents[1] / "product" / "conftest.py"))
toy, interpreter = product["toy"], product["interpreter"]


@pytest.fixture(params=["mirrored", "resident"])
def chip(request, toy, monkeypatch):
    """It is the default device. With `resident`, CPU tensors take the path of tensors on a GPU."""
    import torch

    from gemmforge.torch import eager, eager_lists, tensors

    torch.manual_seed(0)
    monkeypatch.setattr(eager, "_recipes", {})
    monkeypatch.setattr(eager, "_shortcuts", {})
    monkeypatch.setattr(eager, "_scales", {})
    monkeypatch.setattr(eager_lists, "_known", {})
    monkeypatch.setattr(tensors.registry, "device", lambda name: toy.chip)
    if getattr(request, "param", "") == "resident":
        monkeypatch.setattr(tensors.TorchArrays, "resident", True)
        monkeypatch.setattr(tensors.TorchArrays, "workspace", lambda _, size: torch.from_numpy(poisoned(size)))
        monkeypatch.setattr(eager, "_current_device", lambda: None)
        monkeypatch.setattr(eager, "_allocate", torch._C._dynamo.guards._empty_strided_cpu)
    return toy.chip
