"""Linear layers that multiply with gemmforge."""

import importlib
import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gemmforge.errors import RequestError
from gemmforge.runtime.request import DEFAULTS, Options
from gemmforge.torch.op import cast, product

Model = TypeVar("Model", bound=nn.Module)


def affine(x: Tensor, matrix: Tensor, bias: Tensor | None, run_on: str | None) -> Tensor:
    """x @ matrix + bias as one product, however x's leading dimensions are strided."""
    if x.is_nested:
        return _nested(x, matrix, bias, run_on)
    rows = x.contiguous() if x.dim() > 2 else x
    return product(rows, matrix, None, bias, 1.0, 0.0, DEFAULTS if run_on is None else Options(device=run_on))


def _nested(x: Any, *rest: Any) -> Tensor:
    """`torch.nn.TransformerEncoder` nests a padded batch by itself."""
    if x.layout == torch.jagged:
        values = affine(x.values(), *rest)
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), x._ragged_idx)
    items = x.unbind()
    results = affine(torch.cat(items), *rest).tensor_split(list(itertools.accumulate(map(len, items[:-1]))))
    return torch.nested.as_nested_tensor(list(results))


@torch.fx.wrap
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, run_on: str | None) -> Tensor:
    # Cast first: the other way round, Inductor transposes the weight's gradient there and back in memory.
    return affine(x, cast(weight).t(), bias, run_on)


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the bias added inside the product's kernel.

    `run_on` names the gemmforge device for a layer on the CPU, such as `"emulator:gfx950"`.
    """

    def __init__(self, *arguments: Any, run_on: str | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.run_on = run_on

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias, self.run_on)

    def _get_name(self) -> str:
        return "gemmforge.torch.Linear"


def swap_linear(model: Model, run_on: str | None = None) -> Model:
    """Makes every `torch.nn.Linear` and Hugging Face `Conv1D` in the model use gemmforge, and returns the model.

    Each layer stays the same object, so parameters, tied weights, hooks, optimizers and checkpoints are untouched.
    Subclasses keep their own `forward`.
    """
    if not isinstance(model, nn.Module):
        raise RequestError(f"model is a torch.nn.Module, not a {type(model).__name__}")
    for layer in model.modules():
        kind = type(layer)
        if kind in (nn.Linear, Linear):
            layer.__class__ = Linear
        elif kind.__name__ == "Conv1D" and kind.__module__ in ("transformers.pytorch_utils", "gemmforge.torch.conv1d"):
            layer.__class__ = importlib.import_module("gemmforge.torch.conv1d").Conv1D
        else:
            continue
        vars(layer)["run_on"] = run_on
    return model
