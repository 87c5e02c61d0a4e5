"""What stands behind standin.c: an OpenCL driver that checks each call and hands launches to the emulator."""

import ctypes
import functools
import inspect
import struct
import traceback
from types import SimpleNamespace

from gemmforge.emulation import GlobalMemory
from gemmforge.emulation.memory import poisoned
from gemmforge_intel_xe.emulator import Dispatch, run
from gemmforge_intel_xe.reader.zebin import read, version_position

# Places in the dispatch table of cl_icd.h.
TABLE = {1: "GetPlatformInfo", 2: "GetDeviceIDs", 3: "GetDeviceInfo", 4: "CreateContext", 8: "GetContextInfo"}
TABLE |= {12: "GetCommandQueueInfo", 27: "CreateProgramWithBinary", 30: "BuildProgram", 32: "GetProgramInfo"}
TABLE |= {33: "GetProgramBuildInfo", 34: "CreateKernel", 38: "SetKernelArg", 39: "GetKernelInfo", 41: "Finish"}
TABLE |= {47: "Finish", 59: "EnqueueNDRangeKernel", 123: "CreateCommandQueueWithProperties", 126: "SVMAlloc"}
TABLE |= {127: "SVMFree", 129: "EnqueueSVMMemcpy", 134: "SetKernelArgSVMPointer", 135: "SetKernelExecInfo"}
TABLE |= {45: "GetEventProfilingInfo", 84: "CreateUserEvent", 85: "SetUserEventStatus", 106: "EnqueueBarrier"}
TABLE |= dict.fromkeys((6, 7, 10, 11, 28, 29, 36, 37, 43, 44, 46, 95, 96), "Ignore")  # retain, release and flush
NOT_FOUND, INVALID_VALUE, INVALID_BINARY, INVALID_KERNEL_NAME = -1, -30, -42, -46
PROFILING, GPU, ANY_SIZE, WORD = 2, 4, 1 << 23, 0xFFFFFFFF
Function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 9)


def put(address, code, *values):
    if address:
        ctypes.memmove(address, struct.pack(code, *values), struct.calcsize(code))


def word(address):
    return ctypes.c_uint64.from_address(address).value


def answer(known, name, size, value, length):
    """An int has 32 bits, and a list holds 64-bit numbers."""
    data = known[name & WORD]
    if data is None:
        return INVALID_VALUE
    if isinstance(data, str):
        data = data.encode() + b"\0"
    else:
        data = struct.pack("I", data) if isinstance(data, int) else struct.pack(f"{len(data)}Q", *data)
    put(length, "Q", len(data))
    if value and size < len(data):
        return INVALID_VALUE
    return put(value, f"{len(data)}s", data)


class Driver:
    def __init__(self, library, versions):
        """A device for each IP version; None is another vendor's."""
        self.objects, self.blocks, self.queue, self.launches, self.complaints = {}, {}, [], [], []
        self.gates = set()  # user events that the queue waits for
        self.tamper = lambda binary: binary
        self.functions = [Function(functools.partial(self.handle, TABLE.get(n, f"entry {n}"))) for n in range(180)]
        self.functions[0] = Function(functools.partial(self.handle, "GetPlatformIDs"))
        self.table = (Function * 180)(*self.functions)
        self.platform = self.new()
        self.devices = [self.new(version=version) for version in versions]
        self.library = ctypes.CDLL(str(library))
        for index, name in enumerate(("platform_ids", "platform_info")):
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(self.functions[index], ctypes.c_void_p).value

    def new(self, status=0, **fields):
        head = ctypes.c_void_p(ctypes.addressof(self.table))
        self.objects[ctypes.addressof(head)] = SimpleNamespace(head=head, **fields)
        put(status, "i", 0)
        return ctypes.addressof(head)

    def handle(self, name, *words):
        try:
            method = getattr(self, name)
            return method(*words[: len(inspect.signature(method).parameters)]) or 0
        except Exception:
            self.complaints.append(traceback.format_exc())
            return INVALID_VALUE

    def Ignore(self):
        pass

    def GetPlatformIDs(self, count, platforms, found):
        put(platforms, "Q", self.platform)
        put(found, "I", 1)

    def GetPlatformInfo(self, platform, name, size, value, length):
        known = {0x900: "FULL_PROFILE", 0x901: "OpenCL 3.0 ", 0x902: "Stand-in", 0x903: "Stand-in"}
        return answer(known | {0x904: "cl_khr_icd", 0x920: "STANDIN"}, name, size, value, length)

    def GetDeviceIDs(self, platform, kind, count, devices, found):
        matching = self.devices if kind & GPU else []
        put(found, "I", len(matching))
        put(devices, f"{len(matching)}Q", *matching)
        return 0 if matching else NOT_FOUND

    def GetDeviceInfo(self, device, name, size, value, length):
        version = self.objects[device].version
        known = {0x1000: [GPU], 0x1002: 16, 0x102B: "Stand-in GPU", 0x102D: "26.27", 0x102F: "OpenCL 3.0 NEO "}
        known |= {0x1030: "cl_intel_device_attribute_query " * bool(version), 0x1031: [self.platform]}
        return answer(known | {0x4000: None, 0x4250: version, 0x4254: 8}, name, size, value, length)

    def CreateContext(self, properties, count, devices, notify, data, status):
        assert count & WORD == 1
        return self.new(status, device=word(devices))

    def GetContextInfo(self, context, name, size, value, length):
        return answer({0x1081: [self.objects[context].device]}, name, size, value, length)

    def CreateCommandQueueWithProperties(self, context, device, properties, status):
        flags = word(properties + 8) if properties and word(properties) else 0
        assert not flags & ~PROFILING, "an in-order queue"
        return self.new(status, context=context, device=device, flags=flags)

    def GetCommandQueueInfo(self, queue, name, size, value, length):
        known = {0x1090: [self.objects[queue].context], 0x1091: [self.objects[queue].device], 0x1093: [0]}
        return answer(known, name, size, value, length)

    def CreateProgramWithBinary(self, context, count, devices, lengths, binaries, statuses, status):
        binary = ctypes.string_at(word(binaries), word(lengths))
        if struct.unpack_from("I", binary, version_position(binary))[0] != self.objects[word(devices)].version:
            return put(status, "i", INVALID_BINARY)
        return self.new(status, context=context, kernels=read(self.tamper(binary)), built=False)

    def BuildProgram(self, program):
        self.objects[program].built = True

    def GetProgramInfo(self, program, name, size, value, length):
        context = self.objects[program].context
        return answer({0x1161: [context], 0x1163: [self.objects[context].device]}, name, size, value, length)

    def GetProgramBuildInfo(self, program, device, name, size, value, length):
        return answer({0x1183: ""}, name, size, value, length)

    def CreateKernel(self, program, name, status):
        program, name = self.objects[program], ctypes.string_at(name).decode()
        assert program.built
        if name not in program.kernels:
            return put(status, "i", INVALID_KERNEL_NAME)
        kernel = program.kernels[name]
        fields = {field["arg_index"]: field for field in kernel.info["payload_arguments"] if "arg_index" in field}
        return self.new(status, context=program.context, kernel=kernel, fields=fields, values={}, others=[])

    def GetKernelInfo(self, kernel, name, size, value, length):
        kernel = self.objects[kernel]
        known = {0x1190: kernel.kernel.name, 0x1191: max(kernel.fields) + 1, 0x1193: [kernel.context]}
        return answer(known, name, size, value, length)

    def SetKernelArg(self, kernel, index, size, value):
        kernel, given = self.objects[kernel], ctypes.string_at(value, size)
        field = kernel.fields[index & WORD]
        assert size == field["size"] and (field["arg_type"] == "arg_byvalue" or not any(given)), "a value or no buffer"
        kernel.values[index & WORD] = given

    def SetKernelArgSVMPointer(self, kernel, index, pointer):
        kernel = self.objects[kernel]
        assert kernel.fields[index & WORD]["arg_type"] == "arg_bypointer"
        kernel.values[index & WORD] = struct.pack("Q", pointer)

    def SetKernelExecInfo(self, kernel, name, size, value):
        kernel = self.objects[kernel]
        if name & WORD == 0x11B6:
            kernel.others = [word(value + at) for at in range(0, size, 8)]
            assert size and all(self.holder(kernel.context, each, 1) for each in kernel.others)
        else:
            assert name & WORD in (0x4200, 0x4201, 0x4202) and size == 4, "indirect access, which is to USM alone"

    def CreateUserEvent(self, context, status):
        return self.new(status)

    def EnqueueBarrier(self, queue, count, waits, event):
        self.gates.add(word(waits))
        put(event, "Q", self.new())

    def SetUserEventStatus(self, event, status):
        assert not status & WORD
        self.gates.discard(event)

    def GetEventProfilingInfo(self, event, name, size, value, length):
        """Each launch takes a second, and another passes before the next."""
        event = self.objects[event]
        assert event.profiled and not self.queue, "CL_PROFILING_INFO_NOT_AVAILABLE"
        return answer({0x1282: [event.start], 0x1283: [event.start + 10**9]}, name, size, value, length)

    def EnqueueNDRangeKernel(self, queue, kernel, dimensions, offset, total, local, waits, events, event):
        kernel = self.objects[kernel]
        assert kernel.context == self.objects[queue].context and dimensions & WORD == 1 and not offset
        assert word(total) and word(total) % word(local) == 0
        arguments, memory = [kernel.values[index] for index in range(max(kernel.fields) + 1)], GlobalMemory()
        pointers = [arguments[index] for index, field in kernel.fields.items() if field["arg_type"] == "arg_bypointer"]
        named = [*kernel.others, *(int.from_bytes(each, "little") for each in pointers)]
        for base in {self.holder(kernel.context, each, 1) for each in named} - {None}:  # only these are resident
            memory.map(self.blocks[base][1], hex(base), writable=True)
        self.queue.append(
            (Dispatch(kernel.kernel, (word(total) // word(local), 1, 1), (word(local), 1, 1), arguments), memory)
        )
        self.launches.append(kernel.kernel.name)
        put(event, "Q", self.new(profiled=self.objects[queue].flags, start=len(self.launches) * 2 * 10**9))

    def Finish(self):
        """Launches run as late as they may."""
        assert not self.gates, "it would wait for ever"
        while self.queue:
            run(*self.queue.pop(0))

    def holder(self, context, address, size):
        held = (b for b, (c, block) in self.blocks.items() if c == context and b <= address <= b + block.size - size)
        return next(held, None)

    def SVMAlloc(self, context, flags, size, alignment):
        assert size and alignment & WORD <= 128 and flags & ~ANY_SIZE == 1
        if size > 1 << 30:
            return 0
        block = poisoned(size + 128)[128:]
        self.blocks[block.ctypes.data] = context, block
        return block.ctypes.data

    def SVMFree(self, context, pointer):
        assert not self.queue, "clSVMFree does not wait"
        del self.blocks[pointer]

    def EnqueueSVMMemcpy(self, queue, blocking, target, source, size, waits, events, event):
        context = self.objects[queue].context
        assert blocking & WORD and bool(self.holder(context, target, size)) != bool(self.holder(context, source, size))
        self.Finish()
        ctypes.memmove(target, source, size)
        put(event, "Q", self.new())
