/* A stand-in for NVIDIA's driver: two Hopper GPUs and an A100, whose memory is the host's. It holds each call to the
   rules in cuda.h, and hands launches to a callback. Its tensor maps are the encoder's arguments in plain words. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, CAPTURING = 900 };
typedef struct { int id; char pad[4]; union { unsigned words[3]; char pad[64]; void *pointer; } value; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;
typedef struct { intptr_t context; int shared, cluster; } Function;

static __thread intptr_t stack[16];
static __thread int depth, mode;
int capturing, copies, encodes, shifting, driver_version = 13000, live;
static intptr_t recorded, now; /* launches: in the graph being captured, and replayed */
int (*on_launch)(intptr_t context, uint64_t *settings, void **parameters);
#define CONTEXT if (!depth) return INVALID_CONTEXT
#define UNSAFE CONTEXT; if (capturing && mode != 2) return CAPTURING

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = driver_version; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "as the stand-in says"; return 0; }
int cuDeviceGetCount(int *count) { *count = 3; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, device < 2 ? "H100" : "A100"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  switch (which) {
    case 11: *value = INT32_MAX; return 0;
    case 16: *value = 132; return 0;
    case 75: *value = device < 2 ? 9 : 8; return 0;
    case 76: *value = 0; return 0;
    case 97: *value = 232448; return 0;
  }
  return INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = 100 + device; return 0; }
int cuCtxPushCurrent(intptr_t context) { stack[++depth] = context; return 0; }
int cuCtxPopCurrent(intptr_t *context) { CONTEXT; *context = stack[depth--]; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = stack[depth]; return 0; }
int cuCtxSynchronize(void) { CONTEXT; return capturing ? CAPTURING : 0; }
int cuStreamSynchronize(void *stream) { UNSAFE; return 0; }
int cuThreadExchangeStreamCaptureMode(int *other) { int old = mode; mode = *other; *other = old; return 0; }
int cuMemAlloc(void **address, size_t size) { UNSAFE; return !size || posix_memalign(address, 256, size); }
int cuMemFree(void *address) { UNSAFE; free(address); return 0; }
int cuMemcpyHtoD(void *to, void *from, size_t size) { UNSAFE; copies++; memcpy(to, from, size); return 0; }
int cuMemcpyDtoH(void *to, void *from, size_t size) { UNSAFE; copies++; memcpy(to, from, size); return 0; }
typedef struct { size_t x, y; int kind; char *host, *device; void *array; size_t pitch; } End;
typedef struct { End from, to; size_t width, height; } Rows;
static char *row(End *end, size_t y) { return (end->kind == 1 ? end->host : end->device) + (end->y + y) * end->pitch + end->x; }
int cuMemcpy2D(Rows *rows) {
  UNSAFE;
  for (End *end = &rows->from; end <= &rows->to; end++)
    if (end->kind < 1 || end->kind > 2 || end->pitch > INT32_MAX || end->pitch < end->x + rows->width) return INVALID_VALUE;
  copies++;
  for (size_t y = 0; y < rows->height; y++) memcpy(row(&rows->to, y), row(&rows->from, y), rows->width);
  return 0;
}
int cuModuleLoadData(intptr_t *module, void *image) {
  UNSAFE;
  *module = stack[depth];
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0;
}
int cuModuleGetFunction(Function **function, intptr_t module, char *name) {
  UNSAFE;
  *function = malloc(sizeof(Function));
  **function = (Function){module, 49152, 8};
  return 0;
}
int cuFuncGetAttribute(int *value, int which, Function *function) { *value = 1024; return which != 1; }
int cuFuncSetAttribute(Function *function, int which, int value) {
  if (which == 14) return function->cluster = value ? 16 : 8, 0;
  if (which != 8 || value + 1024 > 232448) return INVALID_VALUE;
  function->shared = value;
  return 0;
}
int cuTensorMapReplaceAddress(uint64_t *map, uint64_t base) {
  CONTEXT;
  if ((uintptr_t)map % 64 || base % 16) return INVALID_VALUE;
  map[0] = base >> shifting;
  return 0;
}
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t base, uint64_t *extents, uint64_t *strides,
                           unsigned *box, unsigned *steps, int interleave, int swizzle, int promotion, int fill) {
  if (rank < 1 || rank > 5 || interleave || promotion != 2 || fill) return INVALID_VALUE;
  unsigned row = box[0] * (type == 4 ? 8 : 1 << type);
  if (row % 16 || (swizzle && row > 16u << swizzle)) return INVALID_VALUE;
  memset(map, 0, 128);
  map[1] = type, map[2] = rank, map[3] = swizzle;
  for (unsigned i = 0; i < rank; i++) {
    if (extents[i] > 1u << 31 || !extents[i] || !box[i] || box[i] > 256 || steps[i] != 1 || (i && strides[i - 1] % 16)) return INVALID_VALUE;
    if (i && (!strides[i - 1] || strides[i - 1] >> 40)) return INVALID_VALUE;
    map[4 + i] = extents[i], map[9 + i] = (i ? strides[i - 1] << 16 : 0) | box[i];
  }
  encodes++;
  return cuTensorMapReplaceAddress(map, base);
}
int cuLaunchKernelEx(Config *config, Function *function, void **parameters, void **extra) {
  CONTEXT;
  if (function->context != stack[depth]) return INVALID_HANDLE;
  if (extra || config->shared > function->shared || !config->grid[0]) return INVALID_VALUE;
  if (config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1) return INVALID_VALUE;
  uint64_t settings[] = {config->grid[0], config->block[0], config->shared, (uint64_t)config->stream, 1, 0};
  for (Attribute *each = config->attributes; each < config->attributes + config->count; each++) {
    if (each->id == 4) settings[4] = each->value.words[0] * each->value.words[1] * each->value.words[2];
    else if (each->id == 6) settings[5] = each->value.words[0];
    else return INVALID_VALUE;
  }
  if (config->grid[0] >> 31 || config->grid[0] % settings[4] || settings[4] > function->cluster) return INVALID_VALUE;
  recorded += capturing && config->stream == &live;
  return on_launch ? on_launch(stack[depth], settings, parameters) : 0;
}

/* A graph is its count of launches, each of which takes a millisecond. `live` counts what has to be destroyed. */
static int make(intptr_t **handle, intptr_t value) { CONTEXT; live++; *(*handle = malloc(8)) = value; return 0; }
static int destroy(intptr_t *handle) { live--; free(handle); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { CONTEXT; live++; *stream = &live; return 0; }
int cuStreamDestroy(void *stream) { live--; return capturing ? CAPTURING : 0; }
int cuStreamBeginCapture(void *stream, int how) { recorded = 0; return !stream || capturing++ ? CAPTURING : 0; }
int cuStreamEndCapture(void *stream, intptr_t **graph) { return capturing-- ? make(graph, recorded) : INVALID_VALUE; }
int cuGraphInstantiateWithFlags(intptr_t **ready, intptr_t *graph, uint64_t flags) { return make(ready, *graph); }
int cuGraphUpload(intptr_t *ready, void *stream) { return 0; }
int cuGraphLaunch(intptr_t *ready, void *stream) { UNSAFE; now += *ready; return 0; }
int cuEventCreate(intptr_t **event, unsigned flags) { return flags || make(event, 0); }
int cuEventRecord(intptr_t *event, void *stream) { *event = now; return 0; }
int cuEventSynchronize(intptr_t *event) { UNSAFE; return 0; }
int cuEventElapsedTime(float *took, intptr_t *start, intptr_t *end) { *took = *end - *start; return 0; }

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
#define OFFER(function) if (!strcmp(name, #function)) *found = function;
  *found = 0;
  OFFER(cuInit) OFFER(cuDriverGetVersion) OFFER(cuGetErrorString) OFFER(cuDeviceGetCount) OFFER(cuDeviceGet)
  OFFER(cuDeviceGetName) OFFER(cuDeviceGetAttribute) OFFER(cuDevicePrimaryCtxRetain) OFFER(cuCtxPushCurrent)
  OFFER(cuCtxPopCurrent) OFFER(cuCtxGetCurrent) OFFER(cuCtxSynchronize) OFFER(cuStreamSynchronize)
  OFFER(cuThreadExchangeStreamCaptureMode) OFFER(cuMemAlloc) OFFER(cuMemFree) OFFER(cuMemcpyHtoD) OFFER(cuMemcpyDtoH)
  OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuFuncGetAttribute) OFFER(cuFuncSetAttribute)
  OFFER(cuTensorMapReplaceAddress) OFFER(cuTensorMapEncodeTiled) OFFER(cuLaunchKernelEx)
  OFFER(cuStreamCreate) OFFER(cuStreamDestroy) OFFER(cuStreamBeginCapture) OFFER(cuStreamEndCapture)
  OFFER(cuGraphInstantiateWithFlags) OFFER(cuGraphUpload) OFFER(cuGraphLaunch) OFFER(cuEventCreate)
  OFFER(cuMemcpy2D) OFFER(cuEventRecord) OFFER(cuEventSynchronize) OFFER(cuEventElapsedTime)
  if (!strcmp(name, "cuGraphDestroy") || !strcmp(name, "cuGraphExecDestroy") || !strcmp(name, "cuEventDestroy"))
    *found = destroy;
  if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
  if (status) *status = !*found;
  return 0;
}
