"""A small library for a workload: kernels that its problems share, and a dispatcher for any size, in C."""
