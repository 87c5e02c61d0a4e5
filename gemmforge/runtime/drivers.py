"""How the C interfaces of HIP, CUDA and OpenCL load a binary and launch its functions."""

from collections.abc import Callable
from typing import Any, cast

import attrs

from gemmforge import registry
from gemmforge.core.kernel import Kernel
from gemmforge.core.launch import Launch


@attrs.frozen
class Driver:
    """How one driver's C interface spells each step. Steps are calls that return a status, of which 0 is success."""

    header: str
    status: str
    invalid: str
    module: str
    function: str
    stream: str
    units: tuple[str, ...]  # statements that set `handle->units`
    load: Callable[[Kernel], str]  # loads `binary` into `*module`
    find: Callable[[str, Launch], list[str]]  # sets the given variable to the launch's function
    unload: str  # of the module `{}`
    helpers: str  # define `launch`, and `encode` if the driver has tensor maps
    package: tuple[str, str]  # for CMake: what to find, and what to link
    where: tuple[str, ...] = ()  # parameters that say where to load, if the driver has no current device
    release: str = ""  # of the function `{}`
    indirect: tuple[str, ...] = ()  # let the function `{}` follow pointers that it reads from memory
    preamble: str = ""  # lines before the header
    sized: bool = False  # `launch` also takes the count and the sizes of the arguments, with 0 for a pointer


HIP = Driver(
    "hip/hip_runtime_api.h",
    "hipError_t",
    "hipErrorInvalidValue",
    "hipModule_t",
    "hipFunction_t",
    "hipStream_t",
    (
        "int device;",
        "TRY(hipGetDevice(&device));",
        "TRY(hipDeviceGetAttribute(&handle->units, hipDeviceAttributeMultiprocessorCount, device));",
    ),
    lambda _: "hipModuleLoadData(module, binary)",
    lambda slot, launch: [f'hipModuleGetFunction(&{slot}, *module, "{launch.function}")'],
    "hipModuleUnload({})",
    """\
static hipError_t launch(hipFunction_t function, unsigned grid, unsigned threads, unsigned shared_bytes,
                         unsigned cluster, int overlapped, hipStream_t stream, void **arguments) {
    (void)overlapped;
    if (cluster > 1) return hipErrorInvalidValue;
    return hipModuleLaunchKernel(function, grid, 1, 1, threads, 1, 1, shared_bytes, stream, arguments, NULL);
}""",
    ("hip", "hip::host"),
)

CUDA = Driver(
    "cuda.h",
    "CUresult",
    "CUDA_ERROR_INVALID_VALUE",
    "CUmodule",
    "CUfunction",
    "CUstream",
    (
        "int device;",
        "TRY(cuCtxGetDevice(&device));",
        "TRY(cuDeviceGetAttribute(&handle->units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));",
    ),
    lambda _: "cuModuleLoadData(module, binary)",
    lambda slot, launch: [
        f'cuModuleGetFunction(&{slot}, *module, "{launch.function}")',
        f"cuFuncSetAttribute({slot}, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, {launch.dynamic_shared_bytes})",
        *[f"cuFuncSetAttribute({slot}, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)"] * (launch.cluster > 8),
    ],
    "cuModuleUnload({})",
    """\
static CUresult launch(CUfunction function, unsigned grid, unsigned threads, unsigned shared_bytes,
                       unsigned cluster, int overlapped, CUstream stream, void **arguments) {
    CUlaunchAttribute attributes[2] = {
        {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
         .value.programmaticStreamSerializationAllowed = overlapped},
        {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {cluster, 1, 1}},
    };
    CUlaunchConfig config = {grid, 1, 1, threads, 1, 1, shared_bytes, stream, attributes, cluster > 1 ? 2 : 1};
    return cuLaunchKernelEx(&config, function, arguments, NULL);
}

static inline CUresult encode(CUtensorMap *map, int element_bytes, int64_t base, unsigned rank,
                              const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                              int swizzle) {
    static const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                               : element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                    : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    CUtensorMapSwizzle pattern = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                 : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                 : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                 : CU_TENSOR_MAP_SWIZZLE_NONE;
    return cuTensorMapEncodeTiled(map, type, rank, (void *)(intptr_t)base, extents, strides, box, steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, pattern, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}""",
    ("CUDAToolkit", "CUDA::cuda_driver"),
)


def _load_stamped(kernel: Kernel) -> str:
    """The assembler knows where its binary has the IP version, and which dies run that binary."""
    position, dies = cast(Any, registry.backend(kernel.arch).assembler).stamp(kernel.module.binary)
    listed = ", ".join(f"{die:#x}" for die in (*dies, 0))
    return f"load_stamped(module, context, device, binary, sizeof binary, {position}, (cl_uint[]){{{listed}}})"


OPENCL = Driver(
    "CL/cl.h",
    "cl_int",
    "CL_INVALID_VALUE",
    "cl_program",
    "cl_kernel",
    "cl_command_queue",
    (
        "cl_uint engines, in_a_core;",
        "TRY(clGetDeviceInfo(device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof engines, &engines, NULL));",
        "TRY(clGetDeviceInfo(device, EUS_PER_CORE, sizeof in_a_core, &in_a_core, NULL));",
        "handle->units = (int)(engines / in_a_core);",
    ),
    _load_stamped,
    lambda slot, launch: [f'find(&{slot}, *module, "{launch.function}")'],
    "clReleaseProgram({})",
    """\
#include <stdlib.h>
#include <string.h>

enum { IP_VERSION = 0x4250, EUS_PER_CORE = 0x4254 }; /* of cl_intel_device_attribute_query */
enum { HOST_USM = 0x4200, DEVICE_USM, SHARED_USM }; /* CL_KERNEL_EXEC_INFO_INDIRECT_*_ACCESS_INTEL */

/* The driver takes a binary only with its own die's IP version. `dies` may run it, at any revision. */
static cl_int load_stamped(cl_program *program, cl_context context, cl_device_id device, const unsigned char *binary,
                           size_t size, size_t position, const cl_uint *dies) {
    cl_uint version;
    cl_int error;
    TRY(clGetDeviceInfo(device, IP_VERSION, sizeof version, &version, NULL));
    while (*dies && *dies != version >> 14) dies++;
    if (!*dies) return CL_INVALID_BINARY;
    unsigned char *copy = malloc(size);
    if (!copy) return CL_OUT_OF_HOST_MEMORY;
    memcpy(copy, binary, size);
    memcpy(copy + position, &version, sizeof version);
    binary = copy;
    *program = clCreateProgramWithBinary(context, 1, &device, &size, &binary, NULL, &error);
    free(copy);
    return error ? error : clBuildProgram(*program, 1, &device, "", NULL, NULL);
}

static cl_int find(cl_kernel *function, cl_program program, const char *name) {
    cl_int error;
    *function = clCreateKernel(program, name, &error);
    return error;
}

static cl_int launch(cl_kernel function, unsigned grid, unsigned threads, unsigned shared_bytes, unsigned cluster,
                     int overlapped, cl_command_queue queue, void **arguments, unsigned count, const size_t *sizes) {
    const size_t local = threads, global = local * grid;
    (void)overlapped;
    if (shared_bytes || cluster > 1) return CL_INVALID_VALUE;
    for (unsigned i = 0; i < count; i++) {
        void *pointer = sizes[i] ? NULL : (void *)(intptr_t)*(int64_t *)arguments[i];
        TRY(pointer ? clSetKernelArgSVMPointer(function, i, pointer)
                    : clSetKernelArg(function, i, sizes[i] ? sizes[i] : sizeof(int64_t), arguments[i]));
    }
    return clEnqueueNDRangeKernel(queue, function, 1, NULL, &global, &local, 0, NULL, NULL);
}""",
    ("OpenCL", "OpenCL::OpenCL"),
    where=("cl_context context", "cl_device_id device"),
    release="clReleaseKernel({})",
    indirect=tuple(
        f"clSetKernelExecInfo({{}}, {kind}_USM, sizeof(cl_uint), &(cl_uint){{{{1}}}})"
        for kind in ("HOST", "DEVICE", "SHARED")
    ),
    preamble="#ifndef CL_TARGET_OPENCL_VERSION\n#define CL_TARGET_OPENCL_VERSION 300\n#endif\n",
    sized=True,
)

# By the binary's suffix; a plugin with another format may add its own.
DRIVERS = {".hsaco": HIP, ".cubin": CUDA, ".zebin": OPENCL}
