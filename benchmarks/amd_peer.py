"""Triton's GEMMs, compiled without a GPU, for the AMD benchmarks to compare with."""

import triton
import triton.language as tl

TILE = (256, 256, 64)


@triton.jit
def gemm(a, b, d, m, n, k, lda, ldb, ldd, TILE: tl.constexpr, MASK_K: tl.constexpr):
    """D = A @ B in the layout rcr. Without MASK_K it serves only multiples of the tile's depth."""
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    depths = tl.arange(0, TILE[2])
    in_a = (rows % m)[:, None] * lda + depths[None, :]
    in_b = (columns % n)[None, :] * ldb + depths[:, None]
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, k, TILE[2]):
        if MASK_K:
            x = tl.load(a + in_a, depths[None, :] < k - first, 0)
            y = tl.load(b + in_b, depths[:, None] < k - first, 0)
        else:
            x, y = tl.load(a + in_a), tl.load(b + in_b)
        total = tl.dot(x, y, total)
        a += TILE[2]
        b += TILE[2]
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * ldd + columns[None, :], total.to(tl.bfloat16), inside)


@triton.jit
def tensor_gemm(a, b, d, m, n, k, lda, ldb, ldd, TILE: tl.constexpr, MASK_K: tl.constexpr):
    """The same through tensor descriptors, which serve any k."""
    row, column = tl.program_id(0) * TILE[0], tl.program_id(1) * TILE[1]
    a_tiles = tl.make_tensor_descriptor(a, (m, k), (lda, 1), (TILE[0], TILE[2]))
    b_tiles = tl.make_tensor_descriptor(b, (n, k), (ldb, 1), (TILE[1], TILE[2]))
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, k, TILE[2]):
        total = tl.dot(a_tiles.load([row, first]), b_tiles.load([column, first]).T, total)
    rows, columns = row + tl.arange(0, TILE[0])[:, None], column + tl.arange(0, TILE[1])[None, :]
    tl.store(d + rows * ldd + columns, total.to(tl.bfloat16), (rows < m) & (columns < n))


def compile_triton(mask_k: bool, arch="gfx950", tile=TILE, waves=4, function=gemm, stages=2):
    """With every hint that a call on aligned tensors below 2 GiB gives, and no cache."""
    constants = {"TILE": tile, "MASK_K": mask_k}
    signature = dict.fromkeys("abd", "*bf16") | dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldd"), "i32")
    hints = {(i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (i < 3) for i in range(len(signature))}
    source = triton.compiler.ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
    options = {"num_warps": waves, "num_stages": stages, "matrix_instr_nonkdim": 16}
    target = triton.backends.compiler.GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        return triton.compile(source, target, options)
