"""The assembler: compiles the C into a shared library, with the clang of the `ziglang` package that gemmforge needs."""

import importlib.metadata
import importlib.resources
import platform
from collections.abc import Sequence

from gemmforge.core.kernel import Function, Module
from gemmforge.errors import CheckFailed
from gemmforge.machine import toolchain

# Conversions round to nearest even. They use no header and no library.
_PRELUDE = """\
typedef long long i64;
typedef unsigned short u16;
typedef union { float value; unsigned bits; } word;

static inline float load_f32(i64 at) { return *(float *)at; }
static inline float load_bf16(i64 at) { return (word){.bits = (unsigned)*(u16 *)at << 16}.value; }
static inline float load_f16(i64 at) {
    unsigned half = *(u16 *)at;
    word x = {(word){.bits = (half & 0x7fff) << 13}.value * 0x1p112f};
    x.bits |= (half & 0x8000) << 16 | ((half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0);
    return x.value;
}

static inline void store_f32(i64 at, float x) { *(float *)at = x; }
static inline void store_bf16(i64 at, float x) {
    unsigned bits = (word){x}.bits;
    *(u16 *)at = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline void store_f16(i64 at, float x) {
    word size = {__builtin_fabsf(x)};
    unsigned normal = (size.bits - 0x38000000 + 0xfff + (size.bits >> 13 & 1)) >> 13;
    unsigned small = (word){size.value + 0.5f}.bits - 0x3f000000;
    unsigned half = x != x ? 0x7e00 : size.value >= 65520 ? 0x7c00 : size.value < 0x1p-14f ? small : normal;
    *(u16 *)at = half | ((word){x}.bits >> 16 & 0x8000);
}
"""
# The address of an element that is outside its matrix may overflow; it is never used.
_FLAGS = ("-O2", "-fno-unroll-loops", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")


class Compiler:
    @property
    def version(self) -> str:
        return f"ziglang {importlib.metadata.version('ziglang')} for {platform.machine()}"

    def assemble(self, functions: Sequence[Function]) -> Module:
        source = "\n".join([_PRELUDE, *(function.code for function in functions)])
        zig = str(importlib.resources.files("ziglang") / "zig")
        steps = [zig, "clang", *_FLAGS, "-c", "kernel.c"], [zig, "ld.lld", "-shared", "kernel.o", "-o", "kernel.so"]
        binary, log = toolchain.run("kernel.c", source, steps, "kernel.so")
        if binary is None:
            raise CheckFailed(f"the compiler rejects the generated code:\n{log[:2000]}")
        resources = {each.launch.function: {"lines": each.code.count("\n")} for each in functions}
        return Module(source, binary, resources, (".c", ".so"))

    def check(self, module: Module) -> list[str]:
        return []  # the compiler owns registers, and there are no waits or hazards to derive again
