"""What stands behind standin.c: a HIP runtime that checks each call and hands launches to the emulator."""

import ctypes
import itertools
import re
import struct
import traceback

import numpy as np

from gemmforge.emulation import GlobalMemory
from gemmforge_amd_common import assembler, emulator

OUT_OF_MEMORY, NO_DEVICE, NOT_FOUND, CAPTURING, UNKNOWN = 2, 100, 500, 900, 999  # hipError_t
UNSAFE = (b"hipMalloc", b"hipFree", b"hipDeviceSynchronize", b"hipMemcpyHtoD", b"hipMemcpyDtoH")  # during a capture
NAME, UNITS, ARCH, PROPERTIES = 0, 388, 1160, 1472  # offsets in hipDeviceProp_tR0600, and its size
MULTIPROCESSOR_COUNT = 63  # hipDeviceAttribute_t
# From LLVM's AMDGPUUsage, "ELF Code Object".
EM_AMDGPU, MACHINES = 224, {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F, "gfx1201": 0x4E}
Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_size_t)


def put(address, kind, value):
    kind.from_address(address).value = value


class Runtime:
    def __init__(self, library, arches, units=2):
        self.arches, self.units = arches, units
        self.current, self.error, self.complaints = 0, 0, []
        self.blocks, self.modules, self.functions, self.queue, self.launches = {}, [None], [None], [], []
        self.objects, self.handles, self.captures, self.now = {}, itertools.count(0x100), {}, 0  # launches are seconds
        self.sources = {}  # code object -> assembly: the emulator runs text
        self.tamper = lambda assembly: assembly
        self.handler, self.library = Handler(self.handle), ctypes.CDLL(str(library))
        ctypes.c_void_p.in_dll(self.library, "handler").value = ctypes.cast(self.handler, ctypes.c_void_p).value

    def handle(self, name, words, count):
        try:
            status = (
                CAPTURING if self.captures and name in UNSAFE else getattr(self, name.decode())(*words[:count]) or 0
            )
        except Exception:
            self.complaints.append(traceback.format_exc())
            status = UNKNOWN
        if name != b"hipGetLastError":
            self.error = status or self.error
        return status

    def held(self, address, size):
        return any(
            device == self.current and base <= address and address + size <= base + block.size
            for base, (device, block) in self.blocks.items()
        )

    def hipRuntimeGetVersion(self, version):
        put(version, ctypes.c_int, 70100000)

    def hipGetLastError(self):
        error, self.error = self.error, 0
        return error

    def hipGetDeviceCount(self, count):
        put(count, ctypes.c_int, len(self.arches))
        return 0 if self.arches else NO_DEVICE

    def hipGetDevicePropertiesR0600(self, properties, device):
        ctypes.memset(properties, 0, PROPERTIES)
        for offset, text in ((NAME, "Stand-in"), (ARCH, f"{self.arches[device]}:sramecc+:xnack-")):
            ctypes.memmove(properties + offset, text.encode(), len(text))
        put(properties + UNITS, ctypes.c_int, self.units)

    def hipGetDevice(self, device):
        put(device, ctypes.c_int, self.current)

    def hipDeviceGetAttribute(self, value, attribute, device):
        assert attribute == MULTIPROCESSOR_COUNT and device < len(self.arches)
        put(value, ctypes.c_int, self.units)

    def hipSetDevice(self, device):
        assert device < len(self.arches)
        self.current = device

    def hipDeviceSynchronize(self):
        """Launches run as late as they may."""
        while self.queue:
            *arguments, device = self.queue.pop(0)
            memory = GlobalMemory()
            for base, (owner, block) in self.blocks.items():
                if owner == device:
                    memory.map(block, hex(base), writable=True)
            emulator.launch(*arguments, memory)

    def hipMalloc(self, pointer, size):
        assert size
        if size > 1 << 30:
            return OUT_OF_MEMORY
        block = np.full(size + 256, 0xFF, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self.blocks[block.ctypes.data] = self.current, block
        return put(pointer, ctypes.c_void_p, block.ctypes.data)

    def hipFree(self, pointer):
        self.hipDeviceSynchronize()
        del self.blocks[pointer]

    def hipMemcpyHtoD(self, target, source, size):
        assert self.held(target, size) and not self.held(source, 1)
        ctypes.memmove(target, source, size)

    def hipMemcpyDtoH(self, target, source, size):
        assert self.held(source, size) and not self.held(target, 1)
        ctypes.memmove(target, source, size)

    def hipModuleLoadData(self, module, image):
        header = ctypes.string_at(image, 64)
        kind, machine, sections, flags, entry_size, entries = struct.unpack("<16xHH20xQI6xHH2x", header)
        assert (header[:4], kind, machine) == (b"\x7fELF", 3, EM_AMDGPU), "a linked AMDGPU object"
        assert flags & 0xFF == MACHINES[self.arches[self.current]], "for the current device"
        binary = ctypes.string_at(image, sections + entry_size * entries)
        (assembly,) = {text for whole, text in self.sources.items() if whole.startswith(binary)}
        assert assembler.assemble(assembly, self.arches[self.current]).startswith(binary)
        self.modules.append((self.current, assembly))
        put(module, ctypes.c_void_p, len(self.modules) - 1)

    def hipModuleUnload(self, module):
        assert self.modules[module] and not self.queue
        self.modules[module] = None

    def hipModuleGetFunction(self, function, module, name):
        device, assembly = self.modules[module]
        name = ctypes.string_at(name).decode()
        metadata = re.search(rf"^  - \.name: {name}\n((?:    .*\n)+)", assembly, re.MULTILINE)
        if not metadata:
            return NOT_FOUND
        self.functions.append((device, assembly, name, metadata[1]))
        return put(function, ctypes.c_void_p, len(self.functions) - 1)

    def hipModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        device, assembly, name, metadata = self.functions[function]
        numbers = {key: int(value) for key, value in re.findall(r"^    \.(\w+): (\d+)$", metadata, re.MULTILINE)}
        assert device == self.current and bool(parameters) != bool(extra) and not shared
        assert all((gx, gy, gz)) and gx * bx < 2**32 and 0 < bx * by * bz <= numbers["max_flat_workgroup_size"]
        fields = [(int(x), int(y)) for x, y in re.findall(r"\.offset: (\d+), \.size: (\d+)", metadata)]
        if extra:
            first, buffer, second, size, end = (ctypes.c_uint64 * 5).from_address(extra)
            assert (first, second, end) == (1, 2, 3)
            assert ctypes.c_size_t.from_address(size).value == numbers["kernarg_segment_size"]
            places = [buffer + offset for offset, _ in fields]
        else:
            places = (ctypes.c_uint64 * len(fields)).from_address(parameters)
        arguments = bytearray(b"\xff" * numbers["kernarg_segment_size"])  # only what the metadata lists arrives
        for place, (offset, length) in zip(places, fields, strict=True):
            arguments[offset : offset + length] = ctypes.string_at(place, length)
        self.launches.append((name, stream))
        geometry = (gx, gy, gz), (bx, by, bz)
        launch = self.tamper(assembly), self.arches[device], name, *geometry, bytes(arguments), device
        self.captures.get(stream, self.queue).append(launch)

    def make(self, handle, contents=None):
        self.objects[number := next(self.handles)] = contents
        put(handle, ctypes.c_void_p, number)

    def destroy(self, handle):
        del self.objects[handle]

    hipStreamCreateWithFlags = hipEventCreateWithFlags = make
    hipStreamDestroy = hipGraphDestroy = hipGraphExecDestroy = hipEventDestroy = destroy

    def hipStreamBeginCapture(self, stream, mode):
        assert stream in self.objects and stream not in self.captures
        self.captures[stream] = []

    def hipStreamEndCapture(self, stream, graph):
        self.make(graph, self.captures.pop(stream))

    def hipGraphInstantiateWithFlags(self, ready, graph, flags):
        self.make(ready, self.objects[graph])

    def hipGraphUpload(self, ready, stream):
        assert {ready, stream} <= self.objects.keys()

    def hipGraphLaunch(self, ready, stream):
        self.queue += self.objects[ready]
        self.now += len(self.objects[ready])

    def hipEventRecord(self, event, stream):
        self.objects[event] = self.now

    def hipEventSynchronize(self, event):
        self.hipDeviceSynchronize()

    def hipEventElapsedTime(self, took, start, end):
        assert not self.queue, "hipErrorNotReady"
        put(took, ctypes.c_float, 1e3 * (self.objects[end] - self.objects[start]))
