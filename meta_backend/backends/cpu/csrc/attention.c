/* Flash attention in F32.
 *
 * A thread takes a block of one head's queries. It lays a chunk of the keys and values out as panels, which stay in the
 * cache while every tile of the block meets them. A running maximum and sum for each query join the chunks, so neither
 * the scores nor a bias ever exist as a square. */
#include <float.h>
#include <math.h>

#include "simd.h"

/* The keys and values of a chunk hold about this many floats together. */
#define CHUNK_FLOATS 65536
#define ITEMS_PER_THREAD 8

typedef struct {
    float *keys, *values, *bias, *mask, *queries, *sums, *scores, *tops, *totals;
    int64_t chunk, width, value_width, pitch, floats;
} buffers;

static buffers lay_out(const attention_job *job, float *base) {
    buffers b = {.width = round_up(job->width, PANEL), .value_width = round_up(job->value_width, PANEL)};
    b.chunk = round_up(min64(max64(CHUNK_FLOATS / (b.width + b.value_width), 128), job->keys), PANEL);
    b.pitch = b.chunk + PANEL; /* so that the rows of scores do not share cache sets */
    const int64_t rows = round_up(job->most_queries, F32_TOKENS * PANEL);
    const int64_t sizes[] = {b.chunk * b.width, b.chunk * b.value_width, b.chunk + rows, b.chunk,
                             rows * b.width, rows * b.value_width, F32_TOKENS * b.pitch, rows, rows};
    float **starts[] = {&b.keys, &b.values, &b.bias, &b.mask, &b.queries, &b.sums, &b.scores, &b.tops, &b.totals};
    for (int i = 0; i < 9; b.floats += sizes[i++])
        if (base) *starts[i] = base + b.floats;
    return b;
}

MB_API int64_t mb_attention_scratch(const attention_job *job) { return lay_out(job, NULL).floats * sizeof(float); }

/* One head's block of queries, and the chunk of keys that it has come to. Keys count from the block's first. */
typedef struct {
    attention_block block;
    int64_t batch, head, start, keys;
    const float *mask; /* at the block's first query and first key */
    bool is_last_chunk;
    bool is_biased; /* whether anything is added to this chunk's scores by key or by distance */
    bool has_next_head; /* whether this thread goes on to the same block of the next head */
} task;

INLINE void prefetch_floats(const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(x + i, 0, 2);
}

/* A head's rows are too far apart for the hardware to see them coming. So each row that is softened asks
 * for the place of its result, and for the same row of the next head's operands. */
INLINE void prefetch_row(const attention_job *job, const task *t, int64_t row) {
    const int64_t query = (t->batch * job->queries + t->block.first_query + row) * job->heads + t->head;
    prefetch_floats(job->out + query * job->value_width, job->value_width);
    if (!t->has_next_head) return;
    prefetch_floats(job->query + (query + 1) * job->width, job->width);
    if (job->group > 1 || row >= t->keys) return;
    const int64_t key = (t->batch * job->keys + t->block.first_key + row) * job->heads + t->head + 1;
    prefetch_floats(job->key + key * job->width, job->width);
    prefetch_floats(job->value + key * job->value_width, job->value_width);
}

static void gather_queries(const attention_job *job, const buffers *b, const task *t) {
    const int64_t stride = job->heads * job->width, rows = round_up(t->block.queries, F32_TOKENS);
    const float *first = job->query + (t->batch * job->queries + t->block.first_query) * stride + t->head * job->width;
    const float scale = job->scale;
    for (int64_t row = 0; row < rows; row++) {
        const float *query = first + min64(row, t->block.queries - 1) * stride;
        for (int64_t i = 0; i < b->width; i += LANES) {
            __builtin_prefetch(query + 4 * stride + i);
            *(vf *)(b->queries + row * b->width + i) = load_some(query + i, job->width - i) * scale;
        }
        b->tops[row] = -FLT_MAX;
        b->totals[row] = 0;
    }
    memset(b->sums, 0, rows * b->value_width * sizeof(float));
}

/* `row` is that of the chunk's first key among the heads of all the keys. */
static void gather_keys(const attention_job *job, const buffers *b, int64_t row, int64_t keys) {
    const int64_t d = job->width, heads = job->heads / job->group, padded = round_up(keys, PANEL), depth = round_up(d, STEP);
    for (int64_t j = 0; j < padded; j++) {
        const int64_t at = row + min64(j, keys - 1) * heads;
        const float *value = job->value + at * job->value_width;
        prefetch_floats(job->key + at * d, d);
        for (int64_t i = 0; i < b->value_width; i += LANES) {
            __builtin_prefetch(value + 4 * heads * job->value_width + i);
            *(vf *)(b->values + (i / PANEL * b->chunk + j) * PANEL + i % PANEL) = load_some(value + i, j < keys ? job->value_width - i : 0);
        }
    }
    for (int64_t j = 0; j < padded; j += LANES)
        for (int64_t i = 0; i < depth; i += LANES) {
            float *columns = b->keys + (j / PANEL * depth + i) * PANEL + j % PANEL;
            vf square[LANES];
            UNROLL for (int k = 0; k < LANES; k++) square[k] = load_some(job->key + (row + (j + k) * heads) * d + i, j + k < keys ? d - i : 0);
            transpose_square(square);
            UNROLL for (int k = 0; k < LANES; k++)
                if (i + k < depth) *(vf *)(columns + k * PANEL) = square[k];
        }
}

/* What depends only on the key goes into `mask`, and what depends only on its distance from the query into `bias`.
 * Returns false, and writes neither, if both would be all zeros. */
static bool gather_biases(const attention_job *job, const buffers *b, const task *t) {
    const int64_t padded = round_up(t->keys, PANEL), last = t->block.queries - 1, reach = job->bias_reach;
    const int64_t first_offset = t->start - t->block.position - last;
    const bool is_by_key = t->mask && !job->mask_strides[2];
    const bool sees_all = first_offset >= -job->before && first_offset + last + t->keys - 1 <= job->after;
    if (sees_all && padded == t->keys && !is_by_key && !job->relative_bias) return false;
    for (int64_t j = 0; j < padded; j++) b->mask[j] = j >= t->keys ? -INFINITY : is_by_key ? t->mask[t->start + j] : 0;
    for (int64_t i = 0; i < last + padded; i++) {
        const int64_t offset = first_offset + i;
        if (offset < -job->before || offset > job->after) b->bias[i] = -INFINITY;
        else if (!job->relative_bias || i >= last + t->keys) b->bias[i] = 0;
        else b->bias[i] = job->relative_bias[(reach + max64(-reach, min64(offset, reach))) * job->heads + t->head];
    }
    return true;
}

/* Turns the scores of query `row` from key `from` on into weights, and brings its earlier sums to their scale. */
INLINE void soften(const buffers *b, float *row_scores, const float *row_bias, int64_t row, int64_t from, int64_t vectors) {
    vf *scores = (vf *)(row_scores + from), top = splat(b->tops[row]), total = {0};
    if (row_bias) {
        const vf *bias = (const vf *)(row_bias + from), *mask = (const vf *)(b->mask + from);
        for (int64_t i = 0; i < vectors; i++) top = larger(top, scores[i] += bias[i] + mask[i]);
    } else
        for (int64_t i = 0; i < vectors; i += 2) top = larger(top, larger(scores[i], scores[i + 1]));
    const float shift = lane_max(top);
    for (int64_t i = 0; i < vectors; i++) total += scores[i] = exp_negative(scores[i] - shift);
    if (b->totals[row] != 0 && shift != b->tops[row]) {
        const vf shrink = exp_negative(splat(b->tops[row] - shift));
        for (int64_t i = 0; i < b->value_width; i += LANES) *(vf *)(b->sums + row * b->value_width + i) *= shrink;
        b->totals[row] *= shrink[0];
    }
    b->tops[row] = shift;
    b->totals[row] += lane_sum(total);
}

#define EACH_NEARBY_KEY for (int64_t j = max64(own - job->embedding_reach, from); j < min64(own + job->embedding_reach + 1, to); j++)

/* `own` is the query's position, counted from the chunk's first key. */
static void add_relative_keys(const attention_job *job, const float *query, float *scores, int64_t own, int64_t from, int64_t to) {
    EACH_NEARBY_KEY {
        const float *key = job->relative_keys + (job->embedding_reach + j - own) * job->width;
        vf sum = {0};
        for (int64_t i = 0; i < job->width; i += LANES) sum += *(const vf *)(query + i) * load_some(key + i, job->width - i);
        scores[j] += lane_sum(sum);
    }
}

static void add_relative_values(const attention_job *job, float *sums, const float *weights, int64_t own, int64_t from, int64_t to) {
    EACH_NEARBY_KEY {
        const float *value = job->relative_values + (job->embedding_reach + j - own) * job->value_width;
        for (int64_t i = 0; i < job->value_width; i += LANES) *(vf *)(sums + i) += weights[j] * load_some(value + i, job->value_width - i);
    }
}

/* The tile of queries from `first` on meets the keys of the chunk that it can see. */
static void attend(const attention_job *job, const buffers *b, const task *t, int64_t first) {
    const int64_t count = min64(F32_TOKENS, t->block.queries - first), position = t->block.position + first - t->start;
    const int64_t from = max64(position - job->before, 0) / PANEL * PANEL, to = min64(position + count + job->after, t->keys);
    const int64_t depth = round_up(job->width, STEP);
    if (from >= to) return;

    for (int64_t j = from; j < to; j += PANEL)
        f32_tile(b->keys + j * depth, b->queries + first * b->width, b->width, STEP, depth, b->scores + j, b->pitch, true);
    for (int64_t i = 0, row = first; i < count; i++, row++) {
        float *scores = b->scores + i * b->pitch;
        if (t->is_last_chunk) prefetch_row(job, t, row);
        if (job->relative_keys) add_relative_keys(job, b->queries + row * b->width, scores, position + i, from, to);
        if (job->mask_strides[2]) {
            const float *mask = t->mask + row * job->mask_strides[2] + t->start;
            for (int64_t j = from; j < to; j += LANES) *(vf *)(scores + j) += load_some(mask + j, to - j);
        }
        soften(b, scores, t->is_biased ? b->bias + t->block.queries - 1 - row : NULL, row, from, ceil_div(to - from, PANEL) * 2);
        if (job->relative_values) add_relative_values(job, b->sums + row * b->value_width, scores, position + i, from, to);
    }
    for (int64_t i = 0; i < b->value_width; i += PANEL)
        f32_tile(b->values + i * b->chunk + from * PANEL, b->scores + from, b->pitch, STEP, round_up(to - from, STEP),
                 b->sums + first * b->value_width + i, b->value_width, false);
}

static void write_results(const attention_job *job, const buffers *b, const task *t) {
    const int64_t d = job->value_width, stride = job->heads * d;
    float *out = job->out + (t->batch * job->queries + t->block.first_query) * stride + t->head * d;
    for (int64_t row = 0; row < t->block.queries; row++, out += stride) {
        const float factor = b->totals[row] == 0 ? job->blind : 1.0f / b->totals[row];
        for (int64_t i = 0; i < d; i += LANES) store_some(out + i, *(vf *)(b->sums + row * b->value_width + i) * factor, d - i);
    }
}

/* The keys that the buffers hold. Heads of one group share them. */
typedef struct { int64_t row, keys; } gathered;

static void run_task(const attention_job *job, const buffers *b, task t, gathered *held) {
    const int64_t key_heads = job->heads / job->group, *strides = job->mask_strides;
    int64_t keys = t.block.keys;
    if (job->mask) t.mask = job->mask + t.batch * strides[0] + t.head * strides[1] + t.block.first_query * strides[2] + t.block.first_key;
    while (t.mask && !strides[2] && keys > 1 && t.mask[keys - 1] == -INFINITY) keys--; /* such as a prompt's padding */

    gather_queries(job, b, &t);
    for (; t.start < keys; t.start += b->chunk) {
        const int64_t row = (t.batch * job->keys + t.block.first_key + t.start) * key_heads + t.head / job->group;
        t.keys = min64(b->chunk, keys - t.start);
        t.is_last_chunk = t.start + t.keys == keys;
        if (row != held->row || t.keys != held->keys) gather_keys(job, b, row, t.keys);
        *held = (gathered){row, t.keys};
        t.is_biased = gather_biases(job, b, &t);
        for (int64_t first = 0; first < t.block.queries; first += F32_TOKENS) attend(job, b, &t, first);
    }
    write_results(job, b, &t);
}

MB_OP(mb_attention, attention_job) {
    const buffers b = lay_out(job, (float *)(job->scratch->base + ith * job->scratch->stride));
    /* An item is a run of one block's heads, short enough that each thread gets several. */
    const int64_t blocks = job->batch * job->n_blocks, runs = min64(ceil_div(ITEMS_PER_THREAD * nth, blocks), job->heads);
    gathered held = {-1, 0};
    for (int64_t item; (item = next_item(&job->next, blocks * runs, nth)) >= 0;) {
        const int64_t block = item / runs, run = item % runs, stop = job->heads * (run + 1) / runs;
        task t = {.block = job->blocks[block % job->n_blocks], .batch = block / job->n_blocks};
        for (t.head = job->heads * run / runs; t.head < stop; t.head++) {
            t.has_next_head = t.head + 1 < stop;
            run_task(job, &b, t, &held);
        }
    }
}
