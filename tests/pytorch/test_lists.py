"""Lists of tensors are planned once, and that plan serves no call that it was not made for."""

import random

import pytest

import gemmforge
from gemmforge.runtime import lists

torch = pytest.importorskip("torch")
matmul = gemmforge.matmul
pytestmark = pytest.mark.usefixtures("interpreter", "chip")


def numbers(*shape):
    return torch.randint(-3, 4, shape).float()


def several(rng, *shape):
    """Three matrices, of which the last may be unlike the others."""
    ways = {
        "dense": lambda: numbers(*shape),
        "transposed": lambda: numbers(*shape[::-1]).T,
        "shifted": lambda: numbers(shape[0] * shape[1] + 1)[1:].view(shape),
        "negated": lambda: torch._neg_view(numbers(*shape)),
    }
    return [numbers(*shape), numbers(*shape), ways[rng.choice(["dense"] * 5 + [*ways])]()]


def test_repeated_calls_on_any_lists():
    for seed in range(80):
        rng = random.Random(seed)
        a, b, keywords = several(rng, 2, 4), several(rng, 4, 4), {"alpha": rng.choice([1.0, 1.0, 2])}
        b = [b[0]] * 3 if rng.random() < 0.2 else b
        expected = keywords["alpha"] * torch.stack(a) @ torch.stack(b)
        if rng.random() < 0.2:
            keywords |= {"c": several(rng, 2, 4), "beta": rng.choice([0, 2])}
            expected += keywords["beta"] * torch.stack(keywords["c"])
        if rng.random() < 0.3:
            keywords["bias"] = rng.choice([numbers(4), numbers(8)[::2]])
            expected += keywords["bias"]
        if rng.random() < 0.4:
            keywords["out"] = rng.choice([several(rng, 2, 4), several(rng, 2, 4), a[::-1], keywords.get("c", a)])
        results = matmul(a, b, **keywords)
        assert torch.stack(results).equal(expected), seed
        assert all(x is y for x, y in zip(results, keywords.get("out", results), strict=True))


def test_lists_that_are_alike_are_planned_once(monkeypatch):
    plans, plan = [], lists.planned
    monkeypatch.setattr(lists, "planned", lambda *arguments: plans.append(1) or plan(*arguments))
    for version in (1, 1, 1):
        a, b, bias, out = [numbers(2, 4), numbers(2, 4)], numbers(4, 4), numbers(4), [torch.empty(2, 4) for _ in "ab"]
        matmul(a, b, bias=bias, out=out)
        assert torch.stack(out).equal(torch.stack(a) @ b + bias) and out[1]._version == version
    assert len(plans) == 1


def test_several_results_may_be_empty():
    a, b = [numbers(rows, 4) for rows in (0, 2, 0)], numbers(4, 4)
    results = matmul(a, b, out=[torch.empty(len(each), 4) for each in a])
    assert torch.cat(results).equal(a[1] @ b)
