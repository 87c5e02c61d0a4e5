"""What the driver and the dispatcher hand to each thread, by the kernel's `.ze_info`."""

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from gemmforge.emulation import GlobalMemory, Owners
from gemmforge.errors import CheckFailed
from gemmforge_intel_xe.emulator.groups import Groups
from gemmforge_intel_xe.emulator.threads import ABSENT, POISON, RUNNING, Array, Bunch, World
from gemmforge_intel_xe.reader.instruction import FILES
from gemmforge_intel_xe.reader.zebin import WORD, Kernel

Extent = tuple[int, int, int]
_BASE = 0x7A5C0  # of the block of arguments: any multiple of 64
_UNUSED = ("const_base", "global_base", "private_base_stateless", "buffer_offset", "global_id_offset")


def _poisoned(*shape: int) -> Array:
    return np.full((*shape[:-1], shape[-1] // 2), POISON, np.uint16).view(np.uint8)


@attrs.frozen
class Dispatch:
    kernel: Kernel
    grid: Extent  # workgroups
    group: Extent  # work-items
    arguments: Sequence[bytes]

    @property
    def threads(self) -> int:
        return int(-(-math.prod(self.group) // self.kernel.stated("simd_size")))

    def validate(self) -> None:
        kernel = self.kernel
        if (required := tuple(kernel.stated("required_work_group_size") or self.group)) != self.group:
            raise CheckFailed(f"{kernel.name} needs workgroups of {required}, not {self.group}")
        limit = kernel.chip.threads * 128 // kernel.stated("grf_count")
        if self.threads > limit or math.prod(self.group) > 1024:
            raise CheckFailed(f"a workgroup of {kernel.name} has {limit} threads and 1024 work-items at most")

    def _field(self, field: Mapping[str, int | str]) -> bytes:
        kind, size = field["arg_type"], int(field["size"])
        if kind == "arg_byvalue" or (kind == "arg_bypointer" and field.get("addrmode") == "stateless"):
            index = int(field["arg_index"])
            if index >= len(self.arguments) or len(self.arguments[index]) != size:
                raise CheckFailed(f"argument {index} of {self.kernel.name} has {size} bytes")
            return self.arguments[index]
        if kind in _UNUSED:
            return bytes(size)
        extents = {"local_size": self.group, "enqueued_local_size": self.group, "group_count": self.grid}
        extents["global_size"] = tuple(np.multiply(self.grid, self.group))
        if kind not in extents:
            raise CheckFailed(f"unknown payload argument {dict(field)}")
        return np.array(extents[str(kind)], np.uint32).tobytes()[:size]

    def cross_thread(self) -> Array:
        fields = self.kernel.info.get("payload_arguments") or []
        size = max((field["offset"] + field["size"] for field in fields), default=0)
        data = _poisoned(max(-(-size // 32) * 32, self.kernel.stated("inline_data_payload_size")))
        for field in fields:
            data[field["offset"] :][: field["size"]] = np.frombuffer(self._field(field), np.uint8)
        return data

    def local_ids(self) -> Array:
        """Threads × bytes: for each dimension that the kernel asks for, whole registers of 16-bit lanes."""
        simd, grf = self.kernel.stated("simd_size"), self.kernel.chip.grf
        fields = self.kernel.info.get("per_thread_payload_arguments") or []
        if any(field["arg_type"] != "local_id" for field in fields):
            raise CheckFailed(f"unknown per-thread payload {fields}")
        pitch, size = -(-2 * simd // grf) * grf, sum(field["size"] for field in fields)
        if size not in range(0, 4 * pitch, pitch):
            raise CheckFailed(f"local ids take {pitch} bytes in each dimension")
        ids, items = _poisoned(self.threads, 3, pitch).view(np.uint16), np.arange(self.threads * simd).reshape(-1, simd)
        for axis in range(3):
            ids[:, axis, :simd] = items // math.prod(self.group[:axis]) % self.group[axis]
        return ids.view(np.uint8).reshape(self.threads, -1)[:, :size]

    def start(self, groups: Array, memory: GlobalMemory, owners: Owners) -> dict[int, Bunch]:
        """The threads of these workgroups, by their entry point.

        A driver lets the hardware make the local ids, and skips their load, for some launches only. Here workgroups
        take the two entries in turn.
        """
        kernel, threads, grf = self.kernel, self.threads, self.kernel.chip.grf
        cross, local, inline = self.cross_thread(), self.local_ids(), kernel.stated("inline_data_payload_size")
        ids = np.arange(len(groups) * threads)
        group, thread = groups[ids // threads], ids % threads
        # Rows an odd number of cache lines apart keep one register of all threads out of a single cache set.
        registers = _poisoned(len(ids), FILES["r"] + kernel.stated("grf_count") * grf + 64)
        registers[:, FILES["cr"] :][:, :16] = 0
        header = registers[:, FILES["r"] :][:, :32]
        words = header.view(np.uint32)
        words[:, 0], header[:, 8], header[:, 11] = _BASE | 0x15, thread, threads
        words[:, 7], words[:, 6], words[:, 1] = np.unravel_index(group, self.grid[::-1])
        skip = kernel.stated("offset_to_skip_per_thread_data_load") // WORD
        generated = ((group + math.prod(self.grid)) % 2 == 1) & (skip > 0) if local.size else ids >= 0
        first = FILES["r"] + grf
        registers[~generated, first : first + inline] = cross[:inline]
        registers[generated, first : first + local.shape[1]] = local[thread[generated]]
        registers[generated, first + local.shape[1] : first + local.shape[1] + inline] = cross[:inline]
        simd, channels = kernel.stated("simd_size"), np.arange(32)
        present = (channels < simd) & (thread[:, None] * simd + channels < math.prod(self.group))
        block = np.concatenate([cross[inline:], local.ravel(), _poisoned(64)])
        shared = Groups(groups, threads, kernel.stated("slm_size"))
        world = World(memory, owners, shared, block, _BASE, header.copy())
        everyone = Bunch(world, ids, registers, np.where(present, RUNNING, ABSENT).astype(np.int32))
        if generated.all() or not generated.any():
            return {skip * int(generated[0]): everyone}
        return {0: everyone.part(~generated), skip: everyone.part(generated)}
