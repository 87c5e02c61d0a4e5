# mypy: ignore-errors
"""Triton as most people use it: one masked loop over k, in a few tiles. Also a kernel that only reads its inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

Tile = tuple[int, int, int, int, int]  # m, n, k, warps, stages


def tiles(m: int, n: int, size: int = 2) -> list[Tile]:
    """For elements of `size` bytes."""
    return [
        (rows, columns, depth * 2 // size, *rest) for rows, columns, depth, *rest in _tiles(m, n) if depth >= 8 * size
    ]


def _tiles(m: int, n: int) -> list[Tile]:
    """Rows that are not aligned take a register for each element, so the smaller tiles are the ones for them."""
    if min(m, n) > 256:
        return [
            (128, 256, 64, 8, 3),
            (128, 128, 64, 8, 4),
            (128, 128, 32, 8, 4),
            (128, 64, 64, 8, 4),
            (64, 64, 64, 4, 4),
        ]
    rows, columns = (min(64, max(16, triton.next_power_of_2(size))) for size in (m, n))
    found = [(rows, 128, 64, 8, 4), (rows, columns, 64, 4, 4), (rows, columns, 128, 8, 4)]
    return list(dict.fromkeys([*found, (min(rows, 32), min(columns, 32), 256, 4, 3)]))


@triton.jit
def _product(
    a,
    b,
    d,
    m,
    n,
    k,
    a_m,
    a_k,
    b_k,
    b_n,
    d_m,
    d_n,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
):
    band_tiles = 8 * tl.cdiv(n, N)  # bands of eight rows of tiles share B in the cache
    top, within = tl.program_id(0) // band_tiles * 8, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(m, M) - top, 8)
    rows = ((top + within % height) * M + tl.arange(0, M))[:, None].to(INDEX)
    columns = (within // height * N + tl.arange(0, N))[None, :].to(INDEX)
    depth = tl.arange(0, K).to(INDEX)
    a += rows * a_m + depth[None, :] * a_k
    b += columns * b_n + depth[:, None] * b_k
    total = tl.zeros((M, N), SUM)
    for done in range(0, k, K):
        left = tl.load(a, (rows < m) & (depth[None, :] < k - done), 0.0)
        right = tl.load(b, (columns < n) & (depth[:, None] < k - done), 0.0)
        total = tl.dot(left, right, total, PRECISION, out_dtype=SUM)
        a += K * a_k
        b += K * b_k
    where = d + rows * d_m + columns * d_n
    tl.store(where, total.to(d.dtype.element_ty), (rows < m) & (columns < n))


def multiply(tile: Tile, a: Tensor, b: Tensor, out: Tensor) -> None:
    (m, n), k = out.shape, a.shape[1]
    grid = (triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]),)
    strides = (*a.stride(), *b.stride(), *out.stride())
    index = tl.int64 if max(m * k, k * n, m * n) >= 1 << 31 else tl.int32
    sums = tl.float64 if a.dtype == torch.float64 else tl.float32
    precision = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    _product[grid](
        a, b, out, m, n, k, *strides, *tile[:3], index, sums, precision, num_warps=tile[3], num_stages=tile[4]
    )


@triton.jit
def _read(a, b, d, a_size, b_size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(a + at, at < a_size, 0.0).to(tl.float32) + tl.load(b + at, at < b_size, 0.0).to(tl.float32)
    tl.store(d + at * 0, total.to(d.dtype.element_ty), total > 1e30)  # never, but the loads must be made


def read(a: Tensor, b: Tensor, out: Tensor) -> None:
    sizes = [each.numel() // 16 * 16 for each in (a, b)]  # whole vectors
    _read[(max(1, triton.cdiv(max(sizes), 4096)),)](a, b, out, *sizes, 4096, num_warps=8)
