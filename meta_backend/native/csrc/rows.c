/* Ops that make one pass over memory. */
#include <math.h>

#include "simd.h"

MB_OP(mb_rms_norm, rows_job) {
    const int64_t width = job->width;
    for (int64_t row = job->rows * ith / nth; row < job->rows * (ith + 1) / nth; row++) {
        const float *x = job->x + row * width;
        vf squares = {0};
        for (int64_t i = 0; i < width; i += LANES) {
            const vf some = load_some(x + i, width - i);
            squares += some * some;
        }
        const float scale = 1.0f / sqrtf(lane_sum(squares) / width + (float)job->eps);
        for (int64_t i = 0; i < width; i += LANES)
            store_some(job->out + row * width + i,
                       load_some(x + i, width - i) * scale * load_some(job->gain + i, width - i), width - i);
    }
}

MB_OP(mb_gelu_tanh, rows_job) {
    const int64_t count = job->rows * job->width, stop = count * (ith + 1) / nth;
    for (int64_t i = count * ith / nth; i < stop; i += LANES)
        store_some(job->out + i, gelu_tanh(load_some(job->x + i, stop - i)), stop - i);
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
