/* As much of the CUDA driver as a launcher uses. A function's handle is its name, and launches go to the test. */
#pragma once
typedef enum { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE } CUresult;
typedef const void *CUmodule, *CUstream;
typedef const char *CUfunction;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef struct { int64_t element_bytes, base, rank, swizzle, extents[5], strides[5], box[5]; } CUtensorMap;
typedef enum {
    CU_TENSOR_MAP_DATA_TYPE_UINT8 = 1, CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2,
    CU_TENSOR_MAP_DATA_TYPE_UINT32 = 4, CU_TENSOR_MAP_DATA_TYPE_UINT64 = 8
} CUtensorMapDataType;
typedef enum {
    CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B = 32,
    CU_TENSOR_MAP_SWIZZLE_64B = 64, CU_TENSOR_MAP_SWIZZLE_128B = 128
} CUtensorMapSwizzle;
enum { CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };
enum { CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT };
enum { CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION };
typedef struct {
    int id;
    union { struct { unsigned x, y, z; } clusterDim; int programmaticStreamSerializationAllowed; } value;
} CUlaunchAttribute;
typedef struct {
    unsigned x, y, z, threads, ty, tz, shared;
    CUstream stream;
    CUlaunchAttribute *attributes;
    unsigned count;
} CUlaunchConfig;

void (*on_launch)(const char *, unsigned, unsigned, unsigned, unsigned, int, const void *, void **);

#define cuCtxGetDevice(device) (*(device) = 0)
#define cuDeviceGetAttribute(units, attribute, device) (*(units) = 12 + (attribute) + (device), CUDA_SUCCESS)
#define cuModuleLoadData(module, image) (*(module) = (image), CUDA_SUCCESS)
#define cuModuleGetFunction(function, module, name) (*(function) = (name), CUDA_SUCCESS)
#define cuFuncSetAttribute(function, attribute, value) CUDA_SUCCESS
#define cuModuleUnload(module) ((module) = 0, CUDA_SUCCESS)

static CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
    unsigned cluster = 1, overlapped = 0;
    for (const CUlaunchAttribute *each = c->attributes; each < c->attributes + c->count; each++) {
        if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = each->value.clusterDim.x;
        else overlapped = each->value.programmaticStreamSerializationAllowed;
    }
    on_launch(function, c->x * c->y * c->z, c->threads * c->ty * c->tz, c->shared, cluster, overlapped, c->stream, arguments);
    return extra ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

static CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, unsigned rank, void *base,
                                       const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                       const cuuint32_t *steps, int interleave, CUtensorMapSwizzle swizzle, int l2, int fill) {
    (void)steps, (void)interleave, (void)l2, (void)fill;
    *map = (CUtensorMap){type, (intptr_t)base, rank, swizzle, {0}, {0}, {0}};
    for (unsigned axis = 0; axis < rank; axis++) {
        map->extents[axis] = extents[axis];
        map->box[axis] = box[axis];
        if (axis) map->strides[axis - 1] = strides[axis - 1];
    }
    return CUDA_SUCCESS;
}
