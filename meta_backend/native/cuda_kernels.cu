// What a transformer layer needs around cuBLAS, so that activations can stay in BF16 between matmuls.
// NVRTC compiles this at run time, so it includes no header. A `narrow` flag says that a tensor is BF16.

typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

#define KERNEL extern "C" __global__ void
#define INLINE static __device__ __forceinline__
#define NEGATIVE_INFINITY __int_as_float(0xff800000)

enum { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
       Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30 };

INLINE float half_at(const void *at) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(*(const u16 *)at));
    return x;
}

INLINE u32 bf16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return (__float_as_uint(low) + 0x8000) >> 16 | (__float_as_uint(high) + 0x8000) & 0xffff0000;
#endif
}

INLINE float load1(const void *from, i64 type, i64 i) {
    if (type == F32) return ((const float *)from)[i];
    return type == F16 ? half_at((const u16 *)from + i) : __uint_as_float((u32)((const u16 *)from)[i] << 16);
}

// Up to 8 elements from i on, in one access where there are 8 and they are aligned.
INLINE void load8(const void *from, i64 type, i64 i, i64 count, float x[8]) {
    if (count < 8 || i % 8) {
#pragma unroll
        for (int j = 0; j < 8; j++) x[j] = j < count ? load1(from, type, i + j) : 0;
    } else if (type == F32) {
        const float4 a = ((const float4 *)from)[i / 4], b = ((const float4 *)from)[i / 4 + 1];
        x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
    } else {
        const uint4 raw = ((const uint4 *)from)[i / 8];
        const u32 words[4] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const u16 bits = words[j / 2] >> j % 2 * 16;
            x[j] = type == F16 ? half_at(&bits) : __uint_as_float((u32)bits << 16);
        }
    }
}

INLINE void store8(void *to, i64 narrow, i64 i, i64 count, const float x[8]) {
    if (count < 8 || i % 8) {
#pragma unroll
        for (int j = 0; j < 8; j++)
            if (j < count && narrow) ((u16 *)to)[i + j] = bf16_pair(x[j], 0);
            else if (j < count) ((float *)to)[i + j] = x[j];
    } else if (narrow) {
        ((uint4 *)to)[i / 8] = make_uint4(bf16_pair(x[0], x[1]), bf16_pair(x[2], x[3]), bf16_pair(x[4], x[5]), bf16_pair(x[6], x[7]));
    } else {
        ((float4 *)to)[i / 4] = make_float4(x[0], x[1], x[2], x[3]);
        ((float4 *)to)[i / 4 + 1] = make_float4(x[4], x[5], x[6], x[7]);
    }
}

// `mask` bits from `shift` on, of each of eight bytes. Most blocks are aligned to two bytes only.
template <bool aligned = false> INLINE uint2 bits8(const u8 *at, int shift, u32 mask) {
    const u16 *h = (const u16 *)at;
    const uint2 raw = aligned ? *(const uint2 *)at : make_uint2(h[0] | (u32)h[1] << 16, h[2] | (u32)h[3] << 16);
    return make_uint2(raw.x >> shift & mask * 0x01010101, raw.y >> shift & mask * 0x01010101);
}

INLINE uint2 with_high(uint2 low, uint2 high, int shift) { return make_uint2(low.x | high.x << shift, low.y | high.y << shift); }

// Eight elements from i on, of a tensor in any of ggml's types.
INLINE void decode8(const u8 *data, int type, i64 i, i64 count, float x[8]) {
    if (type == F32 || type == F16 || type == BF16) return load8(data, type, i, count, x);
    const u32 at = (u32)i % 32, s = (u32)i / 32 % 8, sixteenth = (u32)i / 16 % 16;
    float scale, min;
    uint2 q;
    if (type == Q8_0) {
        const u8 *b = data + (i >> 5) * 34;
        q = bits8(b + 2 + at, 0, 255), q.x ^= 0x80808080, q.y ^= 0x80808080;
        scale = half_at(b), min = -128 * scale;
    } else if (type < Q8_0) {
        const int has_min = type == Q4_1 || type == Q5_1, five_bits = type >= Q5_0, head = 2 + 2 * has_min + 4 * five_bits;
        const u8 *b = data + (i >> 5) * (head + 16);
        q = bits8(b + head + at % 16, at / 16 * 4, 15);
        const u32 high = five_bits ? b[head - 4 + at / 8] : 0;
        q.x |= (high & 15) * 0x02040810 & 0x10101010, q.y |= (high >> 4) * 0x02040810 & 0x10101010;
        scale = half_at(b), min = has_min ? half_at(b + 2) : scale * (five_bits ? -16 : -8);
    } else if (type == Q4_K || type == Q5_K) {
        const u8 *b = data + (i >> 8) * (type == Q4_K ? 144 : 176);
        const uint4 head = *(const uint4 *)b;
        q = bits8<true>(b + (type == Q4_K ? 16 : 48) + s / 2 * 32 + at, s % 2 * 4, 15);
        if (type == Q5_K) q = with_high(q, bits8<true>(b + 16 + at, s, 1), 4);
        const u32 u = head.y >> s % 4 * 8 & 255, v = head.z >> s % 4 * 8 & 255, w = head.w >> s % 4 * 8 & 255;
        const u16 d = head.x, m = head.x >> 16;
        scale = half_at(&d) * (s < 4 ? u & 63 : (w & 15) | u >> 6 << 4);
        min = -half_at(&m) * (s < 4 ? v & 63 : w >> 4 | v >> 6 << 4);
    } else if (type == Q6_K) {
        const u8 *b = data + (i >> 8) * 210;
        q = with_high(bits8(b + s / 4 * 64 + s % 2 * 32 + at, s / 2 % 2 * 4, 15), bits8(b + 128 + s / 4 * 32 + at, s % 4 * 2, 3), 4);
        scale = half_at(b + 208) * (signed char)b[192 + sixteenth], min = -32 * scale;
    } else if (type == Q3_K) {
        const u8 *b = data + (i >> 8) * 110;
        q = with_high(bits8(b + 32 + s / 4 * 32 + at, s % 4 * 2, 3), bits8(b + at, s, 1), 2);
        const int code = (b[96 + sixteenth % 8] >> sixteenth / 8 * 4 & 15) | (b[104 + sixteenth % 4] >> sixteenth / 4 * 2 & 3) << 4;
        scale = half_at(b + 108) * (code - 32), min = -4 * scale;
    } else {  // Q2_K
        const u8 *b = data + (i >> 8) * 84;
        q = bits8(b + 16 + s / 4 * 32 + at, s % 4 * 2, 3);
        scale = half_at(b + 80) * (b[sixteenth] & 15), min = -half_at(b + 82) * (b[sixteenth] >> 4);
    }
    // A byte placed under the exponent of 2^23 becomes a float without the slow conversion unit.
#pragma unroll
    for (int j = 0; j < 8; j++)
        x[j] = (__uint_as_float(__byte_perm(j < 4 ? q.x : q.y, 0x4b000000, 0x7440 + j % 4)) - 8388608.0f) * scale + min;
}

INLINE i64 thread_start() { return 8 * ((i64)blockIdx.x * blockDim.x + threadIdx.x); }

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
KERNEL lookup(const int *ids, const u8 *table, i64 type, float *out, i64 width, i64 start, i64 stop, i64 held, i64 fill) {
    const i64 id = ids[blockIdx.x];
    const bool mine = start <= id && id < stop;
    for (i64 i = 8 * threadIdx.x; i < width && (mine || fill); i += 8 * blockDim.x) {
        float x[8] = {};
        if (mine) decode8(table, type, (id - start + held) * width + i, width - i, x);
        store8(out, false, blockIdx.x * width + i, width - i, x);
    }
}

// out = gelu(gate), times `up` if there is one.
KERNEL gelu_tanh(const void *gate, const void *up, i64 narrow_in, void *out, i64 narrow, i64 count) {
    const i64 i = thread_start();
    if (i >= count) return;
    float x[8], y[8];
    load8(gate, narrow_in ? BF16 : F32, i, count - i, x);
    if (up) load8(up, narrow_in ? BF16 : F32, i, count - i, y);
#pragma unroll
    for (int j = 0; j < 8; j++)
        x[j] = __fdividef(x[j], 1 + __expf(fminf(-x[j] * (x[j] * x[j] * 0.0713548162726f + 1.5957691216057f), 80))) * (up ? y[j] : 1);
    store8(out, narrow, i, count - i, x);
}

INLINE float warp_sum(float x) {
    for (int lanes = 16; lanes; lanes /= 2) x += __shfl_xor_sync(~0u, x, lanes);
    return x;
}

// A block for each row. If there is a `residual`, x + residual is written to `sum` and normalised instead.
KERNEL rms_norm(const float *x, const float *residual, float *sum, const float *gain, void *out, i64 narrow, i64 width, float eps) {
    __shared__ float partial[32];
    const i64 row = blockIdx.x * width;
    float squares = 0, a[8], b[8];
    for (i64 i = 8 * threadIdx.x; i < width; i += 8 * blockDim.x) {
        load8(x, F32, row + i, width - i, a);
        if (residual) load8(residual, F32, row + i, width - i, b);
#pragma unroll
        for (int j = 0; j < 8; j++) a[j] += residual ? b[j] : 0, squares += a[j] * a[j];
        if (residual) store8(sum, false, row + i, width - i, a);
    }
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = squares;
    __syncthreads();
    const float scale = rsqrtf(warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0) / width + eps);
    for (i64 i = 8 * threadIdx.x; i < width; i += 8 * blockDim.x) {
        if (width > 8 * blockDim.x) load8(residual ? sum : x, F32, row + i, width - i, a);
        load8(gain, F32, i, width - i, b);
#pragma unroll
        for (int j = 0; j < 8; j++) a[j] *= scale * b[j];
        store8(out, narrow, row + i, width - i, a);
    }
}

// In both attention kernels, block (x, y) takes head y and the queries that tiles[x] names.
struct tile { int start, length, first; };

// Any head size up to 256, in F32: a warp for each query, eight queries to a block.
KERNEL attention_f32(const float *query, const float *key, const float *value, const float *bias, const float *key_mask,
                     float *out, const tile *tiles, i64 head_dim, i64 reach, float scale) {
    const tile t = tiles[blockIdx.x];
    const int i = t.first + threadIdx.x / 32, lane = threadIdx.x % 32, heads = gridDim.y;
    if (i >= t.length) return;
    const i64 stride = heads * head_dim, base = t.start * stride + blockIdx.y * head_dim + lane;
    float q[8], sums[8] = {}, top = NEGATIVE_INFINITY, total = 0;
#define EACH_PIECE _Pragma("unroll") for (int p = 0; p < 8; p++) if (32 * p + lane < head_dim)
    EACH_PIECE q[p] = query[base + i * stride + 32 * p] * scale;
    for (int j = 0; j < t.length; j++) {
        if (key_mask[t.start + j] == NEGATIVE_INFINITY) continue;
        float score = 0;
        EACH_PIECE score += q[p] * key[base + j * stride + 32 * p];
        score = warp_sum(score) + bias[(reach + j - i) * heads + blockIdx.y];
        const float raised = fmaxf(top, score), shrink = expf(top - raised), weight = expf(score - raised);
        top = raised, total = total * shrink + weight;
        EACH_PIECE sums[p] = sums[p] * shrink + weight * value[base + j * stride + 32 * p];
    }
    EACH_PIECE out[base + i * stride + 32 * p] = sums[p] / total;
}

#if __CUDA_ARCH__ >= 800
template <bool transposed> INLINE void load_matrices(u32 r[4], const u16 *row) {
    const u32 address = __cvta_generic_to_shared(row);
    if (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

INLINE void multiply_add(float c[4], const u32 a[4], const u32 b[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

template <int bytes> INLINE void copy_async(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" : : "r"((u32)__cvta_generic_to_shared(shared)), "l"(global), "n"(bytes) : "memory");
}

INLINE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Flash attention for heads of 64 in BF16. Four warps take 16 queries each, against 64 keys at a time,
// while the next 64 are on their way. The bias is read by offset, so it never exists as a square.
extern "C" __global__ void __launch_bounds__(128, 4)
attention_bf16(const u16 *query, const u16 *key, const u16 *value, const float *bias, const float *key_mask,
               u16 *out, const tile *tiles, i64 head_dim, i64 reach, float scale) {
    const int PITCH = 72;  // eight more than a row, so that ldmatrix meets no bank conflict
    const float LOG2_E = 1.44269504089f;
    __shared__ __align__(16) u16 keys[2][64][PITCH], values[2][64][PITCH];
    __shared__ __align__(16) float offsets[2][128], masks[2][64];
    const tile t = tiles[blockIdx.x];
    const int thread = threadIdx.x, lane = thread % 32, row = thread / 32 * 16 + lane / 4, column = lane % 4 * 2;
    const i64 heads = gridDim.y, stride = heads * 64, base = t.start * stride + blockIdx.y * 64;

    auto fetch = [&](int first_key) {
        const int side = first_key / 64 % 2;
#pragma unroll
        for (int j = thread / 8; j < 64; j += 16) {
            const i64 at = base + min(first_key + j, t.length - 1) * stride + thread % 8 * 8;
            copy_async<16>(&keys[side][j][thread % 8 * 8], key + at);
            copy_async<16>(&values[side][j][thread % 8 * 8], value + at);
        }
        const i64 offset = max(-reach, min(reach, (i64)first_key - t.first - 63 + thread));
        copy_async<4>(&offsets[side][thread], bias + (reach + offset) * heads + blockIdx.y);
        if (thread < 64 && first_key + thread < t.length) copy_async<4>(&masks[side][thread], key_mask + t.start + first_key + thread);
        else if (thread < 64) masks[side][thread] = NEGATIVE_INFINITY;
    };
    fetch(0);

    u32 q[4][4];
#pragma unroll
    for (int i = 0; i < 16; i++)
        q[i / 4][i % 4] = *(const u32 *)(query + base + min(t.first + row + i % 2 * 8, t.length - 1) * stride + i / 2 * 8 + column);

    float sums[8][4] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
    for (int first_key = 0; first_key < t.length; first_key += 64) {
        const int side = first_key / 64 % 2;
        asm volatile("cp.async.wait_all;" : : : "memory");
        __syncthreads();
        if (first_key + 64 < t.length) fetch(first_key + 64);

        float scores[8][4] = {};
#pragma unroll
        for (int n = 0; n < 8; n++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                u32 k[4];
                load_matrices<false>(k, &keys[side][8 * n + lane % 8][32 * half + lane / 8 * 8]);
                multiply_add(scores[n], q[2 * half], k);
                multiply_add(scores[n], q[2 * half + 1], k + 2);
            }

#pragma unroll
        for (int r = 0; r < 2; r++) {
            float raised = top[r];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int j = i / 2 * 8 + column + i % 2;
                float &score = scores[i / 2][2 * r + i % 2];
                score = score * scale + (offsets[side][63 + j - row - 8 * r] + masks[side][j]);
                raised = fmaxf(raised, score);
            }
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 1));
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 2));
            const float shrink = exp2_fast((top[r] - raised) * LOG2_E);
            top[r] = raised, total[r] *= shrink;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                total[r] += score = exp2_fast(score * LOG2_E - raised * LOG2_E);
                sums[i / 2][2 * r + i % 2] *= shrink;
            }
        }

#pragma unroll
        for (int step = 0; step < 4; step++) {
            const float *a = scores[2 * step], *b = scores[2 * step + 1];
            const u32 weights[4] = {bf16_pair(a[0], a[1]), bf16_pair(a[2], a[3]), bf16_pair(b[0], b[1]), bf16_pair(b[2], b[3])};
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
                u32 v[4];
                load_matrices<true>(v, &values[side][16 * step + lane % 16][8 * n + lane / 16 * 8]);
                multiply_add(sums[n], weights, v);
                multiply_add(sums[n + 1], weights, v + 2);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        total[r] += __shfl_xor_sync(~0u, total[r], 1);
        total[r] += __shfl_xor_sync(~0u, total[r], 2);
        const float normalise = 1 / total[r];
#pragma unroll
        for (int n = 0; n < 8; n++)
            if (t.first + row + 8 * r < t.length)
                *(u32 *)(out + base + (t.first + row + 8 * r) * stride + 8 * n + column) =
                    bf16_pair(sums[n][2 * r] * normalise, sums[n][2 * r + 1] * normalise);
    }
}
#endif
