"""What only a GPU can show. Small integers make every result exact."""

import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gemmforge

torch = pytest.importorskip("torch")
pytest.importorskip("gemmforge.torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHAPES = [(256, 256, 256), (255, 257, 253)]


def integers(*shape, device="cuda", dtype=torch.bfloat16):
    return torch.randint(-1, 2, shape, device=device).to(dtype)


def operands(shape, **keywords):
    m, n, k = shape
    return integers(m, k, **keywords), integers(n, k, **keywords).T


def exact(a, b):
    return (a.float() @ b.float()).to(a.dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_launches_follow_the_addresses_without_a_wait(shape):
    pairs = [operands(shape) for _ in range(80)] * 2
    gemmforge.matmul(*pairs[0])
    torch.cuda._sleep(1 << 30)
    results = [gemmforge.matmul(a, b) for a, b in pairs[:4]]
    assert not torch.cuda.current_stream().query()
    results += [gemmforge.matmul(a, b) for a, b in pairs[4:]]
    assert all(result.equal(exact(*pair)) for result, pair in zip(results, pairs, strict=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_threads_with_their_own_streams(shape):
    a, b = operands(shape)
    expected, barrier = exact(a, b), threading.Barrier(4)
    torch.cuda.synchronize()

    def work(scale):
        barrier.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(a)
            gemmforge.matmul(late, b)
            torch.cuda._sleep(1 << 25)
            late.copy_(a * scale)
            return all(each.equal(expected * scale) for each in [gemmforge.matmul(late, b) for _ in range(20)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, -1, 2, -2]))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_graph_captures_even_the_first_call(shape):
    if torch.version.hip:
        pytest.skip("a kernel's first-use check cannot be captured")
    (a, b), graph = operands(shape, dtype=torch.float16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gemmforge.matmul(a, b, out_dtype="f32")
    for _ in range(2):
        a.copy_(integers(*a.shape))
        graph.replay()
        assert result.equal(a.float() @ b.float())


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = operands(SHAPES[1], device="cuda:1")
    assert gemmforge.matmul(a, b).equal(exact(a, b)) and torch.cuda.current_device() == 0


def test_batches_and_addends():
    a, b, c, bias = integers(3, 65, 40), integers(3, 40, 72), integers(65, 72), integers(72)
    for alpha in (1, 2):
        assert gemmforge.matmul(a, b, c=c, bias=bias, alpha=alpha, beta=-1).equal(alpha * exact(a, b) - c + bias)


def test_opcheck():
    a, b = (each.requires_grad_() for each in operands(SHAPES[0]))
    torch.library.opcheck(torch.ops.gemmforge.matmul.default, (a, b))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_under_autocast(compiled):
    layer = gemmforge.torch.Linear(64, 257, device="cuda")
    layer.load_state_dict({"weight": integers(257, 64), "bias": integers(257)})
    ours = torch.compile(layer, fullgraph=True, dynamic=True) if compiled else layer
    for rows in (24, 40):
        x, gradient = integers(2, rows, 64, dtype=torch.float32).requires_grad_(), integers(2, rows, 257)
        with torch.autocast("cuda", torch.bfloat16):
            results = ours(x), torch.nn.Linear.forward(layer, x)
        found = [(each, *torch.autograd.grad(each, (x, *layer.parameters()), gradient)) for each in results]
        torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    xp = pytest.importorskip(library)
    a, b = operands(SHAPES[0], dtype=torch.float16, device="cpu")
    left, right = xp.asarray(a.numpy()), xp.asarray(b.numpy())
    result = gemmforge.matmul(left[::-1], right)
    assert type(result) is type(left) and np.array_equal(result.tolist(), exact(a.flip(0), b).numpy())
    if library == "cupy":
        assert gemmforge.matmul(left, right, out=result) is result and np.array_equal(result.get(), exact(a, b).numpy())
    else:
        with pytest.raises(gemmforge.RequestError, match="cannot be written"):
            gemmforge.matmul(left, right, out=result)


def test_hugging_face_conv1d():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(256, 256).to("cuda", torch.bfloat16)
    layer.load_state_dict({"weight": integers(256, 256), "bias": integers(256)})
    x = integers(2, 128, 256)
    expected = layer(x)
    assert gemmforge.torch.swap_linear(layer)(x).equal(expected) and type(layer).__module__.startswith("gemmforge")


def test_a_graph_follows_offsets_and_inputs():
    a, experts, x = integers(70, 64), integers(3, 64, 40), integers(70, 40)
    offsets = torch.tensor([10, 10, 70], device="cuda")

    def call():
        return gemmforge.grouped_matmul(a, experts, offsets, epilogue=lambda value, x, y: value + x * y, inputs=(x, 2))

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    offsets.copy_(torch.tensor([0, 33, 60]))
    x.neg_()
    graph.replay()
    assert result[:60].equal(torch.cat([exact(a[:33], experts[1]), exact(a[33:60], experts[2])]) + 2 * x[:60])
    assert not result[60:].any()


def test_lists_and_gradients_of_groups_never_wait():
    a, b, offsets = integers(5, 33, 64), integers(5, 64, 40).requires_grad_(), torch.arange(5, device="cuda") * 8
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            results = gemmforge.matmul(list(a), list(b.detach()))
            gemmforge.grouped_matmul(a[0], b, offsets).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(results).equal(exact(a, b))


def test_expert_layers_in_a_graph():
    assert runpy.run_path(str(Path(__file__).parents[2] / "examples" / "experts.py"))["main"](["--small"]) == 0
