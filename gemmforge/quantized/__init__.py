"""Quantized matrices as users hold them."""

from gemmforge.quantized.matrix import Quantized
from gemmforge.quantized.prepacking import prepack
from gemmforge.quantized.quantizing import quantize

__all__ = ["Quantized", "prepack", "quantize"]
