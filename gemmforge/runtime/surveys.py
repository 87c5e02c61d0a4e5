"""Keeps the planner's surveys in the disk cache, since one can take longer than all the rest of a warm start."""

import base64
import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from gemmforge.core import planner
from gemmforge.core.cost import CostModel
from gemmforge.core.kernel import Backend
from gemmforge.core.narrow.ways import Way, ways
from gemmforge.core.problem import Facts, Problem
from gemmforge.core.strategy import AUTO, Strategy
from gemmforge.runtime import cache, options


class _Strategies(Sequence[Strategy]):
    """Each is made when it is first asked for, as most never are."""

    def __init__(self, values: dict[str, list[Any]], codes: np.ndarray) -> None:
        @functools.cache
        def make(index: int) -> Strategy:
            fields = zip(values.items(), codes[:, index], strict=True)
            return Strategy(**options.wishes({name: each[code] for (name, each), code in fields}))

        self._make, self._count = make, codes.shape[1]

    def __len__(self) -> int:
        return int(self._count)

    def __getitem__(self, index: Any) -> Any:
        return self._make(index)


def _text(rows: Any) -> str:
    return base64.b64encode(zlib.compress(np.array(rows, float).tobytes(), 1)).decode()


def _array(text: str, rows: int) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text))).reshape(rows, -1)


def _ways(backend: Backend, problem: Problem) -> list[Way]:
    return list(itertools.chain(*ways(backend.target, problem, (AUTO,) * 3)))


def _pack(found: planner.Survey, offered: list[Way]) -> dict[str, Any]:
    """A field of the strategies becomes the list of its values, and each strategy's place in that."""
    values: dict[str, dict[Any, int]] = {name: {} for name in attrs.fields_dict(Strategy)}
    codes = [[seen.setdefault(getattr(x, name), len(seen)) for x in found.strategies] for name, seen in values.items()]
    return {
        "values": {name: list(seen) for name, seen in values.items()},
        "codes": _text(codes),
        "multiples": _text(found.multiples),
        "models": [(offered.index(way), [*x.features], _text([*x.features.values()])) for way, x in found.models],
    }


def _unpack(data: dict[str, Any], backend: Backend, offered: list[Way]) -> planner.Survey:
    """Without the refusals, which matter only where there is no strategy."""
    strategies = _Strategies(data["values"], _array(data["codes"], len(data["values"])).astype(int))
    models = []
    for number, names, text in data["models"]:
        features = dict(zip(names, _array(text, len(names)), strict=True))
        models.append((offered[number], CostModel(backend.target, offered[number].inner, features)))
    return planner.Survey(strategies, models, _array(data["multiples"], len(strategies)).astype(int), {})


@functools.lru_cache(maxsize=256)
def survey(backend: Backend, problem: Problem, facts: Facts, wishes: tuple[tuple[str, Any], ...]) -> planner.Survey:
    """As the planner's. Wishes leave few candidates, so such a survey is not kept."""
    if wishes:
        return planner.survey(backend, problem, facts, wishes)
    key = repr((cache.generator(), "survey", backend.target.name, problem, facts))
    if data := cache.read(key):
        return _unpack(data, backend, _ways(backend, problem))
    if (found := planner.survey(backend, problem, facts, wishes)).strategies:
        cache.write(key, _pack(found, _ways(backend, problem)))
    return found
