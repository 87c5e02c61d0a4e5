"""Multiplies lists of plain tensors, and plans only once for all calls that are alike."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmforge.core.problem import VECTOR
from gemmforge.runtime import lists
from gemmforge.torch.dispatcher import C, unseen
from gemmforge.torch.tensors import TorchArrays, guard

_MOST_PLANS = 4096
_ARRAYS = ("a", "b", "c", "out", "bias")
_WORDS = frozenset({type(None), str, bool, int, float, torch.dtype})  # as keywords, these cannot change unseen


class _Known(NamedTuple):
    arrays: TorchArrays
    guards: list[Callable[..., bool]]
    spans: dict[str, int]
    plan: lists.Plan | None


_known: dict[Any, _Known] = {}


def repeat(products: list[dict[str, Any]]) -> list[Tensor] | None:
    """The results, if one launch gives them, and torch has no part in it."""
    first, matrices = products[0], lists.listed(products)
    words = tuple([(name, each) for name, each in first.items() if name not in _ARRAYS])
    held = matrices | ({} if first.get("bias") is None else {"bias": [each["bias"] for each in products]})
    if "b" not in held or not all(type(each) in _WORDS for _, each in words):
        return None
    if not unseen(*[each for tensors in held.values() for each in tensors]):
        return None
    if first["a"].is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    try:
        addresses = {name: list(map(Tensor.data_ptr, each)) for name, each in held.items()}
        likes = [(name, each[0].shape, each[0].stride(), each[0].dtype) for name, each in held.items()]
    except RuntimeError:  # a tensor without strides, of which planning says more
        return None
    distinct = [dict(zip(map(id, each), each, strict=True)).values() for each in held.values()]
    alignments = [math.gcd(VECTOR, *each) for each in addresses.values()]
    key = words, len(products), *likes, *alignments, *map(len, distinct)
    known = _known.get(key)
    if known and not all(matches(*each) for matches, each in zip(known.guards, distinct, strict=True)):
        known = None
    arrays = known.arrays if known else TorchArrays.of(first["a"], first.get("device"))
    spans = known.spans if known else {name: max(map(arrays.span, each)) for name, each in held.items()}
    if "d" in held and lists.entangled(_spans(addresses, spans)):
        return None
    if not known:
        if len(_known) >= _MOST_PLANS:
            _known.clear()
        known = _known[key] = _Known(arrays, list(map(guard, distinct)), spans, _planned(arrays, products))
    if not known.plan:
        return None
    results = known.plan._replace(shared=dict.fromkeys(known.plan.shared, first.get("bias"))).run(arrays, matrices)
    if "d" in held:
        C._increment_version(results)
    return results if "d" in held else [each.data for each in results]  # no views: each has its own version


def _spans(addresses: dict[str, list[int]], spans: dict[str, int]) -> list[tuple[int, int, int, bool]]:
    """Each as a product of its own, so that a result may overlap nothing at all."""
    ends = [(low, low + spans[name], name == "d") for name, each in addresses.items() for low in each]
    return [(low, high, number, written) for number, (low, high, written) in enumerate(ends)]


def _planned(arrays: TorchArrays, products: list[dict[str, Any]]) -> lists.Plan | None:
    """One that shares nothing but the caller's own bias, which it does not keep alive."""
    plan = lists.planned(arrays, products)
    if not plan or any(each is not products[0].get("bias") for each in plan.shared.values()):
        return None
    return plan._replace(shared=dict.fromkeys(plan.shared))
