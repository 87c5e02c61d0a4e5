// bf16 GEMMs for Intel's compiler, as peers of the generated ones: D (m x n, f32, rows) = A (m x k, rows) * B.
// B's columns are contiguous if B_COLUMNS, else its rows. A sub-group of LANES computes TM x TN in steps of TK;
// a work-group is WM x WN sub-groups and looks AHEAD steps ahead.

#define UNROLL __attribute__((opencl_unroll_hint))
#define ROLLED __attribute__((opencl_unroll_hint(1)))
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define THREADS (WM * WN)
#define GEMM(name)                                                                                                     \
    __attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(THREADS * LANES, 1, 1))) kernel void name(   \
        global ushort *a, global ushort *b, global float *d, int m, int n, int k, int lda, int ldb, int ldd)
#define PLACE                                                                                                          \
    const int thread = get_sub_group_id(), lane = get_sub_group_local_id();                                            \
    const int m0 = get_group_id(1) * WM * TM, n0 = get_group_id(0) * WN * TN;                                          \
    const int tm = thread / WN * TM, tn = thread % WN * TN;                                                            \
    float8 sums[TM / 8][TN / LANES] = {0}
#define STORE                                                                                                          \
    EACH(i, TM / 8) EACH(j, TN / LANES) EACH(r, 8) {                                                                   \
        const int row = m0 + tm + 8 * i + r, column = n0 + tn + LANES * j + lane;                                      \
        if (row < m && column < n) d[row * ldd + column] = sums[i][j][r];                                              \
    }

#ifdef ONLY_BLOCKS
// Rows aligned to 16 bytes: 2D block loads straight to registers, and a prefetch that the work-group shares.
#define SURFACE_A a, 2 * k, m, 2 * lda
#if B_COLUMNS
#define SURFACE_B b, 2 * k, n, 2 * ldb
#else
#define SURFACE_B b, 2 * n, k, 2 * ldb
#endif
#define SHARES(i, blocks) EACH(round, ((blocks) + THREADS - 1) / THREADS) for (int i = (round * THREADS + thread) % (blocks), once = 1; once; once = 0)
#define PREFETCH_ROWS(surface, first, rows, at)                                                                        \
    SHARES(i, (rows) / 8 * (TK / 32))                                                                                  \
    intel_sub_group_2d_block_prefetch_16b_8r16x2c(surface, (int2)(at + i % (TK / 32) * 32, first + i / (TK / 32) * 8))
#if B_COLUMNS
#define PREFETCH_B(at) PREFETCH_ROWS(SURFACE_B, n0, WN * TN, at)
#else
#define PREFETCH_B(at)                                                                                                 \
    SHARES(i, WN * TN / 32 * (TK / 8))                                                                                 \
    intel_sub_group_2d_block_prefetch_16b_8r16x2c(SURFACE_B, (int2)(n0 + i / (TK / 8) * 32, at + i % (TK / 8) * 8))
#endif

GEMM(blocks) {
    PLACE;
    EACH(step, AHEAD) { PREFETCH_ROWS(SURFACE_A, m0, WM * TM, step * TK); PREFETCH_B(step * TK); }
    ROLLED for (int k0 = 0; k0 < k; k0 += TK) {
#if BARRIER
        intel_work_group_barrier_arrive(0);
#endif
        EACH(part, TK / 32) {
            const int at = k0 + 32 * part;
            short8 left[TM / 32][2][4];
            int8 right[TN / 16][2];
            EACH(i, TM / 32)
            intel_sub_group_2d_block_read_16b_32r16x2c(SURFACE_A, (int2)(at, m0 + tm + 32 * i), (private ushort *)left[i]);
#if B_COLUMNS
            EACH(j, TN / 16) EACH(h, 2) intel_sub_group_2d_block_read_transpose_32b_16r8x1c(
                SURFACE_B, (int2)(at / 2 + 8 * h, n0 + tn + 16 * j), (private uint *)&right[j][h]);
#else
            EACH(j, TN / 32) intel_sub_group_2d_block_read_transform_16b_32r16x2c(
                SURFACE_B, (int2)(n0 + tn + 32 * j, at), (private uint *)right[2 * j]);
#endif
            if (AHEAD && !part) { PREFETCH_ROWS(SURFACE_A, m0, WM * TM, k0 + AHEAD * TK); PREFETCH_B(k0 + AHEAD * TK); }
            EACH(h, 2) EACH(j, TN / 16) EACH(i, TM / 8)
            sums[i][j] = intel_sub_group_bf16_bf16_matrix_mad_k16(left[i / 4][h][i % 4], right[j][h], sums[i][j]);
        }
#if BARRIER
        intel_work_group_barrier_wait(0);
#endif
    }
    EACH(i, TM / 8) EACH(j, TN / 16) intel_sub_group_2d_block_write_32b_8r16x1c(
        d, 4 * n, m, 4 * ldd, (int2)(n0 + tn + 16 * j, m0 + tm + 8 * i), (private uint *)&sums[i][j]);
}
#endif

#ifdef ONLY_STAGED
// Any stride: the work-group copies each step into one of two halves of local memory, in the order that DPAS reads.
// An item is the 16 values along k of one row of A or column of B. Rows past the edge repeat the last one.
#define ITEMS(extent) (((extent) * (TK / 16) + THREADS * LANES - 1) / (THREADS * LANES))
#define OWNS(i, extent) (extent * (TK / 16) % (THREADS * LANES) == 0 || (i * THREADS + thread) * LANES < extent * (TK / 16))
#define ITEM(i, extent) ((i * THREADS * LANES + thread * LANES + lane) % ((extent) * (TK / 16)))

inline uint8 fetch(global ushort *from, int stride, int left, bool whole) {
    if (whole && stride == 1) return as_uint8(vload16(0, from));
    ushort16 values;
    EACH(i, 16) values[i] = whole || i < left ? from[i * stride] : 0;
    return as_uint8(values);
}

#define FETCH(whole)                                                                                                   \
    EACH(i, ITEMS(WM * TM)) {                                                                                          \
        const int item = ITEM(i, WM * TM), at = k0 + item / (WM * TM) * 16;                                            \
        rows[i] = fetch(a + min(m0 + item % (WM * TM), m - 1) * lda + at, 1, k - at, whole);                           \
    }                                                                                                                  \
    EACH(i, ITEMS(WN * TN)) {                                                                                          \
        const int item = ITEM(i, WN * TN), at = k0 + item / (WN * TN) * 16, column = min(n0 + item % (WN * TN), n - 1); \
        columns[i] = B_COLUMNS ? fetch(b + column * ldb + at, 1, k - at, whole)                                        \
                               : fetch(b + at * ldb + column, ldb, k - at, whole);                                     \
    }
#define PUT(slot)                                                                                                      \
    EACH(i, ITEMS(WM * TM)) if (OWNS(i, WM * TM)) ((local uint8 *)shared_a[slot])[ITEM(i, WM * TM)] = rows[i];         \
    EACH(i, ITEMS(WN * TN)) if (OWNS(i, WN * TN))                                                                      \
    intel_sub_group_block_write8(shared_b[slot] + (i * THREADS + thread) * LANES % (WN * TN * (TK / 16)) * 8, columns[i]); \
    barrier(CLK_LOCAL_MEM_FENCE)
#if LANES == 16
#define LEFT(at) as_short8(intel_sub_group_block_read_us8((local ushort *)(at)))
#define MAD intel_sub_group_bf16_bf16_matrix_mad_k16
#else // two fused threads share their rows of A, and each reads half of them
#define LEFT(at) as_int4(intel_sub_group_block_read4((at) + thread % 2 * 32))
#define MAD intel_sub_group_bf16_bf16_split_matrix_mad_k16
#endif
#define MULTIPLY(slot)                                                                                                 \
    EACH(h, TK / 16) EACH(j, TN / LANES) {                                                                             \
        const int8 right = as_int8(intel_sub_group_block_read8(shared_b[slot] + (h * WN * TN + tn + LANES * j) * 8));  \
        EACH(i, TM / 8) sums[i][j] = MAD(LEFT(shared_a[slot] + (h * WM * TM + tm + 8 * i) * 8), right, sums[i][j]);    \
    }

GEMM(staged) {
    local uint shared_a[2][WM * TM * TK / 2] __attribute__((aligned(64)));
    local uint shared_b[2][WN * TN * TK / 2] __attribute__((aligned(64)));
    uint8 rows[ITEMS(WM * TM)], columns[ITEMS(WN * TN)];
    PLACE;
    int slot = 0, k0 = (k - 1) / TK * TK; // the partial step goes first, so that the loop has no guards
    FETCH(false);
    PUT(slot);
    ROLLED for (k0 -= TK; k0 >= 0; k0 -= TK, slot ^= 1) {
        FETCH(true);
        MULTIPLY(slot);
        PUT(slot ^ 1);
    }
    MULTIPLY(slot);
    STORE;
}
#endif
