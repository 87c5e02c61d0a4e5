"""Generates GEMM kernels that are right at any size."""
