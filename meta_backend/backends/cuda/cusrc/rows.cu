// Kernels that make one pass over memory.

// Each thread takes `passes` pieces, a grid apart, and reads them all before it writes, to keep memory busy.
template <int type> INLINE void convert_as(const u8 *from, void *to, i64 narrow, i64 count) {
    const int passes = 4;
    const i64 stride = 8 * (i64)gridDim.x * blockDim.x, first = thread_start();
    float x[passes][8];
#pragma unroll
    for (int p = 0; p < passes; p++) {
        const i64 i = first + p * stride < count ? first + p * stride : 0;
        decode8(from, type, i, count - i, x[p]);
    }
#pragma unroll
    for (int p = 0; p < passes; p++)
        if (first + p * stride < count) store8(to, narrow, first + p * stride, count - first - p * stride, x[p]);
}

#define CONVERT(type) \
    KERNEL convert_##type(const u8 *from, void *to, i64 narrow, i64 count) { convert_as<type>(from, to, narrow, count); }
CONVERT(F32) CONVERT(F16) CONVERT(BF16) CONVERT(Q8_0) CONVERT(Q4_0) CONVERT(Q4_1) CONVERT(Q5_0) CONVERT(Q5_1)
CONVERT(Q2_K) CONVERT(Q3_K) CONVERT(Q4_K) CONVERT(Q5_K) CONVERT(Q6_K)

// A block for each id. Ids from `start` to `stop` are in the table from row `held` on; others give zeros if `fill`.
KERNEL lookup(const int *ids, const u8 *table, float *out, i64 type, i64 width, i64 start, i64 stop, i64 held, i64 fill) {
    const i64 id = ids[blockIdx.x];
    const bool mine = start <= id && id < stop;
    for (i64 i = 8 * threadIdx.x; i < width && (mine || fill); i += 8 * blockDim.x) {
        float x[8] = {};
        if (mine) decode8(table, type, (id - start + held) * width + i, width - i, x);
        store8(out, false, blockIdx.x * width + i, width - i, x);
    }
}

// out = activation(first) * second. The factors have the result's type.
KERNEL gate(const void *first, const void *second, void *out, i64 kind, i64 narrow, i64 count) {
    const i64 i = thread_start();
    if (i >= count) return;
    float x[8], y[8];
    load8(first, narrow ? BF16 : F32, i, count - i, x);
    load8(second, narrow ? BF16 : F32, i, count - i, y);
#pragma unroll
    for (int j = 0; j < 8; j++) x[j] = activate(kind, x[j]) * y[j];
    store8(out, narrow, i, count - i, x);
}

// ggml rounds activations to integers, which loses NaN. This puts it back in the matmul's result. A block for each token.
KERNEL keep_nan(const float *x, float *out, i64 depth, i64 rows) {
    int has_nan = 0;
    for (i64 i = threadIdx.x; i < depth; i += blockDim.x) {
        const float a = x[blockIdx.x * depth + i];
        has_nan |= a != a;
    }
    if (!__syncthreads_or(has_nan)) return;
    for (i64 i = threadIdx.x; i < rows; i += blockDim.x) out[blockIdx.x * rows + i] = __int_as_float(0x7fc00000);
}

INLINE float block_sum(float x, float partial[32]) {
    x = warp_sum(x);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0);
}

// A block for each row: layer norm if there is a `bias`, and otherwise RMS norm. If there is a `residual`,
// x + residual is written to `sum` and normalised instead.
KERNEL normalise(const float *x, const float *residual, float *sum, const float *gain, const float *bias, void *out,
                 i64 narrow, i64 width, float eps) {
    __shared__ float partial[2][32];
    const i64 row = blockIdx.x * width;
    const bool reload = width > 8 * blockDim.x;
    float total = 0, squares = 0, mean = 0, a[8], b[8];
#define EACH_EIGHT for (i64 i = 8 * threadIdx.x; i < width; i += 8 * blockDim.x)
#define EACH_ONE _Pragma("unroll") for (int j = 0; j < 8; j++)
    EACH_EIGHT {
        load8(x, F32, row + i, width - i, a);
        if (residual) load8(residual, F32, row + i, width - i, b);
        EACH_ONE a[j] += residual ? b[j] : 0, total += a[j], squares += a[j] * a[j];
        if (residual) store8(sum, false, row + i, width - i, a);
    }
    if (bias) {
        mean = block_sum(total, partial[0]) / width, squares = 0;
        EACH_EIGHT {
            if (reload) load8(residual ? sum : x, F32, row + i, width - i, a);
            EACH_ONE squares += i + j < width ? (a[j] - mean) * (a[j] - mean) : 0;
        }
    }
    const float scale = rsqrtf(block_sum(squares, partial[1]) / width + eps);
    EACH_EIGHT {
        if (reload) load8(residual ? sum : x, F32, row + i, width - i, a);
        load8(gain, F32, i, width - i, b);
        EACH_ONE a[j] = (a[j] - mean) * scale * b[j];
        if (bias) load8(bias, F32, i, width - i, b);
        EACH_ONE a[j] += bias ? b[j] : 0;
        store8(out, narrow, row + i, width - i, a);
    }
}

// A block for each run of `n2` rows, of which there are n0 x n1. The strides lead to each row's `entries` in the tables.
KERNEL rope(const float *x, const float *cos, const float *sin, void *out, i64 narrow, i64 n1, i64 n2, i64 s0, i64 s1, i64 s2,
            i64 width, i64 entries, i64 interleaved) {
    const u32 half = width / 2;
    const i64 tables = blockIdx.x / (u32)n1 * s0 + blockIdx.x % (u32)n1 * s1;
    for (u32 pair = blockIdx.y * blockDim.x + threadIdx.x; pair < n2 * half; pair += gridDim.y * blockDim.x) {
        const u32 row = pair / half, j = pair % half, a = interleaved ? 2 * j : j, b = a + (interleaved ? 1 : half);
        const i64 at = (blockIdx.x * n2 + row) * width, table = tables + row * s2;
        const i64 for_a = table + (entries == half ? j : a), for_b = table + (entries == half ? j : b);
        const float y = x[at + a] * cos[for_a] - x[at + b] * sin[for_a], z = x[at + b] * cos[for_b] + x[at + a] * sin[for_b];
        if (narrow) ((u16 *)out)[at + a] = bf16_pair(y, 0), ((u16 *)out)[at + b] = bf16_pair(z, 0);
        else ((float *)out)[at + a] = y, ((float *)out)[at + b] = z;
    }
}
