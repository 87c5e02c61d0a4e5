"""Quantized matrices as users hold them."""

from gemmforge.quantized.matrix import Quantized

__all__ = ["Quantized"]
