"""Checks that build their own kernels: of `primitives`, `quantize`, `prepack` and `batch_invariant`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

import gemmforge
from gemmforge import registry, verify
from gemmforge.core.target import Target
from gemmforge.core.types import BF16, F16, F32
from gemmforge.device import Device
from gemmforge.errors import CheckFailed
from gemmforge.verify import Case, Placement, Values
from gemmforge.verify.guarded import bits, framed
from gemmforge_conformance import blends, primitives
from gemmforge_conformance.blends import Blend
from gemmforge_conformance.plugin import Selection

_QUANTIZED: list[tuple[str, Any]] = [("mxfp4", None), ("u4", (1, 32)), ("e4m3", (1, 128)), ("i8", (1, None))]
_QUANTIZED += [("mxfp6", None), ("mxfp8", None), ("e5m2", (128, 128)), ("u8", (None, None)), ("e4m3fnuz", (None, 1))]


def _drawn(device: Device, selection: Selection, choices: list[Any]) -> list[Any]:
    """All; but for an emulator's short run one, and another on each target."""
    turn = selection.seed + sum(device.arch.encode())
    return choices if selection.full or not device.emulated else [choices[turn % len(choices)]]


def _blends(device: Device, operands: tuple[str, ...], **fields: str) -> Iterator[Blend]:
    (usual,), _, served, *_ = blends.factors(registry.target(device.arch))
    return (Blend(usual, operands=each, **fields) for each in operands if each in served)


def quantize(device: Device, selection: Selection) -> None:
    """The kernel gives the host's bits, on ragged blocks of a stack that ends with its memory."""
    random = np.random.default_rng(selection.seed)
    for number, (name, block) in _drawn(device, selection, list(enumerate(_QUANTIZED))):
        placement, seed = (Placement.LAST, Placement.ODD)[number % 2], (None, 7, None)[number % 3]
        x = verify.Guarded(
            (BF16, F16, F32)[number % 3], (2, 131 if block == (128, 128) else 5, 139), number > 4, placement
        )
        values = random.standard_normal(x.shape) * 2.0 ** random.integers(-12, 8, (*x.shape[:-1], 1))
        values[0, 1], values[1, 2, 3], values[1, 4, -1] = 0, np.nan, -np.inf
        x.write(values)
        with framed(device, [x]) as twin:
            own, host = (gemmforge.quantize(x.view, name, block, seed=seed, device=each) for each in (twin, None))
        for part in ("data", "scale", "zero_point")[: 2 + (host.zero_point is not None)]:
            if (wrong := np.argwhere(bits(getattr(own, part)) != bits(getattr(host, part)))).size:
                raise CheckFailed(
                    f"quantize to {name} in blocks of {block}: {part}{wrong[0].tolist()} is not the host's"
                )


def prepack(device: Device, selection: Selection) -> None:
    """Operands keep their values."""

    def multiply(a: Any, b: Any, **keywords: Any) -> Any:
        a, b = (gemmforge.prepack(x, name, arch=device.arch, sums=summed) for x, name in ((a, "a"), (b, "b")))
        return gemmforge.matmul(a, b, **keywords)

    operands = ("plain", "e4m3.blocks", "mxfp6.mxfp8", "f16.ordered", "zeros")
    for blend in _drawn(device, selection, list(_blends(device, operands, output="f32"))):
        summed, case = blend.operands == "zeros", Case(blend.problem, (19, 21, 139), seed=selection.seed)
        verify.check(case.placed(Placement.ODD), device, multiply)


def invariance(device: Device, selection: Selection) -> None:
    """With `batch_invariant` a row has the same bits alone, among 300, and in a batch."""
    rows = 300 if selection.full or not device.emulated else 70
    for blend in _drawn(device, selection, list(_blends(device, ("plain", "f16.awq", "bf16.mxfp4"), output="f32"))):
        problem = attrs.evolve(blend.problem, batch_invariant=True)
        case = Case(problem, (rows, 24, 648), values=Values.RANDOM, seed=selection.seed)
        keywords = verify.arguments(case, verify.build(case)) | {"out": None, "out_dtype": problem.d}
        a: Any = keywords.pop("a")
        multiply: Callable[..., Any] = functools.partial(gemmforge.matmul, device=device, **keywords)
        whole, stacked = bits(multiply(a)), a.reshape(2, rows // 2, -1)[:, :3]
        others = {"alone": (a[-1:], whole[-1:]), "in a batch": (stacked, whole.reshape(2, rows // 2, -1)[:, :3])}
        for where, (some, wanted) in others.items():
            if not np.array_equal(bits(multiply(some)), wanted):
                raise CheckFailed(f"{case}: a row has other bits {where} than among {rows}")


CHECKS: dict[str, Callable[[Device, Selection], None]] = {
    "lane-operations": primitives.lane_operations,
    "formulas": primitives.formulas,
    **{each.__name__: each for each in (quantize, prepack, invariance)},
}


def kinds(target: Target, all_of_them: bool) -> tuple[str, ...]:
    """Those that its operations call for. Some are the core's work, which one target of a family may stand for."""
    own = ("lane-operations", "formulas", "quantize") * ("lanes" in target.operations)
    return (*own, *("prepack", "invariance") * all_of_them)
