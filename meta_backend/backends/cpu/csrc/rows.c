/* Ops that make one pass over memory. */
#include <math.h>

#include "simd.h"

MB_OP(mb_lookup, lookup_job) {
    for (int64_t i = job->count * ith / nth; i < job->count * (ith + 1) / nth; i++) {
        const char *row = NULL;
        for (int64_t run = 0, before = 0; run < job->runs; run++) {
            const int64_t start = job->held[2 * run], stop = job->held[2 * run + 1];
            if (start <= job->ids[i] && job->ids[i] < stop) row = job->table + (before + job->ids[i] - start) * job->row_bytes;
            before += stop - start;
        }
        float *out = job->out + i * job->width;
        if (!row) memset(out, 0, job->width * sizeof(float));
        else if (job->to_float) job->to_float(row, out, job->width);
        else memcpy(out, row, job->row_bytes);
    }
}

static float mean_of(const float *x, int64_t width) {
    vf sum = {0};
    for (int64_t i = 0; i < width; i += LANES) sum += load_some(x + i, width - i);
    return lane_sum(sum) / width;
}

MB_OP(mb_norm, norm_job) {
    const int64_t width = job->width, whole = width / LANES * LANES;
    for (int64_t row = job->rows * ith / nth; row < job->rows * (ith + 1) / nth; row++) {
        const float *x = job->x + row * width, mean = job->bias ? mean_of(x, width) : 0;
        vf squares = {0};
        for (int64_t i = 0; i < whole; i += LANES) squares += (*(const vf *)(x + i) - mean) * (*(const vf *)(x + i) - mean);
        float total = lane_sum(squares);
        for (int64_t i = whole; i < width; i++) total += (x[i] - mean) * (x[i] - mean);
        const float scale = 1.0f / sqrtf(total / width + (float)job->eps);
        for (int64_t i = 0; i < width; i += LANES) {
            const vf scaled = (load_some(x + i, width - i) - mean) * scale * load_some(job->gain + i, width - i);
            store_some(job->out + row * width + i, job->bias ? scaled + load_some(job->bias + i, width - i) : scaled, width - i);
        }
    }
}

#define EACH_VECTOR(expression)                                   \
    for (int64_t i = start; i < stop; i += LANES) {               \
        const vf x = load_some(from + i, stop - i);               \
        store_some(to + i, (expression), stop - i);               \
    }

MB_OP(mb_activation, activation_job) {
    const int64_t start = job->count * ith / nth, stop = job->count * (ith + 1) / nth;
    const int kind = job->kind;
    const float *from = job->x;
    float *to = job->out;
    /* ggml's own ReLUs turn NaN into 0. */
    if (kind == RELU) {
        EACH_VECTOR(larger((vf){0}, x))
    } else if (kind == LEAKY_RELU) {
        const float slope = job->slope;
        EACH_VECTOR(choose(x < 0.0f, x * slope, x))
    } else {
        EACH_VECTOR(activate(kind, x))
    }
}

/* ggml rounds activations to integers, which loses NaN. This puts it back in the results of those tokens. */
MB_OP(mb_keep_nan, keep_nan_job) {
    const int64_t depth = job->depth;
    for (int64_t token = job->tokens * ith / nth; token < job->tokens * (ith + 1) / nth; token++) {
        vi is_nan = {0};
        for (int64_t i = 0; i < depth; i += LANES) {
            const vf x = load_some(job->x + token * depth + i, depth - i);
            is_nan |= x != x;
        }
        if (lane_sum(to_float(is_nan)) == 0) continue;
        for (int64_t row = 0; row < job->rows; row++) job->out[token * job->rows + row] = NAN;
    }
}

INLINE void turn(const float *restrict x, const float *restrict turns, float *restrict out, int64_t half, bool adjacent) {
    for (int64_t j = 0; j < half; j++) {
        const int64_t first = adjacent ? 2 * j : j, second = adjacent ? 2 * j + 1 : half + j;
        out[first] = x[first] * turns[j] - x[second] * turns[half + j];
        out[second] = x[second] * turns[j] + x[first] * turns[half + j];
    }
}

MB_OP(mb_rope, rope_job) {
    const int64_t d = job->head_dim;
    for (int64_t row = job->rows * ith / nth; row < job->rows * (ith + 1) / nth; row++)
        for (int64_t at = row * job->width; at < (row + 1) * job->width; at += d)
            if (job->adjacent) turn(job->x + at, job->turns + row * d, job->out + at, d / 2, true);
            else turn(job->x + at, job->turns + row * d, job->out + at, d / 2, false);
}

static void combine_span(const combine_piece *piece, int64_t row, int64_t start, int64_t stop) {
    float *out = (float *)(piece->out + row * piece->out_stride);
    const int64_t offset = row * piece->source_stride;
    if (piece->n_sources == 1) {
        memcpy(out + start, (const float *)(piece->sources[0] + offset) + start, (stop - start) * sizeof(float));
        return;
    }
    for (int64_t i = start; i < stop; i += LANES) {
        vf sum = load_some((const float *)(piece->sources[0] + offset) + i, stop - i);
        for (int64_t s = 1; s < piece->n_sources; s++) sum += load_some((const float *)(piece->sources[s] + offset) + i, stop - i);
        store_some(out + i, sum, stop - i);
    }
}

MB_OP(mb_combine, combine_job) {
    for (const combine_piece *piece = job->pieces; piece < job->pieces + job->n_pieces; piece++) {
        const int64_t width = piece->width / sizeof(float), words = piece->rows * width, stop = words * (ith + 1) / nth;
        for (int64_t at = words * ith / nth, count; at < stop; at += count) {
            count = min64(width - at % width, stop - at);
            combine_span(piece, at / width, at % width, at % width + count);
        }
    }
}
