// Attention in BF16, on the tensor cores of Ampere and later. COLUMNS is the width of a head: 64 or 128.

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

// For heads of D in BF16, and a mask that has no row for each query. Four warps take 16 queries each, against 64 keys
// at a time, while the next 64 are on their way.
template <int D> INLINE void flash(const attention_job &job) {
    const int PITCH = D + 8;  // so that ldmatrix meets no bank conflict
    const float LOG2_E = 1.44269504089f;
    extern __shared__ __align__(16) u16 keys_and_values[];
    const auto keys = (u16(*)[64][PITCH])keys_and_values, values = keys + 2;
    __shared__ __align__(16) float offsets[2][128], masks[2][64];
    const place p = own_place(job);
    const int thread = threadIdx.x, lane = thread % 32, row = thread / 32 * 16 + lane / 4, column = lane % 4 * 2;
    const int stride = gridDim.y * D, key_stride = stride / job.group, key_count = p.t.keys, piece = thread % (D / 8) * 8;
    const u16 *query = (const u16 *)job.query + p.query * D, *key = (const u16 *)job.key + p.key * D;
    const u16 *value = (const u16 *)job.value + p.key * D;

    auto fetch = [&](int first_key) {
        const int side = first_key / 64 % 2;
#pragma unroll
        for (int pass = 0; pass < D / 16; pass++) {
            const int j = (128 * pass + thread) / (D / 8);
            const i64 at = (i64)min(first_key + j, key_count - 1) * key_stride + piece;
            copy_async<16>(&keys[side][j][piece], key + at);
            copy_async<16>(&values[side][j][piece], value + at);
        }
        const int offset = first_key - p.t.position - 63 + thread;
        if (job.relative_bias && !is_hidden(job, offset)) copy_async<4>(&offsets[side][thread], bias_at(job, offset));
        else offsets[side][thread] = is_hidden(job, offset) ? NEGATIVE_INFINITY : 0;
        if (thread < 64 && p.mask && first_key + thread < key_count) copy_async<4>(&masks[side][thread], p.mask + first_key + thread);
        else if (thread < 64) masks[side][thread] = first_key + thread < key_count ? 0 : NEGATIVE_INFINITY;
    };
    fetch(0);

    u32 q[D / 16][4];
#pragma unroll
    for (int i = 0; i < D / 4; i++)
        q[i / 4][i % 4] = *(const u32 *)(query + min(row + i % 2 * 8, p.t.queries - 1) * stride + i / 2 * 8 + column);

    float sums[D / 8][4] = {}, top[2] = {LEAST_FLOAT, LEAST_FLOAT}, total[2] = {};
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
                score = score * job.scale + (offsets[side][63 + j - row - 8 * r] + masks[side][j]);
                raised = fmaxf(raised, score);
            }
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 1));
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 2));
            const float shrink = exp2_fast((top[r] - raised) * LOG2_E);
            top[r] = raised, total[r] *= shrink;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                total[r] += score = exp2_fast((score - raised) * LOG2_E);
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
        const float inverse = total[r] == 0 ? job.blind : 1 / total[r];
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            if (row + 8 * r < p.t.queries)
                *(u32 *)((u16 *)job.out + p.query * D + (row + 8 * r) * stride + 8 * n + column) =
                    bf16_pair(sums[n][2 * r] * inverse, sums[n][2 * r + 1] * inverse);
    }
}

extern "C" __global__ void __launch_bounds__(128, 256 / COLUMNS) attention(const attention_job job) { flash<COLUMNS>(job); }
