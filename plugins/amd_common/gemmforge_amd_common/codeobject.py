"""The text of an HSA code object: functions, their descriptors and the metadata note (LLVM's AMDGPUUsage)."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from gemmforge.core.launch import Launch, argument_places
from gemmforge.machine.program import Program
from gemmforge_amd_common.isa import Dialect

_PREFETCHED_WORDS = 256  # the instruction cache reads ahead of the last instruction
_PADDING = {64: 0xBF800000, 32: 0xBF9F0000}  # by wave size: s_nop on CDNA, and s_code_end elsewhere


@attrs.frozen
class Listing:
    """A finished function. `descriptor` and `metadata` hold the fields that depend on the family."""

    launch: Launch
    program: Program
    comments: Sequence[str]
    lds_bytes: int
    descriptor: Mapping[str, int]
    metadata: Mapping[str, int]


def code_object(arch: str, dialect: Dialect, listings: Sequence[Listing]) -> str:
    target = f"amdgcn-amd-amdhsa--{arch}"
    lines = [f'\t.amdgcn_target "{target}"', "\t.amdhsa_code_object_version 5", "\t.text"]
    for listing in listings:
        lines += _function(listing, dialect)
    padding = _PADDING[dialect.wave_size]
    lines += [f"\t.p2alignl 6, {padding}", f"\t.fill {_PREFETCHED_WORDS}, 4, {padding}", "", "\t.rodata"]
    for listing in listings:
        lines += _descriptor(listing)
    lines += ["", "\t.amdgpu_metadata", "---", "amdhsa.kernels:"]
    for listing in listings:
        lines += _metadata(listing, dialect)
    lines += [f"amdhsa.target: {target}", "amdhsa.version: [1, 2]", "...", "\t.end_amdgpu_metadata", ""]
    return "\n".join(lines)


def _argument_bytes(launch: Launch) -> int:
    return max((offset + size for offset, size in argument_places(launch.arguments)), default=0)


def _function(listing: Listing, dialect: Dialect) -> Iterator[str]:
    name, blocks = listing.launch.function, listing.program.blocks
    yield ""
    yield from (f"; {line}" for line in listing.comments)
    yield from (f"\t.protected {name}", f"\t.globl {name}", "\t.p2align 8", f"\t.type {name},@function")
    named = {blocks[0], *(block.target for block in blocks)}
    for block in blocks:
        if block in named:
            yield f"{block.label}:"
        if block.comment:
            yield f"\t; {block.comment}"
        yield from (f"\t{dialect.text(instruction)}" for instruction in block)
    yield from (f".L{name}_end:", f"\t.size {name}, .L{name}_end-{name}")


def _descriptor(listing: Listing) -> Iterator[str]:
    fields = {
        "group_segment_fixed_size": listing.lds_bytes,
        "private_segment_fixed_size": 0,
        "kernarg_size": _argument_bytes(listing.launch),
        "user_sgpr_kernarg_segment_ptr": 1,
        "system_sgpr_workgroup_id_x": 1,
        "float_denorm_mode_32": 3,  # the default flushes
        **listing.descriptor,
    }
    yield from ("\t.p2align 6", f"\t.amdhsa_kernel {listing.launch.function}")
    yield from (f"\t\t.amdhsa_{field} {value}" for field, value in fields.items())
    yield "\t.end_amdhsa_kernel"


def _metadata(listing: Listing, dialect: Dialect) -> Iterator[str]:
    launch = listing.launch
    fields: dict[str, Any] = {
        "symbol": f"{launch.function}.kd",
        "kernarg_segment_size": _argument_bytes(launch),
        "kernarg_segment_align": 8,
        "group_segment_fixed_size": listing.lds_bytes,
        "private_segment_fixed_size": 0,
        "wavefront_size": dialect.wave_size,
        "max_flat_workgroup_size": launch.threads,
        **listing.metadata,
    }
    yield f"  - .name: {launch.function}"
    yield from (f"    .{field}: {value}" for field, value in fields.items())
    yield "    .args:"
    for argument, (offset, size) in zip(launch.arguments, argument_places(launch.arguments), strict=True):
        kind = "global_buffer, .address_space: global" if argument.kind == "pointer" else "by_value"
        # LLVM reads a bare n or y as a boolean.
        name = f"!str {json.dumps(argument.name)}"
        yield f"      - {{.name: {name}, .offset: {offset}, .size: {size}, .value_kind: {kind}}}"
