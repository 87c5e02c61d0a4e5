"""Calls without derivatives: the cache must never serve a call that it was not made for."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmforge

torch = pytest.importorskip("torch")
matmul = gemmforge.matmul


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(dtype)


def some_view(rng, *shape):
    way = rng.choice(["dense", "dense", "transposed", "shifted", "stepped", "expanded", "negated"])
    if way == "transposed" and len(shape) > 1:
        return integers(*shape[:-2], shape[-1], shape[-2]).mT
    if way == "shifted":
        return integers(*shape[:-1], shape[-1] + 1)[..., 1:]
    if way == "stepped":
        return integers(*shape, 2)[..., 0]
    if way == "negated":
        return torch._neg_view(integers(*shape))
    return integers(1).expand(shape) if way == "expanded" else integers(*shape)


def test_repeated_calls_on_any_views(chip):
    shapes = [((3, 5), (5, 4)), ((2, 3, 5), (5, 4)), ((2, 3, 5), (2, 5, 4)), ((5,), (5, 4)), ((3, 0), (0, 4))]
    for seed in list(range(60)) * 3:
        rng = random.Random(seed)
        a, b = (some_view(rng, *shape) for shape in rng.choice(shapes))
        alpha, keywords = torch.randint(1, 3, ()).item(), {}
        expected = alpha * (a.float() @ b.float())
        if rng.random() < 0.5:
            keywords |= {"c": some_view(rng, *expected.shape), "beta": torch.randint(-1, 2, ()).item()}
            expected += keywords["beta"] * keywords["c"]
        if rng.random() < 0.5:
            keywords["bias"] = some_view(rng, 4)
            expected += keywords["bias"]
        if rng.random() < 0.5 and 0 not in (out := some_view(rng, *expected.shape)).stride():
            keywords["out"] = out
        result = matmul(a, b, alpha=alpha, **keywords)
        assert result is keywords.get("out", result) and torch.equal(result.float(), expected), seed


def test_a_signature_is_planned_once_and_the_cache_is_bounded(chip, monkeypatch):
    from gemmforge.runtime import work
    from gemmforge.torch import eager

    plans, plan = [], work.planned
    monkeypatch.setattr(work, "planned", lambda *arguments, **keywords: plans.append(1) or plan(*arguments, **keywords))
    monkeypatch.setattr(eager, "_MOST_RECIPES", 4)
    pool, b = integers(8, 128), integers(4, 2)
    for row in pool:
        matmul(row[:8].view(2, 4), b, strategy={"tile": [16, 8, 8]})
    assert len(plans) == 1
    for m in range(1, 10):
        matmul(integers(m, 4), b)
    assert len(eager._recipes) <= 4


def test_out_may_come_to_overlap_an_operand(chip):
    pool, b = integers(4, 16, 8), integers(8, 8)
    for source, target in [(0, 2), (1, 1), (0, 3), (2, 2), (3, 0)]:
        pool.copy_(integers(4, 16, 8))
        expected = pool[source] @ b
        assert torch.equal(matmul(pool[source], b, out=pool[target]), expected)
        assert (chip.calls[-1]["d"] == pool[target].data_ptr()) == (source != target)


def test_writing_out_is_seen_by_autograd(chip):
    weight, out = integers(2, 2).requires_grad_(), integers(2, 2)
    matmul(weight.detach(), weight.detach(), out=out)
    loss = (weight * out).sum()
    matmul(weight.detach(), weight.detach(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert matmul(out, out, out=torch.empty_like(out)).equal(out @ out)


@pytest.mark.parametrize("chip", ["resident"], indirect=True)
def test_a_shortcut_is_taken_only_where_nothing_else_has_to_see_the_call(chip, monkeypatch):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    from gemmforge.torch import eager

    a, b, leaf = integers(2, 3), integers(3, 4), integers(2, 3).requires_grad_()
    with torch.no_grad():
        matmul(a, b), matmul(leaf, b)
    with monkeypatch.context() as patch:
        patch.setattr(eager, "multiply", None)
        assert matmul(a, b, alpha=2).equal(2 * a @ b)
    assert matmul(leaf, b).grad_fn and matmul(leaf, b).grad_fn
    assert eager.repeat(torch._neg_view(a), b, None, 1.0, None) is None
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert matmul(a, b).dtype == dtype
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(matmul(forward_ad.make_dual(a, a), b)).tangent.equal(a @ b)
    assert "gemmforge.matmul" in make_fx(lambda a, b: matmul(a, b))(a, b).code
    assert "gemmforge::" in str(torch.jit.trace(lambda a, b: matmul(a, b), (a, b)).graph)


def test_threads(chip):
    pairs = [(integers(3, 4), integers(4, 5)) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda pair: matmul(*pair).equal(pair[0] @ pair[1]), pairs))


def test_empty_and_meta_results(chip):
    assert matmul(integers(0, 4), integers(4, 5)).shape == (0, 5) and not chip.calls
    result = gemmforge.matmul(integers(2, 3, 4).to("meta"), integers(4, 5).to("meta"), out_dtype=np.float32)
    assert (result.shape, result.dtype, result.is_meta) == ((2, 3, 5), torch.float32, True)


def test_bad_input_names_its_cause(chip):
    x = integers(2, 2)
    for b, keywords, cause in [
        (x.to_sparse(), {}, "dense"),
        (x.to("meta"), {}, "on meta"),
        (np.ones((2, 2)), {}, "all numpy"),
        ([[1]], {}, "b has to be an array"),
        (None, {}, "None"),
        (integers(3, 2), {}, "do not multiply"),
        (x.bool(), {}, "unknown type"),
        (x.clone().requires_grad_(), {"out": x.clone()}, "no derivative"),
        (x, {"alpha": torch.ones((), requires_grad=True)}, "no gradient"),
        (x, {"c": x, "beta": torch.ones((), requires_grad=True)}, "no gradient"),
    ]:
        with pytest.raises(gemmforge.RequestError, match=cause):
            matmul(x, b, **keywords)


class Foreign:
    """An array of a library that offers DLPack and nothing of torch's."""

    def __init__(self, array):
        self.array, self.strides = array, array.strides
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(other):
        return Foreign(np.from_dlpack(other))

    def copy(self):
        return Foreign(self.array.copy())

    def __getitem__(self, where):
        return Foreign(self.array[where])

    def __setitem__(self, where, value):
        self.array[where] = getattr(value, "array", value)


def test_dlpack(chip):
    a, b, out = (integers(3, 3, dtype=torch.float16).numpy() for _ in range(3))
    result = matmul(Foreign(a[::-1]), Foreign(b))
    assert isinstance(result, Foreign) and np.array_equal(result.array, a[::-1] @ b)
    for view in (out, out[::-1]):
        target = Foreign(view)
        assert matmul(Foreign(a), Foreign(b), out=target) is target and np.array_equal(view, a @ b)
    out.flags.writeable = False
    with pytest.raises(gemmforge.RequestError, match="cannot be written"):
        matmul(Foreign(a), Foreign(b), out=Foreign(out))


def test_another_librarys_stream_waits_though_the_result_is_a_tensor(chip, monkeypatch):
    a, b, waits = integers(3, 3, dtype=torch.float16), integers(3, 3, dtype=torch.float16), []
    monkeypatch.setattr(Foreign, "from_dlpack", lambda other: waits.append(len(chip.calls)))
    assert matmul(a, Foreign(b.numpy())).equal(a @ b) and waits == [1]


@pytest.mark.parametrize(("hip", "name"), [(None, "cuda:1"), ("7.0", "hip:1")])
def test_a_gpu_tensor_finds_its_device(monkeypatch, hip, name):
    from types import SimpleNamespace

    from gemmforge.torch import tensors

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(tensors.registry, "device", lambda name: SimpleNamespace(name=name))
    tensor = SimpleNamespace(device=torch.device("cuda:1"))
    assert tensors.TorchArrays.of(tensor, None).device.name == name
    with pytest.raises(gemmforge.RequestError, match=f"tensors are on {name}"):
        tensors.TorchArrays.of(tensor, "cuda:0")
