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
// The compiler's own built-ins keep a message header from step to step; the portable ones rebuild it for each load.
typedef short short64 __attribute__((ext_vector_type(64)));
typedef int int32 __attribute__((ext_vector_type(32)));
enum LSC_LDCC { DEFAULT, CACHED = 4 };
int *__builtin_IB_subgroup_createBlock2DAddressPayload(long, int, int, int, int, int, int, int, int);
void __builtin_IB_subgroup_addBlock2DAddressPayloadBlockX(int *, int);
void __builtin_IB_subgroup_addBlock2DAddressPayloadBlockY(int *, int);
short64 __builtin_IB_subgroup_block_read_ap_u16_m32k16v2(int *, const int, const int, enum LSC_LDCC);
int32 __builtin_IB_subgroup_block_read_ap_transform_u16_m32k16v2(int *, const int, const int, enum LSC_LDCC);
int8 __builtin_IB_subgroup_block_read_ap_transpose_u32_m16k8v1(int *, const int, const int, enum LSC_LDCC);
void __builtin_IB_subgroup_block_read_ap_prefetch_u16_m8k16v2(int *, const int, const int, enum LSC_LDCC);
#define HEADER(...) __builtin_IB_subgroup_createBlock2DAddressPayload(__VA_ARGS__)
#define ACROSS __builtin_IB_subgroup_addBlock2DAddressPayloadBlockX
#define DOWN __builtin_IB_subgroup_addBlock2DAddressPayloadBlockY
#define READ(form) __builtin_IB_subgroup_block_read_ap_##form
#define SURFACE_A (long)a, 2 * k - 1, m - 1, 2 * lda - 1
#define SURFACE_B (long)b, 2 * (B_COLUMNS ? k : n) - 1, (B_COLUMNS ? n : k) - 1, 2 * ldb - 1
#define ROUNDS(extent) (((extent) * TK / 256 + THREADS - 1) / THREADS) // of 8 x 32 blocks, one for each thread
#define SHARE(i, extent) ((uint)(i * THREADS + thread) % ((extent) * TK / 256))
#define PREFETCH                                                                                                       \
    EACH(i, ROUNDS(WM * TM)) { READ(prefetch_u16_m8k16v2)(ahead_a[i], 0, 0, CACHED); ACROSS(ahead_a[i], TK); }         \
    EACH(i, ROUNDS(WN * TN)) {                                                                                         \
        READ(prefetch_u16_m8k16v2)(ahead_b[i], 0, 0, CACHED);                                                          \
        if (B_COLUMNS) ACROSS(ahead_b[i], TK); else DOWN(ahead_b[i], TK);                                              \
    }
// Xe2 adds an offset to a header's corner for free. Without that, each load has a header of its own.
#define HEADERS(count) (OFFSETS ? 1 : (count))
#define AT(headers, i, x, y) headers[OFFSETS ? 0 : (i)], OFFSETS * (x), OFFSETS * (y), DEFAULT
#define LOADS_A (TM / 32 * (TK / 32))
#define LOADS_B (B_COLUMNS ? TN / 16 * (TK / 16) : TN / 32 * (TK / 32))

GEMM(blocks) {
    PLACE;
    int *ahead_a[ROUNDS(WM * TM)], *ahead_b[ROUNDS(WN * TN)], *from_a[HEADERS(LOADS_A)], *from_b[HEADERS(LOADS_B)];
    EACH(i, ROUNDS(WM * TM)) {
        const int block = SHARE(i, WM * TM);
        ahead_a[i] = HEADER(SURFACE_A, block % (TK / 32) * 32, m0 + block / (TK / 32) * 8, 16, 8, 2);
    }
    EACH(i, ROUNDS(WN * TN)) {
        const int block = SHARE(i, WN * TN);
        ahead_b[i] = B_COLUMNS ? HEADER(SURFACE_B, block % (TK / 32) * 32, n0 + block / (TK / 32) * 8, 16, 8, 2)
                               : HEADER(SURFACE_B, n0 + block / (TK / 8) * 32, block % (TK / 8) * 8, 16, 8, 2);
    }
    EACH(i, HEADERS(LOADS_A))
    from_a[i] = HEADER(SURFACE_A, i / (TM / 32) * 32, m0 + tm + i % (TM / 32) * 32, 16, 32, 2);
    EACH(i, HEADERS(LOADS_B))
    from_b[i] = B_COLUMNS ? HEADER(SURFACE_B, i / (TN / 16) * 8, n0 + tn + i % (TN / 16) * 16, 8, 16, 1)
                          : HEADER(SURFACE_B, n0 + tn + i % (TN / 32) * 32, i / (TN / 32) * 32, 16, 32, 2);
    EACH(step, AHEAD) { PREFETCH; }
    int k0 = 0;
    ROLLED do {
        if (BARRIER) intel_work_group_barrier_arrive(0);
        EACH(part, TK / 32) {
            union { short64 all; short8 steps[2][4]; } left[TM / 32];
            union { int32 all; int8 steps[2][2]; } right[TN / 32];
            EACH(i, TM / 32) left[i].all = READ(u16_m32k16v2)(AT(from_a, part * (TM / 32) + i, 32 * part, 32 * i));
#if B_COLUMNS
            EACH(h, 2) EACH(j, TN / 16) right[j / 2].steps[j % 2][h] =
                READ(transpose_u32_m16k8v1)(AT(from_b, (2 * part + h) * (TN / 16) + j, 16 * part + 8 * h, 16 * j));
#else
            EACH(j, TN / 32)
            right[j].all = READ(transform_u16_m32k16v2)(AT(from_b, part * (TN / 32) + j, 32 * j, 32 * part));
#endif
            if (AHEAD && !part) { PREFETCH; }
            EACH(h, 2) EACH(j, TN / 16) EACH(i, TM / 8) sums[i][j] = intel_sub_group_bf16_bf16_matrix_mad_k16(
                left[i / 4].steps[h][i % 4], right[j / 2].steps[j % 2][h], sums[i][j]);
        }
        EACH(i, HEADERS(LOADS_A)) ACROSS(from_a[i], TK);
        EACH(i, HEADERS(LOADS_B)) if (B_COLUMNS) ACROSS(from_b[i], TK / 2); else DOWN(from_b[i], TK);
        if (BARRIER) intel_work_group_barrier_wait(0);
    } while ((k0 += TK) < k);
    EACH(i, TM / 8) EACH(j, TN / 16) intel_sub_group_2d_block_write_32b_8r16x1c(
        d, 4 * n, m, 4 * ldd, (int2)(n0 + tn + 16 * j, m0 + tm + 8 * i), (private uint *)&sums[i][j]);
}
#endif

#ifdef ONLY_STAGED
// Any stride, or even ones if ALIGNED: the work-group copies each step into one of two halves of local memory,
// in the order that DPAS reads. An item is the 16 values along k of one row of A or column of B.
// Rows past the edge repeat the last one.
#define B_STEP (B_COLUMNS ? 1 : ldb)
#define ITEMS(extent) (((extent) * (TK / 16) + THREADS * LANES - 1) / (THREADS * LANES))
#define OWNS(i, extent) (extent * TK / 16 % (THREADS * LANES) == 0 || (i * THREADS + thread) * LANES < extent * TK / 16)
#define ITEM(i, extent) ((i * THREADS * LANES + thread * LANES + lane) % ((extent) * (TK / 16)))

inline uint8 fetch(global ushort *from, int stride, int left, bool whole) {
    if (whole && stride == 1 && ALIGNED) return vload8(0, (global uint *)from);
    if (whole && stride == 1) return as_uint8(vload16(0, from));
    ushort16 values;
    EACH(i, 16) values[i] = whole || i < left ? from[i * stride] : 0;
    return as_uint8(values);
}

#define FETCH(whole)                                                                                                   \
    EACH(i, ITEMS(WM * TM)) rows[i] = fetch(from_a[i], 1, k - k0 - ITEM(i, WM * TM) / (WM * TM) * 16, whole);          \
    EACH(i, ITEMS(WN * TN)) columns[i] = fetch(from_b[i], B_STEP, k - k0 - ITEM(i, WN * TN) / (WN * TN) * 16, whole);  \
    EACH(i, ITEMS(WM * TM)) from_a[i] -= TK;                                                                           \
    EACH(i, ITEMS(WN * TN)) from_b[i] -= TK * B_STEP
#define PUT(slot)                                                                                                      \
    EACH(i, ITEMS(WM * TM)) if (OWNS(i, WM * TM)) ((local uint8 *)shared_a[slot])[ITEM(i, WM * TM)] = rows[i];         \
    EACH(i, ITEMS(WN * TN)) if (OWNS(i, WN * TN))                                                                      \
    intel_sub_group_block_write8(shared_b[slot] + (i * THREADS + thread) * LANES * 8, columns[i]);                     \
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
    global ushort *from_a[ITEMS(WM * TM)], *from_b[ITEMS(WN * TN)];
    EACH(i, ITEMS(WM * TM)) {
        const int item = ITEM(i, WM * TM);
        from_a[i] = a + min(m0 + item % (WM * TM), m - 1) * lda + k0 + item / (WM * TM) * 16;
    }
    EACH(i, ITEMS(WN * TN)) {
        const int item = ITEM(i, WN * TN), column = min(n0 + item % (WN * TN), n - 1);
        from_b[i] = b + column * (B_COLUMNS ? ldb : 1) + (k0 + item / (WN * TN) * 16) * B_STEP;
    }
    FETCH(false);
    PUT(slot);
    k0 -= TK;
#if STEPS > 1 // an even number of steps in each trip, whose slots are constants
    ROLLED for (; k0 >= (STEPS - 1) * TK; k0 -= STEPS * TK) EACH(step, STEPS) {
        FETCH(true);
        MULTIPLY(step % 2);
        PUT(1 - step % 2);
    }
#endif
    ROLLED for (; k0 >= 0; k0 -= TK, slot ^= 1) {
        FETCH(true);
        MULTIPLY(slot);
        PUT(slot ^ 1);
    }
    MULTIPLY(slot);
    STORE;
}
#endif
