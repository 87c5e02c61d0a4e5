"""gemmforge for torch: the operator `torch.ops.gemmforge.matmul`, and linear layers that use it."""

from gemmforge.torch.front import arrays, listed, matmul, operand
from gemmforge.torch.layers import Linear, swap_linear

__all__ = ["Linear", "arrays", "listed", "matmul", "operand", "swap_linear"]
