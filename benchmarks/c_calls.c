/* Repeats one bf16 product in the layout rcr from C: through the generated library `gemmlib`, or through cuBLAS. */
#include "gemmlib.h"

enum { OP_N = 0, OP_T = 1, BF16 = 14, COMPUTE_32F = 68, DEFAULT_ALGORITHM = -1 }; /* of cublas_api.h */
typedef int GemmEx(void *handle, int, int, int, int, int, const void *alpha, const void *, int, int, const void *, int,
                   int, const void *beta, void *, int, int, int, int);

static gemmlib_library library;

int load(void) { return gemmlib_load(&library); }

int ours(void *stream, void *workspace, size_t bytes, int times, int m, int n, int k, void *a, void *b, void *d) {
    const gemmlib_call call = {.kind = GEMMLIB_BF16_BF16_RCR, .m = m, .n = n, .k = k, .alpha = 1, .a = a, .lda = k,
                               .b = b, .ldb = k, .d = d, .ldd = n, .workspace = workspace, .workspace_bytes = bytes};
    int status = 0;
    while (times-- && !status) status = gemmlib_launch(&library, &call, stream);
    return status;
}

/* cuBLAS is column-major, so it gets the transposed product. */
int theirs(GemmEx *gemm, void *handle, int times, int m, int n, int k, void *a, void *b, void *d) {
    const float one = 1, zero = 0;
    int status = 0;
    while (times-- && !status)
        status = gemm(handle, OP_T, OP_N, n, m, k, &one, b, BF16, k, a, BF16, k, &zero, d, BF16, n, COMPUTE_32F,
                      DEFAULT_ALGORITHM);
    return status;
}
