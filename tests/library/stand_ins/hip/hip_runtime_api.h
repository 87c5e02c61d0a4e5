/* Declares what tests/hip/standin.c defines. */
#pragma once
#include <stddef.h>
typedef enum { hipSuccess, hipErrorInvalidValue } hipError_t;
typedef struct module *hipModule_t;
typedef struct function *hipFunction_t;
typedef struct stream *hipStream_t;
enum { hipDeviceAttributeMultiprocessorCount = 63 };

hipError_t hipGetDevice(int *), hipDeviceGetAttribute(int *, int, int), hipDeviceSynchronize(void);
hipError_t hipMalloc(void **, size_t), hipFree(void *);
hipError_t hipMemcpyHtoD(void *, void *, size_t), hipMemcpyDtoH(void *, void *, size_t);
hipError_t hipModuleLoadData(hipModule_t *, const void *), hipModuleUnload(hipModule_t);
hipError_t hipModuleGetFunction(hipFunction_t *, hipModule_t, const char *);
hipError_t hipModuleLaunchKernel(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 hipStream_t, void **, void **);
