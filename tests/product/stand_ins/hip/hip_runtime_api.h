/* As much of HIP as a launcher uses. A function's handle is its name, and launches go to the test. */
#pragma once
typedef enum { hipSuccess, hipErrorInvalidValue } hipError_t;
typedef const void *hipModule_t, *hipStream_t;
typedef const char *hipFunction_t;
enum { hipDeviceAttributeMultiprocessorCount };

void (*on_launch)(const char *, unsigned, unsigned, unsigned, unsigned, int, const void *, void **);

#define hipGetDevice(device) (*(device) = 0)
#define hipDeviceGetAttribute(units, attribute, device) (*(units) = 12 + (attribute) + (device), hipSuccess)
#define hipModuleLoadData(module, image) (*(module) = (image), hipSuccess)
#define hipModuleGetFunction(function, module, name) (*(function) = (name), hipSuccess)
#define hipModuleUnload(module) ((module) = 0, hipSuccess)
#define hipModuleLaunchKernel(function, x, y, z, threads, ty, tz, shared, stream, arguments, extra) \
    (on_launch(function, x * y * z, threads * ty * tz, shared, 1, 0, stream, arguments), hipSuccess)
