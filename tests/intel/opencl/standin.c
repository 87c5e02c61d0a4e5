/* A stand-in for an OpenCL driver: what the ICD loader looks up by name. standin.py supplies all the rest. */
typedef __SIZE_TYPE__ size_t;

int (*platform_ids)(size_t count, void *platforms, void *found);
int (*platform_info)(void *platform, size_t name, size_t size, void *value, void *length);

int clIcdGetPlatformIDsKHR(unsigned count, void *platforms, void *found) {
    return platform_ids(count, platforms, found);
}

static int info(void *platform, unsigned name, size_t size, void *value, void *length) {
    return platform_info(platform, name, size, value, length);
}

static int same(const char *a, const char *b) { return *a == *b && (!*a || same(a + 1, b + 1)); }

void *clGetExtensionFunctionAddress(const char *name) {
    if (same(name, "clGetPlatformInfo")) return info;
    return same(name, "clIcdGetPlatformIDsKHR") ? clIcdGetPlatformIDsKHR : 0;
}
