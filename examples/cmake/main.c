/* Multiplies small integers through a generated library and compares with the host: demo [MxNxK[xBATCH]]... */
#include <string.h>

#include "device.h"

static int element(int64_t index) { return (int)((uint32_t)index * 2654435761u >> 29) - 4; }

static void *bf16_matrix(int64_t elements, int64_t seed) {
    uint16_t *host = malloc(2 * elements + 2);
    for (int64_t i = 0; i < elements; i++) {
        const float value = (float)element(i + seed);
        uint32_t bits;
        memcpy(&bits, &value, 4);
        host[i] = (uint16_t)(bits >> 16);
    }
    void *matrix = allocate(2 * elements + 2);
    upload(matrix, host, 2 * elements + 2);
    free(host);
    return matrix;
}

static int64_t wrong_elements(const gemmlib_library *library, int64_t m, int64_t n, int64_t k, int64_t count) {
    const int64_t elements = count * m * n;
    void *a = bf16_matrix(count * m * k, 0), *b = bf16_matrix(count * n * k, 7), *d = allocate(4 * elements + 4);
    gemmlib_call call = {.kind = GEMMLIB_BF16_F32_RCR, .m = m, .n = n, .k = k, .alpha = 1,
                         .a = a, .lda = k, .b = b, .ldb = k, .d = d, .ldd = n};
    if (count != 1) { /* one launch; these strides count bytes */
        call.kind = GEMMLIB_BF16_F32_RCR_BATCH, call.batch0 = count;
        call.a_stride0 = 2 * m * k, call.b_stride0 = 2 * n * k, call.d_stride0 = 4 * m * n;
    }
    call.workspace_bytes = gemmlib_workspace(library, &call);
    char *workspace = allocate(call.workspace_bytes + 256);
    call.workspace = workspace + -(uintptr_t)workspace % 256;
    CHECK(gemmlib_launch(library, &call, stream));

    float *result = malloc(4 * elements + 4);
    download(result, d, 4 * elements + 4);
    int64_t wrong = 0;
    for (int64_t i = 0; i < elements; i += elements * k < 1000000000 ? 1 : 1009) { /* a sample of a large one */
        const int64_t row = i / n, column = i / (m * n) * n + i % n;
        int sum = 0;
        for (int64_t j = 0; j < k; j++) sum += element(row * k + j) * element(column * k + j + 7);
        wrong += result[i] != (float)sum;
    }
    printf("%d of %dx%dx%d on %s: %d wrong\n", (int)count, (int)m, (int)n, (int)k,
           gemmlib_kernel_name(library, &call), (int)wrong);
    free(result);
    release(a), release(b), release(d), release(workspace);
    return wrong;
}

int main(int argc, char **argv) {
    char *usual[] = {"8x4096x4096", "197x197x64x12", "257x131x77", NULL};
    gemmlib_library library;
    int failed = 0;
    open_device(&library);
    for (char **shape = argc > 1 ? argv + 1 : usual; *shape; shape++) {
        int m, n, k, count = 1;
        CHECK(sscanf(*shape, "%dx%dx%dx%d", &m, &n, &k, &count) < 3 || (m | n | k | count) < 0);
        failed |= wrong_elements(&library, m, n, k, count) > 0;
    }
    CHECK(gemmlib_unload(&library));
    return failed;
}
