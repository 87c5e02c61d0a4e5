"""A new process for `interfaces.py`, which multiplies once for each shape: first_call.py WHO MxNxK ...

`gemmforge`, `torch.mm` and `Triton` set torch's tensors up, print an empty line, and wait for one, so that nothing else
runs during their turn. Then they print each product's seconds, with the import of their library in the first.
`CuPy` does what `gemmforge run` does: it draws matrices, multiplies them on the GPU and compares with f64 on the host.
"""

import sys
import time


def through_gemmforge(a, b, out):
    import gemmforge

    gemmforge.matmul(a, b, out=out)


def through_torch(a, b, out):
    sys.modules["torch"].mm(a, b, out=out)


def through_triton(a, b, out):
    import triton_peer  # by its folder, so that none of gemmforge is imported

    triton_peer.multiply(triton_peer.tiles(*out.shape)[1], a, b, out)


CALLS = {"gemmforge": through_gemmforge, "torch.mm": through_torch, "Triton": through_triton}


def timed(multiply, shapes):
    import torch

    sets = [[torch.randn(size).bfloat16().cuda() for size in ((m, k), (n, k), (m, n))] for m, n, k in shapes]
    torch.cuda.synchronize()
    input("\n")
    for a, b, out in sets:
        start = time.perf_counter()
        multiply(a, b.T, out)
        torch.cuda.synchronize()
        print(time.perf_counter() - start)
        torch.testing.assert_close(out[-1].cpu().float(), b.cpu().float() @ a[-1].cpu().float(), rtol=0.02, atol=1)
    print(flush=True)


def checked(m, n, k):
    import cupy
    import numpy as np

    a, b = (np.random.default_rng(0).standard_normal((rows, k), "f").astype(np.float16) for rows in (m, n))
    result = (cupy.asarray(a) @ cupy.asarray(b).T).get()
    np.testing.assert_allclose(result, a.astype("d") @ b.astype("d").T, rtol=0.01, atol=0.5)


if __name__ == "__main__":
    who, shapes = sys.argv[1], [tuple(map(int, each.split("x"))) for each in sys.argv[2:]]
    checked(*shapes[0]) if who == "CuPy" else timed(CALLS[who], shapes)
