// Attention of BF16 tensors on the tensor cores. ../attention_tiles.py explains most of its macros.
// ROW_MASK says that the mask has a row for each query.

#if __CUDA_ARCH__ >= 800
INLINE u32 as_factors(u32 pair) { return pair; }
INLINE u32 factor_pair(float low, float high) { return bf16_pair(low, high); }
INLINE void stage_factors(u16 *shared, const u16 *global) { copy_async<16>(shared, global); }
INLINE void stage_float(float *shared, const float *global) { copy_async<4>(shared, global); }
#else
// Turing multiplies only F16, and copies only through registers.
INLINE u32 as_factors(u32 pair) { return f16_pair(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)); }
INLINE u32 factor_pair(float low, float high) { return f16_pair(low, high); }
INLINE void stage_factors(u16 *shared, const u16 *global) {
    const uint4 raw = *(const uint4 *)global;
    *(uint4 *)shared = make_uint4(as_factors(raw.x), as_factors(raw.y), as_factors(raw.z), as_factors(raw.w));
}
INLINE void stage_float(float *shared, const float *global) { *shared = *global; }
INLINE void wait_for_copies() {}
#endif

// KEYS rows that are `stride` apart, with zeros past `width`. Those past `rows` repeat the last.
template <int PADDED> INLINE void stage_tile(u16 (*tile)[PADDED + 8], const u16 *from, int rows, int stride, int width) {
    const int pieces = KEYS * PADDED / 8;
    EACH(pass, (pieces + 127) / 128) {
        const int at = 128 * pass + threadIdx.x, row = at / (PADDED / 8), column = at % (PADDED / 8) * 8;
        if (pieces % 128 && at >= pieces) break;
        if (column < width) stage_factors(&tile[row][column], from + (i64)min(row, rows - 1) * stride + column);
        else *(uint4 *)&tile[row][column] = make_uint4(0, 0, 0, 0);
    }
}

// Four warps take 16 queries each. Block z gives the result's columns from COLUMNS * z on.
extern "C" __global__ void __launch_bounds__(128, DEPTH <= 64 && COLUMNS <= 64 ? 4 : 2) attention(const attention_job job) {
    const float LOG2_E = 1.44269504089f;
    extern __shared__ __align__(16) u16 keys_and_values[];
    // The rows are padded, so that ldmatrix meets no bank conflict.
    const auto keys = (u16(*)[KEYS][DEPTH + 8])keys_and_values;
    const auto values = (u16(*)[KEYS][COLUMNS + 8])(keys + STAGES);
    __shared__ __align__(16) float offsets[STAGES][128], masks[STAGES][KEYS];
    const place p = own_place(job);
    const int thread = threadIdx.x, lane = thread % 32, row = thread / 32 * 16 + lane / 4, column = lane % 4 * 2;
    const int heads = gridDim.y, key_heads = heads / job.group, key_count = p.t.keys;
    const int first_column = VALUE_WIDTH > COLUMNS ? blockIdx.z * COLUMNS : 0;
    const u16 *query = (const u16 *)job.query + p.query * WIDTH;

    auto fetch = [&](int first_key) {
        const int side = first_key / KEYS % STAGES, left = key_count - first_key;
        const i64 first = p.key + (i64)first_key * key_heads;
        stage_tile<DEPTH>(keys[side], (const u16 *)job.key + first * WIDTH, left, key_heads * WIDTH, WIDTH);
        stage_tile<COLUMNS>(values[side], (const u16 *)job.value + first * VALUE_WIDTH + first_column, left,
                            key_heads * VALUE_WIDTH, VALUE_WIDTH - first_column);
        const int offset = first_key - p.t.position - 63 + thread;
        if (job.relative_bias && !is_hidden(job, offset)) stage_float(&offsets[side][thread], bias_at(job, offset));
        else offsets[side][thread] = is_hidden(job, offset) ? NEGATIVE_INFINITY : 0;
        if (thread < KEYS && !ROW_MASK && p.mask && thread < left) stage_float(&masks[side][thread], p.mask + first_key + thread);
        else if (thread < KEYS) masks[side][thread] = thread < left ? 0 : NEGATIVE_INFINITY;
    };
    if (STAGES == 2) fetch(0);

    u32 q[DEPTH / 16][4];
    EACH(i, DEPTH / 4) {
        const u16 *pair = query + min(row + i % 2 * 8, p.t.queries - 1) * heads * WIDTH + i / 2 * 8 + column;
        q[i / 4][i % 4] = i / 2 * 8 < WIDTH ? as_factors(*(const u32 *)pair) : 0;
    }

    float sums[COLUMNS / 8][4] = {}, top[2] = {LEAST_FLOAT, LEAST_FLOAT}, total[2] = {};
    for (int first_key = 0; first_key < key_count; first_key += KEYS) {
        const int side = first_key / KEYS % STAGES;
        if (STAGES == 1) __syncthreads(), fetch(first_key);
        wait_for_copies();
        __syncthreads();
        if (STAGES == 2 && first_key + KEYS < key_count) fetch(first_key + KEYS);

        float scores[KEYS / 8][4] = {};
        EACH(n, KEYS / 8) EACH(part, DEPTH / 32) {
            u32 k[4];
            load_matrices<false>(k, &keys[side][8 * n + lane % 8][32 * part + lane / 8 * 8]);
            multiply_add(scores[n], q[2 * part], k);
            multiply_add(scores[n], q[2 * part + 1], k + 2);
        }

        EACH(r, 2) {
            float raised = top[r];
            EACH(i, KEYS / 4) {
                const int j = i / 2 * 8 + column + i % 2;
                float &score = scores[i / 2][2 * r + i % 2], added = offsets[side][63 + j - row - 8 * r] + masks[side][j];
                if (ROW_MASK) added += p.mask[min(row + 8 * r, p.t.queries - 1) * job.mask_strides[2] + min(first_key + j, key_count - 1)];
                score = score * job.scale + added;
                raised = fmaxf(raised, score);
            }
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 1));
            raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, 2));
            const float shrink = exp2_fast((top[r] - raised) * LOG2_E);
            top[r] = raised, total[r] *= shrink;
            EACH(i, KEYS / 4) {
                float &score = scores[i / 2][2 * r + i % 2];
                total[r] += score = exp2_fast((score - raised) * LOG2_E);
            }
            EACH(i, COLUMNS / 4) sums[i / 2][2 * r + i % 2] *= shrink;
        }

        EACH(step, KEYS / 16) {
            const float *a = scores[2 * step], *b = scores[2 * step + 1];
            const u32 weights[4] = {factor_pair(a[0], a[1]), factor_pair(a[2], a[3]), factor_pair(b[0], b[1]), factor_pair(b[2], b[3])};
            EACH(n, COLUMNS / 16) {
                u32 v[4];
                load_matrices<true>(v, &values[side][16 * step + lane % 16][16 * n + lane / 16 * 8]);
                multiply_add(sums[2 * n], weights, v);
                multiply_add(sums[2 * n + 1], weights, v + 2);
            }
        }
    }

    EACH(r, 2) {
        total[r] += __shfl_xor_sync(~0u, total[r], 1);
        total[r] += __shfl_xor_sync(~0u, total[r], 2);
        const float inverse = total[r] == 0 ? job.blind : 1 / total[r];
        u16 *out = (u16 *)job.out + (p.query + (row + 8 * r) * heads) * VALUE_WIDTH + first_column + column;
        EACH(n, COLUMNS / 8) if (row + 8 * r < p.t.queries && first_column + 8 * n < VALUE_WIDTH)
            *(u32 *)(out + 8 * n) = bf16_pair(sums[n][2 * r] * inverse, sums[n][2 * r + 1] * inverse);
    }
}
