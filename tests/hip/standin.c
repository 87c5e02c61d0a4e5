/* A stand-in for libamdhip64: the prototypes of hip_runtime_api.h, each passing its arguments to one handler. */
typedef __SIZE_TYPE__ size_t;
typedef __UINT64_TYPE__ uint64_t;

int (*handler)(const char *name, const uint64_t *arguments, size_t count);

#define FORWARD(...) { \
    const uint64_t words[] = {0, __VA_ARGS__}; \
    return handler(__func__, words + 1, sizeof words / sizeof *words - 1); }
#define P(pointer) (size_t)(pointer)

int hipRuntimeGetVersion(int *version) FORWARD(P(version))
int hipGetLastError(void) FORWARD()
int hipGetDeviceCount(int *count) FORWARD(P(count))
int hipGetDevicePropertiesR0600(void *properties, int device) FORWARD(P(properties), device)
int hipGetDevice(int *device) FORWARD(P(device))
int hipDeviceGetAttribute(int *value, int attribute, int device) FORWARD(P(value), attribute, device)
int hipSetDevice(int device) FORWARD(device)
int hipDeviceSynchronize(void) FORWARD()
int hipMalloc(void **pointer, size_t size) FORWARD(P(pointer), size)
int hipFree(void *pointer) FORWARD(P(pointer))
int hipMemcpyHtoD(void *to, const void *from, size_t size) FORWARD(P(to), P(from), size)
int hipMemcpyDtoH(void *to, void *from, size_t size) FORWARD(P(to), P(from), size)
int hipModuleLoadData(void **module, const void *image) FORWARD(P(module), P(image))
int hipModuleUnload(void *module) FORWARD(P(module))
int hipModuleGetFunction(void **function, void *module, const char *name) FORWARD(P(function), P(module), P(name))
int hipStreamCreateWithFlags(void **stream, unsigned flags) FORWARD(P(stream), flags)
int hipStreamBeginCapture(void *stream, int mode) FORWARD(P(stream), mode)
int hipStreamEndCapture(void *stream, void **graph) FORWARD(P(stream), P(graph))
int hipGraphInstantiateWithFlags(void **ready, void *graph, uint64_t flags) FORWARD(P(ready), P(graph), flags)
int hipGraphUpload(void *ready, void *stream) FORWARD(P(ready), P(stream))
int hipGraphLaunch(void *ready, void *stream) FORWARD(P(ready), P(stream))
int hipEventCreateWithFlags(void **event, unsigned flags) FORWARD(P(event), flags)
int hipEventRecord(void *event, void *stream) FORWARD(P(event), P(stream))
int hipEventSynchronize(void *event) FORWARD(P(event))
int hipEventElapsedTime(float *took, void *start, void *end) FORWARD(P(took), P(start), P(end))
int hipStreamDestroy(void *stream) FORWARD(P(stream))
int hipGraphDestroy(void *graph) FORWARD(P(graph))
int hipGraphExecDestroy(void *ready) FORWARD(P(ready))
int hipEventDestroy(void *event) FORWARD(P(event))
int hipModuleLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                          unsigned shared, void *stream, void **parameters, void **extra)
    FORWARD(P(function), gx, gy, gz, bx, by, bz, shared, P(stream), P(parameters), P(extra))
