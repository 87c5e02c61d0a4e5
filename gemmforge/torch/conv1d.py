"""Hugging Face's linear layer with a k×n weight, as in GPT-2. Imported only for a model that has one."""

from torch import Tensor, fx
from transformers import pytorch_utils  # type: ignore[import-not-found,unused-ignore]

from gemmforge.torch.layers import affine

fx.wrap("affine")


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc,unused-ignore]
    run_on: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        return affine(x, self.weight, self.bias, self.run_on)
