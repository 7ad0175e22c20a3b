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

/* With `per_element`, the tables have an entry for each element and not for each pair. */
INLINE void rotate(const float *restrict x, const float *restrict cos, const float *restrict sin, float *restrict out,
                   int64_t half, bool interleaved, bool per_element) {
    for (int64_t j = 0; j < half; j++) {
        const int64_t a = interleaved ? 2 * j : j, b = interleaved ? 2 * j + 1 : half + j;
        out[a] = x[a] * cos[per_element ? a : j] - x[b] * sin[per_element ? a : j];
        out[b] = x[b] * cos[per_element ? b : j] + x[a] * sin[per_element ? b : j];
    }
}

MB_OP(mb_rope, rope_job) {
    const int64_t *size = job->sizes, *stride = job->strides, rows = size[0] * size[1] * size[2], half = job->width / 2;
    for (int64_t row = rows * ith / nth; row < rows * (ith + 1) / nth; row++) {
        const int64_t at = row / size[2] / size[1] * stride[0] + row / size[2] % size[1] * stride[1] + row % size[2] * stride[2];
        const float *x = job->x + row * job->width, *cos = job->cos + at, *sin = job->sin + at;
        float *out = job->out + row * job->width;
        /* With constant flags, the loop becomes vector code. */
        if (job->interleaved && job->entries == half) rotate(x, cos, sin, out, half, true, false);
        else if (job->interleaved) rotate(x, cos, sin, out, half, true, true);
        else if (job->entries == half) rotate(x, cos, sin, out, half, false, false);
        else rotate(x, cos, sin, out, half, false, true);
    }
}

/* From `start` to `stop` in units of `unit` bytes, which for a sum are floats. */
static void combine_span(const combine_piece *piece, int64_t unit, int64_t row, int64_t start, int64_t stop) {
    char *out = piece->out + row * piece->out_stride;
    const int64_t offset = row * piece->source_stride;
    if (piece->n_sources == 1) {
        memcpy(out + start * unit, piece->sources[0] + offset + start * unit, (stop - start) * unit);
        return;
    }
    for (int64_t i = start; i < stop; i += LANES) {
        vf sum = load_some((const float *)(piece->sources[0] + offset) + i, stop - i);
        for (int64_t s = 1; s < piece->n_sources; s++) sum += load_some((const float *)(piece->sources[s] + offset) + i, stop - i);
        store_some((float *)out + i, sum, stop - i);
    }
}

MB_OP(mb_combine, combine_job) {
    for (const combine_piece *piece = job->pieces; piece < job->pieces + job->n_pieces; piece++) {
        const int64_t unit = piece->n_sources == 1 ? 1 : sizeof(float), width = piece->width / unit;
        const int64_t units = piece->rows * width, stop = units * (ith + 1) / nth;
        for (int64_t at = units * ith / nth, count; at < stop; at += count) {
            count = min64(width - at % width, stop - at);
            combine_span(piece, unit, at / width, at % width, at % width + count);
        }
    }
}
