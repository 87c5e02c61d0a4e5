"""gemmforge for torch: the operator `torch.ops.gemmforge.matmul`, and linear layers that use it."""

from gemmforge.torch.front import arrays, matmul, operand
from gemmforge.torch.layers import Linear, swap_linear

__all__ = ["Linear", "arrays", "matmul", "operand", "swap_linear"]
