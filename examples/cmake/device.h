/* Opening a device, and its memory, in whichever runtime the library was generated for. */
#pragma once
#include <stdio.h>
#include <stdlib.h>

#include "gemmlib.h"

#define CHECK(step) do { const int status = (int)(step); \
    if (status) { fprintf(stderr, "%s gave %d\n", #step, status); exit(2); } } while (0)

#if defined GEMMLIB_CUDA

static CUstream stream;
static void open_device(gemmlib_library *library) {
    CUdevice device;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(gemmlib_load(library));
}
static void *allocate(size_t size) { CUdeviceptr block; CHECK(cuMemAlloc(&block, size)); return (void *)block; }
static void release(void *block) { CHECK(cuMemFree((CUdeviceptr)block)); }
static void upload(void *to, void *from, size_t size) { CHECK(cuMemcpyHtoD((CUdeviceptr)to, from, size)); }
static void download(void *to, void *from, size_t size) { CHECK(cuMemcpyDtoH(to, (CUdeviceptr)from, size)); }

#elif defined GEMMLIB_HIP

static hipStream_t stream;
static void open_device(gemmlib_library *library) { CHECK(gemmlib_load(library)); }
static void *allocate(size_t size) { void *block; CHECK(hipMalloc(&block, size)); return block; }
static void release(void *block) { CHECK(hipFree(block)); }
static void upload(void *to, void *from, size_t size) { CHECK(hipMemcpyHtoD(to, from, size)); }
static void download(void *to, void *from, size_t size) { CHECK(hipDeviceSynchronize()); CHECK(hipMemcpyDtoH(to, from, size)); }

#elif defined GEMMLIB_OPENCL

static cl_context context;
static cl_command_queue stream;
/* Takes the first GPU that the library loads on. */
static void open_device(gemmlib_library *library) {
    cl_platform_id platforms[8];
    cl_uint count;
    cl_int error = CL_DEVICE_NOT_FOUND;
    CHECK(clGetPlatformIDs(8, platforms, &count));
    for (cl_uint i = 0; error && i < count && i < 8; i++) {
        cl_device_id device;
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_GPU, 1, &device, NULL)) continue;
        context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
        CHECK(error);
        if ((error = gemmlib_load(library, context, device))) clReleaseContext(context);
        else stream = clCreateCommandQueueWithProperties(context, device, NULL, &error);
    }
    CHECK(error);
}
static void *allocate(size_t size) { void *block = clSVMAlloc(context, CL_MEM_READ_WRITE, size, 0); CHECK(!block); return block; }
static void release(void *block) { CHECK(clFinish(stream)); clSVMFree(context, block); }
static void upload(void *to, void *from, size_t size) { CHECK(clEnqueueSVMMemcpy(stream, CL_TRUE, to, from, size, 0, NULL, NULL)); }
static void download(void *to, void *from, size_t size) { upload(to, from, size); }

#endif
