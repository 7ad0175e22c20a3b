// Attention over packed sequences. Block (x, y) takes head y and the queries that tiles[x] names.
// Each `group` of heads shares its keys and values. A query that sees no key gives zeros.

struct tile { int start, length, first; };

// Any head size up to 256, in F32: a warp for each query, eight queries to a block.
// If there are tables, keys and values up to `near` rows from the query get their row of them added.
KERNEL attention_f32(const float *query, const float *key, const float *value, const float *bias, const float *key_mask,
                     float *out, const tile *tiles, i64 head_dim, i64 group, i64 causal, i64 reach, float scale,
                     const float *near_keys, const float *near_values, i64 near) {
    const tile t = tiles[blockIdx.x];
    const int i = t.first + threadIdx.x / 32, lane = threadIdx.x % 32, heads = gridDim.y;
    if (i >= t.length) return;
    const i64 stride = heads * head_dim, base = t.start * stride + blockIdx.y * head_dim + lane;
    const i64 key_stride = stride / group, key_base = t.start * key_stride + blockIdx.y / group * head_dim + lane;
    float q[8], sums[8] = {}, top = -1e30f, total = 0;
#define EACH_PIECE _Pragma("unroll") for (int p = 0; p < 8; p++) if (32 * p + lane < head_dim)
    EACH_PIECE q[p] = query[base + i * stride + 32 * p] * scale;
    for (int j = 0; j < (causal ? i + 1 : t.length); j++) {
        if (key_mask[t.start + j] == NEGATIVE_INFINITY) continue;
        float score = 0;
        const bool is_near = near_keys && abs(j - i) <= near;
        const i64 near_at = (near + j - i) * head_dim + lane;
        EACH_PIECE score += q[p] * (key[key_base + j * key_stride + 32 * p] + (is_near ? near_keys[near_at + 32 * p] : 0));
        score = warp_sum(score) + bias[(reach + j - i) * heads + blockIdx.y];
        const float raised = fmaxf(top, score), shrink = expf(top - raised), weight = expf(score - raised);
        top = raised, total = total * shrink + weight;
        EACH_PIECE sums[p] = sums[p] * shrink + weight * (value[key_base + j * key_stride + 32 * p] + (is_near ? near_values[near_at + 32 * p] : 0));
    }
    EACH_PIECE out[base + i * stride + 32 * p] = total == 0 ? 0 : sums[p] / total;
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

// Flash attention for heads of D in BF16. Four warps take 16 queries each, against 64 keys at a time,
// while the next 64 are on their way. The bias is read by offset, so it never exists as a square.
template <int D>
INLINE void flash(const u16 *query, const u16 *key, const u16 *value, const float *bias, const float *key_mask, u16 *out,
                  const tile *tiles, int group, bool causal, i64 reach, float scale) {
    const int PITCH = D + 8;  // so that ldmatrix meets no bank conflict
    const float LOG2_E = 1.44269504089f;
    extern __shared__ __align__(16) u16 keys_and_values[];
    const auto keys = (u16(*)[64][PITCH])keys_and_values, values = keys + 2;
    __shared__ __align__(16) float offsets[2][128], masks[2][64];
    const tile t = tiles[blockIdx.x];
    const int thread = threadIdx.x, lane = thread % 32, row = thread / 32 * 16 + lane / 4, column = lane % 4 * 2;
    const i64 heads = gridDim.y, stride = heads * D, base = t.start * stride + blockIdx.y * D;
    const int key_stride = (int)stride / group;
    const i64 key_base = (i64)t.start * key_stride + blockIdx.y / group * D;
    const int key_count = causal ? min(t.length, t.first + 64) : t.length, piece = thread % (D / 8) * 8;

    auto fetch = [&](int first_key) {
        const int side = first_key / 64 % 2;
#pragma unroll
        for (int pass = 0; pass < D / 16; pass++) {
            const int j = (128 * pass + thread) / (D / 8);
            const i64 at = key_base + min(first_key + j, t.length - 1) * key_stride + piece;
            copy_async<16>(&keys[side][j][piece], key + at);
            copy_async<16>(&values[side][j][piece], value + at);
        }
        const i64 offset = max(-reach, min(reach, (i64)first_key - t.first - 63 + thread));
        copy_async<4>(&offsets[side][thread], bias + (reach + offset) * heads + blockIdx.y);
        if (thread < 64 && first_key + thread < t.length) copy_async<4>(&masks[side][thread], key_mask + t.start + first_key + thread);
        else if (thread < 64) masks[side][thread] = NEGATIVE_INFINITY;
    };
    fetch(0);

    u32 q[D / 16][4];
#pragma unroll
    for (int i = 0; i < D / 4; i++)
        q[i / 4][i % 4] = *(const u32 *)(query + base + min(t.first + row + i % 2 * 8, t.length - 1) * stride + i / 2 * 8 + column);

    float sums[D / 8][4] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
    for (int first_key = 0; first_key < key_count; first_key += 64) {
        const int side = first_key / 64 % 2;
        asm volatile("cp.async.wait_all;" : : : "memory");
        __syncthreads();
        if (first_key + 64 < key_count) fetch(first_key + 64);

        float scores[8][4] = {};
#pragma unroll
        for (int n = 0; n < 8; n++)
#pragma unroll
            for (int part = 0; part < D / 32; part++) {
                u32 k[4];
                load_matrices<false>(k, &keys[side][8 * n + lane % 8][32 * part + lane / 8 * 8]);
                multiply_add(scores[n], q[2 * part], k);
                multiply_add(scores[n], q[2 * part + 1], k + 2);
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
            }
#pragma unroll
            for (int i = 0; i < D / 4; i++) sums[i / 2][2 * r + i % 2] *= shrink;
        }

#pragma unroll
        for (int step = 0; step < 4; step++) {
            const float *a = scores[2 * step], *b = scores[2 * step + 1];
            const u32 weights[4] = {bf16_pair(a[0], a[1]), bf16_pair(a[2], a[3]), bf16_pair(b[0], b[1]), bf16_pair(b[2], b[3])};
#pragma unroll
            for (int n = 0; n < D / 8; n += 2) {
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
        const float inverse = total[r] == 0 ? 0 : 1 / total[r];
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            if (t.first + row + 8 * r < t.length)
                *(u32 *)(out + base + (t.first + row + 8 * r) * stride + 8 * n + column) =
                    bf16_pair(sums[n][2 * r] * inverse, sums[n][2 * r + 1] * inverse);
    }
}

#define FLASH(D)                                                                                                      \
    extern "C" __global__ void __launch_bounds__(128, 256 / D)                                                        \
    flash_##D(const u16 *query, const u16 *key, const u16 *value, const float *bias, const float *key_mask, u16 *out, \
              const tile *tiles, i64 head_dim, i64 group, i64 causal, i64 reach, float scale) {                       \
        flash<D>(query, key, value, bias, key_mask, out, tiles, group, causal, reach, scale);                         \
    }
FLASH(64) FLASH(128)
#endif
