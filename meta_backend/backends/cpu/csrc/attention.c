/* F32 attention over packed sequences, with a bias that depends on key position minus query position.
 *
 * One head's keys and values become panels once. Each tile of queries then goes from scores to result
 * inside the cache, so neither the scores nor the bias ever exist as a square. A query that sees no
 * key gives zeros. */
#include <math.h>

#include "simd.h"

typedef struct { float *keys, *values, *bias, *mask, *queries, *scores; size_t floats; } buffers;

static buffers lay_out(float *base, int64_t length, int64_t head_dim) {
    const int64_t keys = round_up(length, PANEL), width = round_up(head_dim, PANEL);
    /* Score rows are a panel longer than needed, so that they do not share cache sets. */
    const int64_t sizes[] = {keys * width, keys * width, 2 * keys, keys, F32_TOKENS * width, F32_TOKENS * (keys + PANEL)};
    buffers b = {0};
    float **starts[] = {&b.keys, &b.values, &b.bias, &b.mask, &b.queries, &b.scores};
    for (int i = 0; i < 6; b.floats += sizes[i++])
        if (base) *starts[i] = base + b.floats;
    return b;
}

MB_API int64_t mb_attention_scratch(int64_t length, int64_t head_dim) {
    return lay_out(NULL, length, head_dim).floats * sizeof(float);
}

static void gather_keys(const attention_job *job, const buffers *b, int64_t start, int64_t keys, int64_t head) {
    const int64_t d = job->head_dim, stride = job->heads / job->group * d, padded = round_up(keys, PANEL), depth = round_up(d, STEP);
    const int64_t zeroed_from = d == depth ? padded - PANEL : 0;
    memset(b->keys + zeroed_from * depth, 0, (padded - zeroed_from) * depth * sizeof(float));
    for (int64_t j = 0; j < padded; j++) {
        const int64_t at = (start + min64(j, keys - 1)) * stride + head * d, ahead = min64(4, keys - 1 - j) * stride;
        float *column = b->keys + j / PANEL * PANEL * depth + j % PANEL;
        for (int64_t i = 0; i < round_up(d, PANEL); i += LANES) {
            /* Rows are too far apart for the hardware to see them coming. */
            __builtin_prefetch(job->key + at + ahead + i);
            __builtin_prefetch(job->value + at + ahead + i);
            *(vf *)(b->values + (i / PANEL * padded + j) * PANEL + i % PANEL) = load_some(job->value + at + i, j < keys ? d - i : 0);
        }
        for (int64_t i = 0; i < d && j < keys; i++) column[i * PANEL] = job->key[at + i];
    }
    for (int64_t j = 0; j < padded; j++) b->mask[j] = j < keys ? job->key_mask[start + j] : -INFINITY;
}

static void gather_bias(const attention_job *job, const buffers *b, int64_t length, int64_t keys, int64_t head) {
    for (int64_t i = 0; i < length - 1 + round_up(keys, PANEL); i++)
        b->bias[i] = i < length - 1 + keys ? job->bias[(job->reach - (length - 1) + i) * job->heads + head] : 0;
}

/* Turns a row of scores into unnormalised weights, and returns one over their sum. */
INLINE float soften(vf *scores, const vf *bias, const vf *mask, int64_t vectors) {
    vf top = splat(-1e30f), sum = {0};
    for (int64_t i = 0; i < vectors; i++) top = larger(top, scores[i] += bias[i] + mask[i]);
    const float shift = lane_max(top);
    for (int64_t i = 0; i < vectors; i++) sum += scores[i] = exp_negative(scores[i] - shift);
    const float total = lane_sum(sum);
    return total == 0 ? 0 : 1.0f / total;
}

static void attend(const attention_job *job, const buffers *b, int64_t start, int64_t length, int64_t keys, int64_t head,
                   int64_t first) {
    const int64_t d = job->head_dim, stride = job->heads * d, padded = round_up(keys, PANEL), pitch = padded + PANEL;
    const int64_t count = min64(F32_TOKENS, length - first), at = (start + first) * stride + head * d;
    const int64_t depth = round_up(d, STEP), width = round_up(d, PANEL);
    const int64_t seen = job->causal ? min64(keys, first + count) : keys;
    const float scale = job->scale;
    float normalise[F32_TOKENS], result[F32_TOKENS * PANEL];

    for (int64_t t = 0; t < F32_TOKENS; t++)
        for (int64_t i = 0; i < width; i += LANES) {
            const float *query = job->query + at + min64(t, count - 1) * stride + i;
            __builtin_prefetch(query + F32_TOKENS * stride);
            *(vf *)(b->queries + t * width + i) = load_some(query, d - i) * scale;
        }
    for (int64_t j = 0; j < seen; j += PANEL)
        f32_tile(b->keys + j * depth, b->queries, width, STEP, depth, b->scores + j, pitch, true);
#define EACH_NEARBY(t) for (int64_t j = max64(first + t - job->near, 0); j < min64(first + t + job->near + 1, seen); j++)
#define NEARBY(table, t) ((table) + (job->near + j - first - t) * d)
    for (int64_t t = 0; t < count && job->near_keys; t++)
        EACH_NEARBY(t) {
            vf sum = {0};
            for (int64_t i = 0; i < d; i += LANES) sum += *(vf *)(b->queries + t * width + i) * load_some(NEARBY(job->near_keys, t) + i, d - i);
            b->scores[t * pitch + j] += lane_sum(sum);
        }
    for (int64_t t = 0; t < count; t++)
        normalise[t] = soften((vf *)(b->scores + t * pitch), (const vf *)(b->bias + length - 1 - (first + t)),
                              (const vf *)b->mask, ceil_div(seen, PANEL) * 2);
    for (int64_t i = 0; i < d; i += PANEL) {
        f32_tile(b->values + i * padded, b->scores, pitch, STEP, round_up(seen, STEP), result, PANEL, true);
        for (int64_t t = 0; t < count && job->near_values; t++)
            EACH_NEARBY(t) UNROLL for (int side = 0; side < 2; side++) ((vf *)result)[2 * t + side] +=
                b->scores[t * pitch + j] * load_some(NEARBY(job->near_values, t) + i + side * LANES, d - i - side * LANES);
        for (int64_t t = 0; t < count; t++)
            UNROLL for (int side = 0; side < 2; side++)
                store_some(job->out + at + t * stride + i + side * LANES, ((vf *)result)[2 * t + side] * normalise[t],
                           d - i - side * LANES);
    }
}

MB_OP(mb_attention, attention_job) {
    const int64_t heads = job->sequences * job->heads, shares = nth > 1 ? ceil_div(2 * nth, heads) : 1;
    const buffers b = lay_out((float *)(job->scratch->base + ith * job->scratch->stride), job->reach + 1, job->head_dim);
    int64_t sequence = 0, start = 0, gathered = -1;
    for (int64_t item; (item = next_item(&job->next, heads * shares, nth)) >= 0;) {
        const int64_t head = item / shares % job->heads, share = item % shares;
        while (sequence < item / shares / job->heads) start += job->lengths[sequence++];
        const int64_t length = job->lengths[sequence], tiles = ceil_div(length, F32_TOKENS);
        int64_t keys = length;
        while (keys > 1 && job->key_mask[start + keys - 1] == -INFINITY) keys--;
        if (gathered != item / shares / job->group) gather_keys(job, &b, start, keys, head / job->group);
        gathered = item / shares / job->group;
        gather_bias(job, &b, length, keys, head);
        for (int64_t tile = share; tile < tiles; tile += shares)
            attend(job, &b, start, length, keys, head, tile * F32_TOKENS);
    }
}
