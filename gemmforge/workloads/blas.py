"""BLAS calls: hipblaslt-bench and rocblas-bench lines, those libraries' profiles, and PyTorch's TunableOp rows.

A call is recorded as stated, with no swap: D is column-major, and a bias has m elements.
"""

import functools
import re
from collections.abc import Mapping

from gemmforge.core.epilogue import Input
from gemmforge.core.problem import Batching
from gemmforge.core.scaling import MX_SCALING, Output, Scaling, implied
from gemmforge.core.types import E8M0, F32
from gemmforge.errors import RequestError
from gemmforge.workloads.operations import Operation
from gemmforge.workloads.record import BY_ROW, BY_TENSOR, Call, Calls, blas_layout, strides, type_name, whole

_LETTERS = {"h": "f16", "s": "f32", "d": "f64", "c": "c64", "z": "c128", "f32_c": "c64", "f64_c": "c128"}
_LETTERS |= {"f8_fnuz": "e4m3fnuz", "bf8_fnuz": "e5m2fnuz", "f6": "mxfp6", "bf6": "mxfp6_e3m2", "f4": "mxfp4"}
_SYNONYMS = {"sizem": "m", "sizen": "n", "sizek": "k", "f": "function", "rocblas_function": "function"}
_SYNONYMS |= {"r": "precision", "batch": "batch_count", "transposea": "transa", "transposeb": "transb"}
_OFF = ("0", "false", "none")
_MX = {"fp8": "mxfp8", "bf8": "mxfp8_e5m2"}
_SCALE_MODES = dict.fromkeys(_OFF) | dict.fromkeys(("", "1", "s", "true"), BY_TENSOR) | {"2": BY_ROW, "v": BY_ROW}
_SCALE_MODES |= {"3": MX_SCALING, "1001": MX_SCALING, "4": Scaling((1, 16), E8M0)}
_SCALAR = Input(F32, "")
# hipBLASLt's GELU is the tanh form, and its clamp takes the bounds with each call.
_ACTIVATIONS: dict[str, tuple[Operation, ...]] = {name: (Operation(name),) for name in ("relu", "silu", "sigmoid")}
_ACTIVATIONS |= {"gelu": (Operation("gelu_tanh"),), "swish": (Operation("silu"),)}
_ACTIVATIONS |= {"clamp": (Operation("max", input=_SCALAR), Operation("min", input=_SCALAR))}

_PROGRAM = re.compile(r"""(hipblaslt|rocblas)-bench(?:\.exe)?["']?\s+(?=--?[A-Za-z])""")
_SHELL = re.compile(r"\s\d?[<>]|[|;&>]|\s#")
_FLAG = re.compile(r"(?:^|\s)--?([A-Za-z][\w-]*)(?:(?:=|\s+(?!--?[A-Za-z]))(\S+))?")
_ATTACHED = re.compile(r"(?<!\S)(-[mnk])(?=\d)")
_FUNCTION = re.compile(r"""(?<![^\s,{"'])(?:rocblas_)?function["']?\s*:\s*["']?(\w*)""")
_PAIR = re.compile(r"""\b(\w+)["']?\s*:\s*["']?([^\s,"'{}]*)""")
_GEMM = re.compile(r"matmul|(?:rocblas_)?([hsdcz])?gemm(?:_batched|_strided_batched)?(?:_ex3?)?(?:_64)?")

_TORCH_TYPE = r"Float[48]_[a-z0-9]+(?:_x2)?|[^_]+"
_OPERATOR = re.compile(rf"(\w+)TunableOp_({_TORCH_TYPE})(?:_({_TORCH_TYPE})_({_TORCH_TYPE}))?_[NTC]{{2}}")
_PARAMETERS = re.compile(r"(?i)([ntc])([ntc])_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_[a-z].*?)??(?:_bias_(\w{1,40}))?")
_TORCH = {"c10::complex<float>": "c64", "c10::complex<double>": "c128"}


def _type(spelling: str) -> str:
    name = spelling.lower().removesuffix("_r")
    return _LETTERS.get(name) or type_name(name)


def _call(fields: Mapping[str, str], sizes: list[str | None], precision: str) -> Call | None:
    """From a command's flags or a profile's keys, in lower case; None for another routine."""
    if not (routine := _GEMM.fullmatch(fields.get("function", "matmul").lower())):
        return None
    precision = fields.get("precision") or routine[1] or precision
    a, b, d = (_type(fields.get(f"{matrix}_type") or precision) for matrix in "abd")
    if (a, b) == ("f32", "f32") and ("xf32" in fields.get("compute_type", "") or fields.get("math_mode") == "1"):
        a = b = "tf32"
    transposes = fields.get("transa", "N"), fields.get("transb", "N")
    m, n, k = map(whole, "mnk", sizes)
    batched = routine[0] not in ("gemm", "gemm_ex")
    batch = whole("batch_count", fields.get("batch_count", "1")) if batched else 1
    call = Call(m, n, k, batch, a, b, d, blas_layout(*transposes))
    pointers = "gemm_batched" in routine[0] or fields.get("batch_mode") == "1"
    given = {f"ld{x}": fields.get(f"ld{x}") for x in "ab"} | {"ldd": fields.get("ldd") or fields.get("ldc")}
    given |= {f"{x}_stride0": fields.get(f"stride_{x}") for x in "abd" if not pointers}
    conjugated = (x for x, each in zip("ab", transposes, strict=True) if each in "cC" and a.startswith("c"))
    call = call._replace(batching=Batching(1, True) if pointers else None, strides=strides(call, given))
    return _fused(call._replace(conjugate="".join(conjugated)), fields)


def _fused(call: Call, fields: Mapping[str, str]) -> Call:
    """hipBLASLt's D = scaleD × activation(alpha × scaleA × A × scaleB × B + beta × scaleC × C + bias)."""

    def on(name: str) -> bool:
        return fields.get(name, "0").lower() not in _OFF

    adds = not re.fullmatch(r"[-+]?[0.]*", fields.get("beta", "0"))
    if adds:
        call = call._replace(c_type=_type(fields.get("c_type") or call.d))
    without = ["scaleC: multiply beta by it"] * (on("scalec") and adds)
    without += ["one launch for all its groups"] * on("grouped_gemm")
    without += [f"a swizzled {x.upper()}: pass a plain one" for x in "ab" if on(f"swizzle{x}")]
    without += [f"computing {x.upper()}'s scale" for x in "ab" if on(f"amaxscale{x}")]

    modes = [fields.get(f"scale{matrix}", "0").lower() for matrix in "ab"]
    if unknown := [mode for mode in modes if mode not in _SCALE_MODES]:
        call = call._replace(lacks=f"gemmforge has no scales of hipBLASLt's mode {unknown[0][:20]!r}")
    without += ["swizzled scales: pass plain ones"] * ("1001" in modes)
    first, second = map(_SCALE_MODES.get, modes)
    if on("scalealpha_vector"):
        without += ["alpha's vector: multiply A's scales by it"] * bool(first)
        first = BY_ROW if first in (None, BY_TENSOR) else first
    a, b = (_MX.get(x, x) if each == MX_SCALING else x for x, each in ((call.a, first), (call.b, second)))
    call = call._replace(a=a, b=b, scaling=(first, second))

    if on("bias_vector") and not on("gradient"):
        named = fields.get("bias_type", "default")
        call = call._replace(bias="m", bias_type="" if named == "default" else _type(named))
    activation, operations = fields.get("activation_type", "").lower(), tuple[Operation, ...]()
    apart = ["a gradient"] * on("gradient") + ["an auxiliary output"] * on("use_e")  # both come before the activation
    if on("activation_type") and (apart or activation not in _ACTIVATIONS):
        apart.append(f"the activation {activation[:40]!r}")
    elif on("activation_type"):
        operations = _ACTIVATIONS[activation]
    # The largest magnitude is that before scaleD, which only D's own scale can follow. That one divides.
    output = Output(BY_TENSOR if on("scaled") else None, amax=True) if on("amaxd") else Output()
    operations += (Operation("mul", input=_SCALAR),) * (on("scaled") and not on("amaxd"))
    without += ["scaleD as a factor: pass its reciprocal as d_scale"] * bool(output.scaling)
    return call._replace(operations=operations, output=output, without=(*without, *apart))


def command(text: str) -> Calls:
    """A line may hold several commands."""
    parts = _PROGRAM.split(text)
    commands = zip(parts[1::2], parts[2::2], strict=True)
    return [each for program, flags in commands for each in _command(program, flags)] if parts[1:] else None


@functools.lru_cache(maxsize=4096)
def _command(program: str, flags: str) -> list[tuple[Call, int]]:
    flags = _ATTACHED.sub(r"\1 ", _SHELL.split(flags)[0])
    if variable := re.search(r"""(?<!\S)"?(\$\S{1,40})""", _FLAG.sub(" ", flags)):
        raise RequestError(f"{variable[1]!r} may hold more flags: write them out")
    pairs = [(name.lower(), value.strip("\"'")) for name, value in _FLAG.findall(flags)]
    pairs = [(_SYNONYMS.get(name, name), value) for name, value in pairs]
    fields = dict(pairs)
    if "yaml" in fields:
        raise RequestError(f"its problems are in {fields['yaml']!r}: read that file")
    if fields.keys() & {"help", "h", "version"}:
        return []
    sizes = [[value for name, value in pairs if name == size] or ["128"] for size in "mnk"]
    groups = max(map(len, sizes)) if "grouped_gemm" in fields else 1
    if groups > 1 and any(len(each) not in (1, groups) for each in sizes):
        raise RequestError("-m, -n and -k are not repeated once for each group")
    precision = "f16_r" if program == "hipblaslt" else "f32_r"
    calls = [_call(fields, [x[max(group, -len(x))] for x in sizes], precision) for group in range(-groups, 0)]
    return [(call, 1) for call in calls if call]


@functools.lru_cache(maxsize=4096)
def profile(text: str) -> Calls:
    """Some builds write stray colons that no YAML parser takes, so the pairs are read directly."""
    found = _FUNCTION.search(text)
    if not found or (found[1].lower() != "matmul" and "rocblas_" not in text):
        return None
    if (start := text.find("{", 0, found.start())) < 0:
        if text[: found.start()].strip("- ") or not _GEMM.fullmatch(found[1].lower()):
            return None
        raise RequestError("the record is spread over lines: write it on one, as - { function: …, M: …, … }")
    fields = {_SYNONYMS.get(key.lower(), key.lower()): value for key, value in _PAIR.findall(text, start)}
    fields["function"] = found[1]
    if "}" not in text:
        raise RequestError("the record is cut short: it has no closing brace")
    call = _call(fields, [fields.get(size) for size in "mnk"], "")
    return [(call, whole("call_count", fields.get("call_count", "1")))] if call else []


def tunable(text: str) -> Calls:
    """A row may follow a rank or a file's name, as grep leaves it."""
    cells = [cell.strip(" \"'") for cell in re.split(r"[,;\t]", text, maxsplit=2)]
    found = re.search(r"\b\w+TunableOp_.*", cells[0])
    if not found or (found.start() and (" " in found[0] or not _PARAMETERS.fullmatch("".join(cells[1:2])))):
        return None
    return _tunable(found[0], "".join(cells[1:2]))


@functools.lru_cache(maxsize=4096)
def _tunable(operator: str, parameters: str) -> Calls:
    kind, sizes = _OPERATOR.fullmatch(operator), _PARAMETERS.fullmatch(parameters)
    if not kind or kind[1] not in ("Gemm", "GemmAndBias", "GemmStridedBatched", "ScaledGemm"):
        raise RequestError(f"unknown operator {operator[:80]!r}")
    if not sizes:
        raise RequestError(f"the parameters {parameters[:80]!r} do not start like tn_M_N_K")
    a, b, d = (_TORCH.get(name) or type_name(name) for name in (each or kind[2] for each in kind.groups()[1:]))
    bias_type = type_name(sizes[7]) if sizes[7] and sizes[7] != "None" else ""
    bias = "m" * (kind[1] == "GemmAndBias" or bool(bias_type))
    m, n, k, batch = map(whole, ("m", "n", "k", "the batch"), sizes.groups("1")[2:6])
    conjugate = "".join(x for x, each in zip("ab", sizes.groups(), strict=False) if each in "cC" and a.startswith("c"))
    call = Call(m, n, k, batch, a, b, d, blas_layout(sizes[1], sizes[2]), bias, bias_type, conjugate=conjugate)
    if kind[1] == "ScaledGemm":
        usual = BY_ROW if "_rw_1" in parameters else BY_TENSOR
        call = call._replace(scaling=(implied(a) or usual, implied(b) or usual))
    pitches = re.search(r"_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldd>\d+)", parameters)
    return [(call._replace(strides=strides(call, pitches.groupdict() if pitches else {})), 1)]
