"""Triton's GEMMs, compiled without a GPU, to compare with. As a script it compiles one: triton_gemms.py ARCH"""

import struct
import sys

import triton
import triton.language as tl

TILE = (256, 256, 64)
HOPPER = ((128, 256, 64), 8)  # a tile and waves


@triton.jit
def gemm(a, b, d, m, n, k, lda, ldb, ldd, TILE: tl.constexpr, MASK_K: tl.constexpr, LAYOUT: tl.constexpr):
    """D = A @ B, with D in rows. Without MASK_K it serves only multiples of the tile's depth."""
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    depths = tl.arange(0, TILE[2])
    if LAYOUT == "rcr" or LAYOUT == "rrr":
        in_a, step_a = (rows % m)[:, None] * lda + depths[None, :], TILE[2]
    else:
        in_a, step_a = (rows % m)[:, None] + depths[None, :] * lda, TILE[2] * lda
    if LAYOUT == "rcr" or LAYOUT == "ccr":
        in_b, step_b = (columns % n)[None, :] * ldb + depths[:, None], TILE[2]
    else:
        in_b, step_b = (columns % n)[None, :] + depths[:, None] * ldb, TILE[2] * ldb
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, k, TILE[2]):
        if MASK_K:
            x = tl.load(a + in_a, depths[None, :] < k - first, 0)
            y = tl.load(b + in_b, depths[:, None] < k - first, 0)
        else:
            x, y = tl.load(a + in_a), tl.load(b + in_b)
        total = tl.dot(x, y, total)
        a += step_a
        b += step_b
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * ldd + columns[None, :], total.to(tl.bfloat16), inside)


@triton.jit
def tensor_gemm(a, b, d, m, n, k, lda, ldb, ldd, TILE: tl.constexpr, MASK_K: tl.constexpr, LAYOUT: tl.constexpr):
    """The same through tensor descriptors, which serve any k."""
    row, column = tl.program_id(0) * TILE[0], tl.program_id(1) * TILE[1]
    a_tiles = tl.make_tensor_descriptor(a, (m, k), (lda, 1), (TILE[0], TILE[2]))
    if LAYOUT == "rcr":
        b_tiles = tl.make_tensor_descriptor(b, (n, k), (ldb, 1), (TILE[1], TILE[2]))
    else:
        tl.static_assert(LAYOUT == "rrr")
        b_tiles = tl.make_tensor_descriptor(b, (k, n), (ldb, 1), (TILE[2], TILE[1]))
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, k, TILE[2]):
        x = a_tiles.load([row, first])
        y = b_tiles.load([column, first]).T if LAYOUT == "rcr" else b_tiles.load([first, column])
        total = tl.dot(x, y, total)
    rows, columns = row + tl.arange(0, TILE[0])[:, None], column + tl.arange(0, TILE[1])[None, :]
    tl.store(d + rows * ldd + columns, total.to(tl.bfloat16), (rows < m) & (columns < n))


@triton.jit
def narrow_gemm(a, b, d, sa, sb, m, n, k, lda, ldb, lds, TILE: tl.constexpr, CODES: tl.constexpr, MX: tl.constexpr):
    """In the layout rcr, with a row's scales side by side. TILE's depth and the leading dimensions are in bytes."""
    DEPTH: tl.constexpr = TILE[2] * (2 if CODES == "e2m1" else 1)
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    depths, blocks = tl.arange(0, TILE[2]), tl.arange(0, DEPTH // 32)
    in_a, in_b = (rows % m)[:, None] * lda + depths[None, :], (columns % n)[None, :] * ldb + depths[:, None]
    in_sa, in_sb = (rows % m)[:, None] * lds + blocks[None, :], (columns % n)[:, None] * lds + blocks[None, :]
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for _ in range(0, k, DEPTH):
        x, y = tl.load(a + in_a), tl.load(b + in_b)
        if MX:
            total = tl.dot_scaled(x, tl.load(sa + in_sa), CODES, y, tl.load(sb + in_sb), CODES, total)
        else:
            total = tl.dot(x, y, total)
        a += TILE[2]
        b += TILE[2]
        sa += DEPTH // 32
        sb += DEPTH // 32
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16), inside)


@triton.jit
def block_gemm(a, b, d, sa, sb, m, n, k, lda, ldb, lds, TILE: tl.constexpr):
    """fp8 with f32 scales on blocks of 1×128 and 128×128. The tile is 128 deep."""
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    depths = tl.arange(0, TILE[2])
    in_a, in_b = (rows % m)[:, None] * lda + depths[None, :], (columns % n)[None, :] * ldb + depths[:, None]
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for _ in range(0, k, TILE[2]):
        left = tl.load(sa + rows % m * lds)
        if TILE[1] == 128:
            factors = (left * tl.load(sb + tl.program_id(1) * lds))[:, None]
        else:
            factors = left[:, None] * tl.load(sb + columns % n // 128 * lds)[None, :]
        total += tl.dot(tl.load(a + in_a), tl.load(b + in_b)) * factors
        a += TILE[2]
        b += TILE[2]
        sa += 1
        sb += 1
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(d + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16), inside)


def compiled(arch, tile=TILE, waves=4, function=gemm, stages=2, side=16, odd=False, types=(), **constants):
    """With every hint that a call on tensors below 2 GiB gives: with `odd` sizes, none of the numbers."""
    constants = {"TILE": tuple(map(tl.constexpr, tile)), "MASK_K": False, "LAYOUT": "rcr"} | constants
    constants = {name: constants[name] for name in function.arg_names if name.isupper()}
    pointers = dict.fromkeys("abd", "*bf16") | dict(types)
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in function.arg_names}
    hints = {
        (place,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (name in pointers and arch != "sm90")
        for place, name in enumerate(signature)
        if name in pointers or not (odd or name in constants)
    }
    options = {"num_warps": waves, "num_stages": stages} | ({} if arch == "sm90" else {"matrix_instr_nonkdim": side})
    chip = ("cuda", 90, 32) if arch == "sm90" else ("hip", arch, 64 if arch.startswith("gfx9") else 32)
    source = triton.compiler.ASTSource(function, signature, constants, hints)
    return triton.compile(source, triton.backends.compiler.GPUTarget(*chip), options)


def arguments(kernel, size: int) -> bytes:
    """Packed, for dense square matrices that lie far apart."""
    kinds = kernel.src.signature.values()
    pointers, numbers = sum(kind[0] == "*" for kind in kinds), sum(kind == "i32" for kind in kinds)
    return struct.pack(f"{pointers}q{numbers}i", *(place + 1 << 40 for place in range(pointers)), *[size] * numbers)


if __name__ == "__main__":
    compiled(sys.argv[1], *(HOPPER if sys.argv[1] == "sm90" else ()), MASK_K=True)
