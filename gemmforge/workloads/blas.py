"""BLAS calls: hipblaslt-bench and rocblas-bench lines, those libraries' profiles, and PyTorch's TunableOp rows.

A call is recorded as stated, with no swap: D is column-major, and a bias has m elements.
"""

import functools
import re
from collections.abc import Mapping

from gemmforge.errors import RequestError
from gemmforge.workloads.record import BLOCK_SCALES, SCALES, Call, Calls, blas_layout, type_name, whole

_LETTERS = {"h": "f16", "s": "f32", "d": "f64", "c": "c64", "z": "c128", "f32_c": "c64", "f64_c": "c128"}
_LETTERS |= {"f8_fnuz": "e4m3fnuz", "bf8_fnuz": "e5m2fnuz", "f6": "mxfp6", "bf6": "mxfp6", "f4": "mxfp4"}
_SYNONYMS = {"sizem": "m", "sizen": "n", "sizek": "k", "f": "function", "rocblas_function": "function"}
_SYNONYMS |= {"r": "precision", "batch": "batch_count", "transposea": "transa", "transposeb": "transb"}
_OFF = ("0", "false", "none")

_PROGRAM = re.compile(r"""(hipblaslt|rocblas)-bench(?:\.exe)?["']?\s+(?=--?[A-Za-z])""")
_SHELL = re.compile(r"\s\d?[<>]|[|;&>]|\s#")
_FLAG = re.compile(r"(?:^|\s)--?([A-Za-z][\w-]*)(?:(?:=|\s+(?!--?[A-Za-z]))(\S+))?")
_ATTACHED = re.compile(r"(?<!\S)(-[mnk])(?=\d)")
_FUNCTION = re.compile(r"""(?<![^\s,{"'])(?:rocblas_)?function["']?\s*:\s*["']?(\w*)""")
_PAIR = re.compile(r"""\b(\w+)["']?\s*:\s*["']?([^\s,"'{}]*)""")
_GEMM = re.compile(r"matmul|(?:rocblas_)?([hsdcz])?gemm(?:_batched|_strided_batched)?(?:_ex3?)?(?:_64)?")

_TORCH_TYPE = r"Float[48]_[a-z0-9]+(?:_x2)?|[^_]+"
_OPERATOR = re.compile(rf"(\w+)TunableOp_({_TORCH_TYPE})(?:_({_TORCH_TYPE})_({_TORCH_TYPE}))?_[NTC]{{2}}")
_PARAMETERS = re.compile(r"([ntc])([ntc])_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_[a-z].*?)??(?:_bias_(\w+))?", re.IGNORECASE)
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
    modes = [fields.get(f"scale{matrix}", "0").lower() for matrix in "ab"]
    a, b = ("mxfp8" if mode == "3" and x in ("fp8", "bf8") else x for x, mode in zip((a, b), modes, strict=True))

    def on(name: str) -> bool:
        return fields.get(name, "0").lower() not in _OFF

    scaled = any(map(on, ("scalea", "scaleb", "scalec", "scaled", "scalealpha_vector")))
    extras = [BLOCK_SCALES if "3" in modes else SCALES] * scaled
    extras += [f"the activation {fields.get('activation_type')!r}"] * on("activation_type")
    extras += ["a gradient"] * on("gradient") + ["an auxiliary output"] * on("use_e")
    if (c := fields.get("c_type")) and c != fields.get("d_type", c):
        extras.append(f"a C of the type {c[:40]!r}")
    transposes = fields.get("transa", "N"), fields.get("transb", "N")
    extras += ["a conjugate"] * (a.startswith("c") and "C" in "".join(transposes).upper())
    bias = on("bias_vector") and not on("gradient")
    bias_type = _type(fields["bias_type"]) if bias and fields.get("bias_type", "default") != "default" else ""
    m, n, k = map(whole, "mnk", sizes)
    batched = routine[0] not in ("gemm", "gemm_ex")
    batch = whole("batch_count", fields.get("batch_count", "1")) if batched else 1
    return Call(m, n, k, batch, a, b, d, blas_layout(*transposes), "m" * bias, bias_type, tuple(extras))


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
    extras = (SCALES,) * (kind[1] == "ScaledGemm")
    return [(Call(m, n, k, batch, a, b, d, blas_layout(sizes[1], sizes[2]), bias, bias_type, extras), 1)]
