"""Problems beyond one plain product: batches and groups, scaled operands, epilogues and quantized results."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from gemmforge import math
from gemmforge.core.problem import Facts, Problem, Shape
from gemmforge.core.spelling import BASIC
from gemmforge.core.strategy import Wishes, parse_wishes
from gemmforge.core.target import Target
from gemmforge.runtime import options
from gemmforge.runtime.stating import addend_type
from gemmforge_conformance.crossing import ALIGNMENTS, GENERAL, SHAPES, facts_of

_SHAPES = SHAPES | {"tiny": Shape(2, 3, 4)}
Keywords = dict[str, Any]  # of `generate`, whose `epilogue` is put together from each part's words
_WORK: dict[str, Keywords] = {
    "single": {},
    "batch": {"batch": 3},
    "batches": {"batch": (2, 2, 2)},
    "pointers": {"batch": 3, "pointers": True},
    "groups": {"groups": 5},
    "routed": {"groups": 5, "epilogue": ["gather,scatter,row_scale"]},
    "lower": {"triangle": "lower"},
    "upper": {"triangle": "upper"},
}
_OPERANDS = {  # types, and scales
    "plain": ("", None),
    "i8": ("i8", None),
    "e4m3": ("e4m3", None),
    "e5m2.e4m3fnuz": ("e5m2,e4m3fnuz", None),
    "e4m3.rows": ("e4m3", "row,tensor"),
    "e4m3.blocks": ("e4m3", "1x128:c,128x128"),
    "i8.rows": ("i8", "row:f32:i8"),
    "i8.blocks": ("i8", "1x128,128x128"),
    "mxfp4": ("mxfp4", None),
    "mxfp8.mxfp4": ("mxfp8,mxfp4", None),
    "mxfp6.mxfp8": ("mxfp6,mxfp8_e5m2", "1x32:e8m0:c"),
    "f16.awq": ("f16,u4", "none,1x32:f16:u8"),
    "f16.ordered": ("f16,u4", "none,1x32:f16:u8:c"),
    "f16.e5m2": ("f16,e5m2", "none,1x64:f16"),
    "bf16.i4": ("bf16,i4", "none,1x64:bf16"),
    "bf16.i8": ("bf16,i8", "none,row"),
    "bf16.e4m3": ("bf16,e4m3", "none,128x128"),
    "bf16.mxfp4": ("bf16,mxfp4", None),
    "zeros": ("u8,i8", "row:none:u8,tensor:none:i32"),
    "zeros.groups": ("u8,i8", "1x64:none:u8,1x32:none:i8"),
    "zeros.summed": ("i8,u4", "row:f32:i8,1x32:f16:u8"),
}


def mixed(value: Any, one: Any, row: Any, column: Any, full: Any) -> Any:
    """A function that takes each kind of input, and has a meaning for integers."""
    return math.where(full < 0, value * one + row, math.maximum(value - column, full))


_EPILOGUES: dict[str, Keywords] = {
    "none": {},
    "addends": {"epilogue": ["bias"]},
    "relu": {"epilogue": ["bias,relu"], "clamp": (None, 6)},
    "gelu": {"epilogue": ["bias,gelu"]},
    "gelu_tanh": {"epilogue": ["gelu_tanh"]},
    "gated": {"epilogue": ["bias,gated,silu"]},
    "inputs": {"epilogue": [mixed], "inputs": ("f32", "bf16:n", "f32:m", "f16:mn")},
}
_OUTPUTS: dict[str, Keywords] = {
    "usual": {},
    "f32": {"out_dtype": "f32"},
    "sums": {"epilogue": ["a_sums,b_sums"]},
    "i8": {"out_dtype": "i8", "epilogue": ["out_scale:row,out_zero_point"]},
    "u8.seeded": {"out_dtype": "u8", "epilogue": ["out_scale:column,out_zero_point,seed"]},
    "bf16.seeded": {"out_dtype": "bf16", "epilogue": ["seed"]},
    "e4m3.amax": {"out_dtype": "e4m3", "epilogue": ["out_scale,amax"]},
    "e4m3.blocks": {"out_dtype": "e4m3", "out_block": (1, 128)},
    "u4.blocks": {"out_dtype": "u4", "out_block": (1, 32)},
    "mxfp4": {"out_dtype": "mxfp4"},
    "mxfp6": {"out_dtype": "mxfp6"},
}
_WHOLE = ("i8", "zeros", "zeros.groups")  # operands whose usual result is i32
_PACKED = ("u4.blocks", "mxfp4", "mxfp6")
_MEASURED = ("e4m3.amax", "e4m3.blocks", *_PACKED)  # from all of a block, which a triangle does not have
# The ways to share out K and the tiles, with the operation that a target needs for each.
SHARINGS = {
    "planned": "",
    "split=3": "lanes",
    "split=0": "lanes",
    "stream=yes": "lanes",
    "split=3,atomic=yes": "lanes",
    "teams=2": "teams",
    "walk=linear": "",
    "walk=grouped,group=2": "",
    "walk=hilbert,group=2": "",
}


class Blend(NamedTuple):
    """As a `crossing.Row`. Where two fields cannot go together, `legal` gives up one."""

    usual: str  # the target's first operand type
    work: str = "single"
    operands: str = "plain"  # a name, or types and scales as `generate` takes them, with a space between
    epilogue: str = "none"
    output: str = "usual"
    sharing: str = "planned"
    layout: str = "rcr"
    alignment: str = "aligned"
    shape: str = "small"

    @property
    def _typed(self) -> tuple[str, str | None]:
        types, _, scales = self.operands.partition(" ")
        return _OPERANDS.get(self.operands, (types, scales))

    def legal(self) -> "Blend":
        found, (a, b, d) = self, tuple(self.layout)
        if self.work == "pointers":  # which hold plain arrays
            scaled = self._typed[1] or "mx" in self.operands
            found = found._replace(operands="plain" if scaled else self.operands)
            found = found._replace(output=self.output if self.output == "f32" else "usual")
        if "atomic" in self.sharing:  # parts are added to an f32 result, and nothing follows
            found = found._replace(epilogue="addends" if self.epilogue != "none" else "none", output="usual")
            found = found._replace(work="groups") if self.work == "routed" else found
        if self.output == "sums" and self.epilogue == "gated":
            found = found._replace(output="usual")
        if self.work in ("lower", "upper") and found.output in _MEASURED:
            found = found._replace(output="i8")
        own = options.operand_types(found._typed[0] or self.usual)
        grouped, packed = "groups" in _WORK[self.work], found.output in _PACKED
        a, b = "r" if grouped or own[0].packing > 1 else a, "c" if own[1].packing > 1 else b
        return found._replace(layout=a + b + ("r" if grouped or packed else d))

    @property
    def problem(self) -> Problem:
        parts = (_WORK[self.work], _EPILOGUES[self.epilogue], _OUTPUTS[self.output])
        keywords = {name: value for part in parts for name, value in part.items()}
        keywords["epilogue"] = [word for part in parts for word in part.get("epilogue", ())]
        types, scales = self._typed
        if self.epilogue not in ("none", "addends", "relu") and self.operands in _WHOLE:
            keywords.setdefault("out_dtype", "bf16")
        if self.work == "routed" and self.operands in _WHOLE:
            keywords.setdefault("out_dtype", "f32")
        if atomic := "atomic" in self.sharing:
            keywords.setdefault("out_dtype", "f32")
        keywords |= {"layout": self.layout, "shape": _SHAPES[self.shape], "scales": scales, "deterministic": not atomic}
        problem = options.problem(types or self.usual, **keywords)
        a, b = problem.scaling
        b = b and attrs.evolve(b, ordered="ordered" in self.operands)
        if a and b and "summed" in self.operands:
            a, b = attrs.evolve(a, summed=True), attrs.evolve(b, summed=not problem.epilogue.gated)
        c = addend_type(problem) if self.epilogue in ("addends", "gelu_tanh") else None
        return attrs.evolve(problem, scaling=(a, b), c=c)

    @property
    def facts(self) -> Facts:
        return facts_of(self.problem, self.alignment)

    @property
    def wishes(self) -> Wishes:
        return parse_wishes(self.sharing.replace("planned", ""))

    def __str__(self) -> str:
        """Its fields that are not the usual ones."""
        own = zip(self._fields[1:], self[1:], strict=True)
        shown = [f"to.{x}" if name == "output" else x for name, x in own if x != self._field_defaults[name]]
        return "-".join(shown).replace(",", "+") or "plain"


def factors(target: Target) -> list[Sequence[Any]]:
    """The values of each field of a Blend for which the target declares the operations, the usual one first."""
    has = target.operations | {""}
    formulas, lanes, stacks = has >= BASIC, "lanes" in has, "stacks" in has
    work = [name for name in _WORK if name == "single" or (stacks and (lanes or name.startswith("batch")))]
    return [
        [target.atoms[0].types[0].name],
        work,
        list(_OPERANDS)[: None if lanes else 1],
        list(_EPILOGUES)[: None if formulas else 2],
        list(_OUTPUTS)[: None if lanes else 1],
        [name for name, needed in SHARINGS.items() if needed in has],
        ["".join(letters) for letters in itertools.product("rc", "cr", "rc")],
        [*ALIGNMENTS, GENERAL],
        list(SHAPES),
    ]


def scaled(target: Target) -> list[Blend]:
    """A few whose scales travel with the operands, where the target can do that."""
    (usual,), _, operands, *_ = factors(target)
    kinds = [name for name in ("mxfp8.mxfp4", "f16.awq", "e4m3.blocks") if name in operands]
    return [Blend(usual, operands=name, alignment=each) for name in kinds for each in ("aligned", "odd")]
