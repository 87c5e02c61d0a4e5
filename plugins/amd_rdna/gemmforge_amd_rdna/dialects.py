"""How gfx11, gfx12 and gfx1250 spell the common instructions, time them and wait for them."""

import re
from collections.abc import Mapping

import attrs

from gemmforge.machine.program import Counter, Instruction, Pipe
from gemmforge_amd_common.isa import DUAL_FMA, OPCODES, Dialect, Kind

CONTROL = Pipe("control", issue=1)

_GFX11_RENAMINGS = (
    (r"^(v_(add|sub|subrev))_u32", r"\1_nc_u32"),
    (r"^(v_(add|sub))[cb]_co_", r"\1_co_ci_"),
    (r"_dword(?:x(\d+))?$", lambda words: f"_b{32 * int(words[1] or 1)}"),
    (r"_([us]?)(byte|short)$", lambda n: f"_{'bui'[' us'.index(n[1] or ' ')]}{8 if n[2] == 'byte' else 16}"),
    (r"_smax$", "_max_i32"),
    (r"^ds_read", "ds_load"),
    (r"^ds_write", "ds_store"),
)
_GFX12_RENAMINGS = (
    (r"^(s_(add|sub))_u32", r"\1_co_u32"),
    (r"^(s_(add|sub))[cb]_u32", r"\1_co_ci_u32"),
    (r"^(v_(min|max))_f32", r"\1_num_f32"),
)


def _spellings(gfx12: bool) -> dict[str, str]:
    def spell(name: str) -> str:
        for pattern, new in _GFX11_RENAMINGS + _GFX12_RENAMINGS * gfx12:
            name = re.sub(pattern, new, name)
        return name

    return {name: spell(name) for name in OPCODES}


def _pipes(
    load: Counter, scalar: Counter, lds: Counter, read_interval: int, read_latency: int = 96
) -> dict[Kind, Pipe]:
    """Intervals are each SIMD's share of a unit that several use. Nothing waits for a store, so none is counted."""
    return {
        Kind.SCALAR: Pipe("scalar", 1, latency=2),
        Kind.VECTOR: Pipe("vector", 1, latency=5),
        Kind.TRANSCENDENTAL: Pipe("transcendental", 1, latency=10),
        Kind.SCALAR_LOAD: Pipe("scalar load", 1, counter=scalar, in_order=False, early_write=True),
        Kind.LOAD: Pipe("load", 1, latency=768, interval=16, queued=True, counter=load, early_write=True),
        Kind.STORE: Pipe("store", 1, interval=16, queued=True),
        Kind.LDS_READ: Pipe("LDS read", 1, read_latency, read_interval, queued=True, counter=lds),
        Kind.LDS_NARROW_READ: Pipe("LDS read", 1, read_latency, read_interval // 2, queued=True, counter=lds),
        Kind.LDS_WRITE: Pipe("LDS write", 1, latency=64, interval=8, queued=True, counter=lds),
        Kind.CONTROL: CONTROL,
        Kind.BARRIER: Pipe("barrier", 1, queued=True),
    }


def _wait_for_all(counts: Mapping[Counter, int]) -> Instruction:
    return Instruction("s_waitcnt", CONTROL, modifiers=" ".join(f"{each.name}({n})" for each, n in counts.items()))


_LGKMCNT = Counter("lgkmcnt", 63, settles=96)
_DSCNT, _KMCNT = Counter("dscnt", 63, settles=96), Counter("kmcnt", 31)
_LOADCNT = Counter("loadcnt", 63, writes_in_order=False)  # RDNA4 ISA, 5.7.1

GFX11 = Dialect(
    wave_size=32,
    scalar_sources=2,
    long_literals=True,
    pipes=_pipes(Counter("vmcnt", 63), _LGKMCNT, _LGKMCNT, 8),
    wait=_wait_for_all,
    buffer_format=0x31004000,
    spellings=_spellings(gfx12=False),
    zigzag=True,
    two_fmas=DUAL_FMA,
)
# gfx12 has an instruction for each counter, and two for a barrier: `hazards.split_waits` writes those.
GFX12 = attrs.evolve(
    GFX11,
    pipes=_pipes(_LOADCNT, _KMCNT, _DSCNT, 8),
    spellings=_spellings(gfx12=True),
    no_offset="null",
    workgroup_id="ttmp9",
    device_scope="scope:SCOPE_DEV",
)
# Its LDS is twice as wide, and its reads start earlier, as `banks.gather_reads` holds them back.
GFX1250 = attrs.evolve(
    GFX12,
    pipes={
        **_pipes(_LOADCNT, _KMCNT, _DSCNT, 4, read_latency=160),
        Kind.TENSOR_LOAD: Pipe("tensor", 1, latency=1024, interval=8, queued=True, counter=Counter("tensorcnt", 63)),
        Kind.PREFETCH: Pipe("prefetch", 1, interval=32, queued=True),
        Kind.BARRIER: Pipe("barrier", 1, latency=32, queued=True),
    },
    buffer_format=0,
    buffer_size_shift=7,
    two_fmas="v_pk_fma_f32",
)
