// Kernels for Intel's compiler, which reach what the benchmark's bf16 GEMMs do not. LANES is the sub-group's size.
#define GROUP(x, y) __attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(x, y, 1))) kernel void
#define EACH(i, count) __attribute__((opencl_unroll_hint)) for (int i = 0; i < (count); i++)

// One sub-group for each 8 x LANES tile of D. A's rows and B's columns hold `steps` runs of 32 bytes.
#define SYSTOLIC(name, Sum, Left, part, mad)                                                                           \
    GROUP(LANES, 1) name(global part *a, global int8 *b, global Sum *d, int steps) {                                   \
        const int row = 8 * get_group_id(1), column = get_global_id(0), lane = get_local_id(0);                        \
        Sum##8 sums = 0;                                                                                               \
        for (int step = 0; step < steps; step++) {                                                                     \
            Left left;                                                                                                 \
            EACH(i, 8) left[i] = a[((row + i) * steps + step) * LANES + lane];                                         \
            sums = mad(left, b[column * steps + step], sums);                                                          \
        }                                                                                                              \
        EACH(i, 8) d[(row + i) * get_global_size(0) + column] = sums[i];                                               \
    }
#if LANES == 16
#define PART short
#define LEFT short8
#define UNSIGNED(left) as_ushort8(left)
#else
#define PART int
#define LEFT int8
#define UNSIGNED(left) as_uint8(left)
#endif
#define MIXED8(a, b, c) intel_sub_group_u8_i8_matrix_mad_k32(UNSIGNED(a), b, c)
#define MIXED4(a, b, c) intel_sub_group_i4_u4_matrix_mad_k64(a, as_uint8(b), c)
SYSTOLIC(f16, float, LEFT, PART, intel_sub_group_f16_f16_matrix_mad_k16)
SYSTOLIC(i8_i8, int, LEFT, PART, intel_sub_group_i8_i8_matrix_mad_k32)
SYSTOLIC(u8_i8, int, LEFT, PART, MIXED8)
SYSTOLIC(i4_u4, int, LEFT, PART, MIXED4)

#if LANES == 16
GROUP(16, 1) tf32(global float *a, global float8 *b, global float *d, int steps) {
    const int row = 8 * get_group_id(1), column = get_global_id(0), lane = get_local_id(0);
    float8 sums = 0;
    for (int step = 0; step < steps; step++) {
        float4 left;
        EACH(i, 4) left[i] = a[((row + 2 * i + lane / 8) * steps + step) * 8 + lane % 8];
        sums = intel_sub_group_tf32_tf32_matrix_mad_k8(left, b[column * steps + step], sums);
    }
    EACH(i, 8) d[(row + i) * get_global_size(0) + column] = sums[i];
}

// 8-bit B in rows, packed by the load.
GROUP(16, 1) bytes(global char *a, global char *b, global int *d, int m, int n, int k, int lda, int ldb, int ldd) {
    const int row = 8 * get_group_id(1), column = 16 * get_group_id(0);
    int8 sums = 0;
    for (int at = 0; at < k; at += 32) {
        short8 left;
        int8 right;
        intel_sub_group_2d_block_read_8b_8r32x1c(a, k, m, lda, (int2)(at, row), (private ushort *)&left);
        intel_sub_group_2d_block_read_transform_8b_32r16x1c(b, n, k, ldb, (int2)(column, at), (private uint *)&right);
        sums = intel_sub_group_i8_i8_matrix_mad_k32(left, right, sums);
    }
    intel_sub_group_2d_block_write_32b_8r16x1c(d, 4 * n, m, 4 * ldd, (int2)(column, row), (private uint *)&sums);
}
#endif

// One work-item for each element, in groups of two dimensions; lanes past the edge leave early.
#define PLAIN(name, In, Sum, Out, product, finish)                                                                     \
    GROUP(8, 4) name(global In *a, global In *b, global Out *d, int m, int n, int k, float alpha) {                    \
        const int row = get_global_id(1), column = get_global_id(0);                                                   \
        if (row >= m || column >= n) return;                                                                           \
        Sum sum = 0;                                                                                                   \
        for (int i = 0; i < k; i++) {                                                                                  \
            const In x = a[row * k + i], y = b[column * k + i];                                                        \
            sum += product;                                                                                            \
        }                                                                                                              \
        d[row * n + column] = finish;                                                                                  \
    }
PLAIN(f32, float, float, float, x *y, alpha *sum)
PLAIN(to_f16, half, float, half, (float)x *y, alpha *sum)
PLAIN(to_bf16, float, float, ushort, x *y, intel_convert_bfloat16_as_ushort(alpha *sum))
PLAIN(dots, int, int, int, dot_4x8packed_ss_int(x, y), alpha *sum)
#if LANES == 16
PLAIN(f64, double, double, double, x *y, alpha *sum)
#endif

GROUP(32, 1) integers(global int *xs, global int *ys, global long *out) {
    const int i = get_global_id(0), x = xs[i], y = ys[i];
    int steps = 0;
    for (uint left = x; left; left >>= 3) steps++; // each lane has its own count
    const long results[] = {
        x * y,          mul_hi(x, y),   mul_hi((uint)x, (uint)y), (long)x * y + ((long)y << 20),
        x / y,          (uint)~x % y,   x >> (y & 31),            (uint)x >> (y & 31),
        rotate(x, y),   clz(x),         popcount(x),              min(x, y),
        max((uint)x, (uint)y), abs(x),  (x & y) | (~x & i),       x < y ? x - y : x ^ y,
        add_sat(x, y),  convert_char_sat(x), (short)x * (uchar)y, steps,
        convert_int_sat((float)x * 1.5f), as_int(convert_float_rtz(x)), ((long)x << 31) >> (y & 63), (long)x - (uint)y,
    };
    EACH(j, 24) out[j * get_global_size(0) + i] = results[j];
}

GROUP(32, 1) updates(global float *xs, global int *out) {
    const int i = get_global_id(0);
    const float x = xs[i];
    atomic_max(out + i % 4, as_int(x));
    atomic_fetch_add_explicit((volatile global atomic_float *)out + 4, rint(x), memory_order_relaxed);
    const float results[] = {native_recip(x), native_exp2(x), native_log2(fabs(x)), native_sqrt(fabs(x)), rint(x)};
    EACH(j, 5) out[(j + 1) * get_global_size(0) + i] = as_int(results[j]);
}
