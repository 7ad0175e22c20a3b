// Attention in F32, without tensor cores. COLUMNS is 64 or 128. EMBEDDINGS says whether there are relative ones,
// which take seconds to compile.

// sums[i][4 * part + j] += the sum over 32 steps of left[step][8 * y + i] * right[step][64 * part + 4 * x + j].
template <int PARTS, int PITCH>
INLINE void multiply_tiles(const float (*left)[68], const float (*right)[PITCH], float (&sums)[8][4 * PARTS]) {
    const int x = threadIdx.x % 16, y = threadIdx.x / 16;
#pragma unroll 8
    for (int step = 0; step < 32; step++) {
        const float4 low = *(const float4 *)&left[step][8 * y], high = *(const float4 *)&left[step][8 * y + 4];
        const float a[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const float4 four = *(const float4 *)&right[step][64 * part + 4 * x];
            const float b[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 32; i++) sums[i / 4][4 * part + i % 4] += a[i / 4] * b[i % 4];
        }
    }
}

// All that is added to the score of query i and key j of a tile.
INLINE float added_to_score(const attention_job &job, const place &p, int i, int j) {
    const int offset = j - p.t.position - i;
    if (j >= p.t.keys || i >= p.t.queries) return NEGATIVE_INFINITY;
    float sum = (p.mask ? p.mask[i * job.mask_strides[2] + j] : 0) + (job.relative_bias ? *bias_at(job, offset) : 0);
    if (EMBEDDINGS && abs(offset) <= job.embedding_reach) {
        const float *query = (const float *)job.query + (p.query + (i64)i * gridDim.y) * job.width;
#pragma unroll 1
        for (int k = 0; k < job.width; k++) sum += query[k] * job.scale * job.relative_keys[(job.embedding_reach + offset) * job.width + k];
    }
    return is_hidden(job, offset) ? sum + NEGATIVE_INFINITY : sum;
}

// Any widths, in F32. Each of 128 threads has 8 queries by 4 keys. Block z gives the result's columns from 64 * PARTS * z on.
template <int PARTS> INLINE void attention_f32(const attention_job &job) {
    __shared__ __align__(16) float operands[64][68], weights[64][68];
    const auto values = (float(*)[64 * PARTS])operands;
    const place p = own_place(job);
    const int x = threadIdx.x % 16, y = threadIdx.x / 16, first_column = blockIdx.z * 64 * PARTS;
    const i64 heads = gridDim.y, key_heads = heads / job.group;
    const float *query = (const float *)job.query + p.query * job.width, *key = (const float *)job.key + p.key * job.width;
    const float *value = (const float *)job.value + p.key * job.value_width;
    float sums[8][4 * PARTS] = {}, top[8], total[8] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) top[i] = LEAST_FLOAT;

    for (int first_key = 0; first_key < p.t.keys; first_key += 64) {
        float scores[8][4] = {};
        for (int first = 0; first < job.width; first += 32) {
            __syncthreads();
            const int step = threadIdx.x % 32, k = first + step;
#pragma unroll 8
            for (int row = threadIdx.x / 32; row < 64; row += 4) {
                const bool is_query = k < job.width && row < p.t.queries, is_key = k < job.width && first_key + row < p.t.keys;
                operands[step][row] = is_query ? query[row * heads * job.width + k] * job.scale : 0;
                operands[32 + step][row] = is_key ? key[(first_key + row) * key_heads * job.width + k] : 0;
            }
            __syncthreads();
            multiply_tiles<1, 68>(operands, operands + 32, scores);
        }

        const bool is_plain = !p.mask && !job.relative_bias && !EMBEDDINGS && first_key + 64 <= p.t.keys &&
                              !is_hidden(job, first_key - p.t.position - 63) && !is_hidden(job, first_key + 63 - p.t.position);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float raised = top[i];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                if (!is_plain) scores[i][j] += added_to_score(job, p, 8 * y + i, first_key + 4 * x + j);
                raised = fmaxf(raised, scores[i][j]);
            }
            for (int lanes = 8; lanes; lanes /= 2) raised = fmaxf(raised, __shfl_xor_sync(~0u, raised, lanes));
            const float shrink = expf(top[i] - raised);
            top[i] = raised, total[i] *= shrink;
#pragma unroll
            for (int j = 0; j < 4; j++) total[i] += weights[4 * x + j][8 * y + i] = expf(scores[i][j] - raised);
#pragma unroll
            for (int j = 0; j < 4 * PARTS; j++) sums[i][j] *= shrink;
        }

        for (int first = 0; first < 64; first += 32) {
            __syncthreads();
#pragma unroll 8
            for (int at = threadIdx.x; at < 32 * 64 * PARTS; at += 128) {
                const int row = at / (64 * PARTS), j = first_key + first + row, column = first_column + at % (64 * PARTS);
                values[row][at % (64 * PARTS)] = j < p.t.keys && column < job.value_width ? value[j * key_heads * job.value_width + column] : 0;
            }
            __syncthreads();
            multiply_tiles<PARTS, 64 * PARTS>(weights + first, values, sums);
        }
#pragma unroll 1
        for (int row = 0; EMBEDDINGS && row <= 2 * job.embedding_reach; row++)
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int j = p.t.position + 8 * y + i + row - job.embedding_reach - first_key;
#pragma unroll
                for (int c = 0; c < 4 * PARTS; c++) {
                    const int column = first_column + c / 4 * 64 + 4 * x + c % 4;
                    if (0 <= j && j < min(64, p.t.keys - first_key) && column < job.value_width)
                        sums[i][c] += weights[j][8 * y + i] * job.relative_values[row * job.value_width + column];
                }
            }
    }

#pragma unroll
    for (int i = 0; i < 8; i++) {
        for (int lanes = 8; lanes; lanes /= 2) total[i] += __shfl_xor_sync(~0u, total[i], lanes);
        float *out = (float *)job.out + (p.query + (8 * y + i) * heads) * job.value_width;
#pragma unroll
        for (int c = 0; c < 4 * PARTS; c++) {
            const int column = first_column + c / 4 * 64 + 4 * x + c % 4;
            if (8 * y + i < p.t.queries && column < job.value_width) out[column] = total[i] == 0 ? job.blind : sums[i][c] / total[i];
        }
    }
}

extern "C" __global__ void __launch_bounds__(128, COLUMNS == 64 ? 3 : 2) attention(const attention_job job) {
    attention_f32<COLUMNS / 64>(job);
}
