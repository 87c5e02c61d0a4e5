"""New processes for `interfaces.py`.

first_call.py calls MxNxK ...   the seconds of each library's first products, from empty caches and again, as JSON
first_call.py check MxNxK       what `gemmforge run` does, with CuPy: draws, multiplies, and compares with f64
"""

import json
import multiprocessing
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
CACHES = ("cold", "warm")


def timed(who, cache, shapes, gates, results):
    """The first time has the library's import in it, but not torch's nor CUDA's start."""
    import torch

    sets = [[torch.randn(size).bfloat16().cuda() for size in ((m, k), (n, k), (m, n))] for m, n, k in shapes]
    torch.cuda.synchronize()
    times = []
    for turn, gate in zip(CACHES, gates, strict=True):
        gate.wait(120)
        for a, b, out in sets * (turn == cache):
            start = time.perf_counter()
            CALLS[who](a, b.T, out)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    for a, b, out in sets:
        torch.testing.assert_close(out[-1].cpu().float(), b.cpu().float() @ a[-1].cpu().float(), rtol=0.02, atol=1)
    results.put((f"{cache} {who}", times))


def calls(shapes):
    """The libraries run side by side, each in a process that is forked once torch is imported."""
    import torch  # noqa: F401

    context, runs = multiprocessing.get_context("fork"), [(who, cache) for cache in CACHES for who in CALLS]
    gates, results = [context.Barrier(len(runs)) for _ in CACHES], context.Queue()
    for each in runs:
        context.Process(target=timed, args=(*each, shapes, gates, results), daemon=True).start()
    print(json.dumps(dict(results.get(timeout=120) for _ in runs)))


def check(shapes):
    import cupy
    import numpy as np

    ((m, n, k),) = shapes
    a, b = (np.random.default_rng(0).standard_normal((rows, k), "f").astype(np.float16) for rows in (m, n))
    result = (cupy.asarray(a) @ cupy.asarray(b).T).get()
    np.testing.assert_allclose(result, a.astype("d") @ b.astype("d").T, rtol=0.01, atol=0.5)


if __name__ == "__main__":
    {"calls": calls, "check": check}[sys.argv[1]]([tuple(map(int, each.split("x"))) for each in sys.argv[2:]])
