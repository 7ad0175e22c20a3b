/* The general ops that ggml lacks, or does one element at a time. */
#include <math.h>

#include "simd.h"

#define MAP(expression)                                             \
    for (int64_t i = 0; i < count; i++) {                           \
        const float a = x[i * a_step], b = y[i * b_step];           \
        out[i] = (expression);                                      \
    }                                                               \
    break

INLINE void map_run(int kind, const float *x, const float *y, int64_t a_step, int64_t b_step, float *restrict out, int64_t count) {
    switch (kind) {
    case MAP_ADD: MAP(a + b);
    case MAP_SUBTRACT: MAP(a - b);
    case MAP_MULTIPLY: MAP(a * b);
    case MAP_DIVIDE: MAP(a / b);
    case MAP_POWER: MAP(powf(a, b));
    case MAP_MAXIMUM: MAP((a > b) | (a != a) ? a : b);
    case MAP_MINIMUM: MAP((a < b) | (a != a) ? a : b);
    case MAP_GREATER: MAP(a > b);
    case MAP_GREATER_EQUAL: MAP(a >= b);
    case MAP_ERF: MAP(((void)b, erff(a)));
    }
}

MB_OP(mb_map, map_job) {
    const int64_t *size = job->sizes, width = size[3], total = size[0] * size[1] * size[2] * width, stop = total * (ith + 1) / nth;
    for (int64_t at = total * ith / nth, count; at < stop; at += count) {
        const int64_t row = at / width, place[4] = {row / size[2] / size[1], row / size[2] % size[1], row % size[2], at % width};
        const float *x[3] = {job->first, job->second, job->third};
        int64_t step[3];
        for (int k = 0; k < 3; k++) {
            step[k] = job->strides[4 * k + 3];
            for (int dim = 0; dim < 4; dim++) x[k] += place[dim] * job->strides[4 * k + dim];
        }
        float *out = job->out + at;
        count = min64(width - place[3], stop - at);
        /* With constant steps, the loops become vector code. */
        if (job->kind == MAP_WHERE)
            for (int64_t i = 0; i < count; i++) out[i] = x[0][i * step[0]] != 0 ? x[1][i * step[1]] : x[2][i * step[2]];
        else if (step[0] && step[1]) map_run(job->kind, x[0], x[1], 1, 1, out, count);
        else if (step[0]) map_run(job->kind, x[0], x[1], 1, 0, out, count);
        else map_run(job->kind, x[0], x[1], 0, 1, out, count);
    }
}

MB_OP(mb_take, take_job) {
    const int64_t inner = job->inner, rows = job->outer * job->count, first = rows * ith / nth;
    const float fill = job->fill;
    int64_t outer = first / job->count, i = first % job->count;
    for (float *out = job->out + first * inner; out < job->out + rows * (ith + 1) / nth * inner; out += inner) {
        const int64_t index = job->indices[i], beyond = index - job->first_size;
        if (index < 0) for (int64_t k = 0; k < inner; k++) out[k] = fill;
        else {
            const float *from = beyond < 0 ? job->first + (outer * job->first_size + index) * inner
                                           : job->second + (outer * job->second_size + beyond) * inner;
            if (inner == 1) memcpy(out, from, sizeof(float));
            else memcpy(out, from, inner * sizeof(float));
        }
        if (++i == job->count) i = 0, outer++;
    }
}

#define TRANSPOSE_TILE 16

/* In tiles, so that both sides are met a cache line at a time. */
MB_OP(mb_transpose, transpose_job) {
    const int64_t *size = job->sizes, *from = job->from, *to = job->to;
    const int64_t bands = ceil_div(size[2], TRANSPOSE_TILE), items = size[0] * size[1] * bands;
    for (int64_t item = items * ith / nth; item < items * (ith + 1) / nth; item++) {
        const int64_t a = item / bands / size[1], b = item / bands % size[1], band = item % bands * TRANSPOSE_TILE;
        const uint32_t *x = job->x + a * from[0] + b * from[1];
        uint32_t *out = job->out + a * to[0] + b * to[1];
        const int64_t run = from[3] == 1 ? size[3] : TRANSPOSE_TILE;
        for (int64_t column = 0; column < size[3]; column += run)
            for (int64_t i = band; i < min64(band + TRANSPOSE_TILE, size[2]); i++)
                if (from[3] == 1) memcpy(out + i * to[2], x + i * from[2], run * sizeof *x);
                else for (int64_t j = column; j < min64(column + run, size[3]); j++) out[i * to[2] + j] = x[i * from[2] + j * from[3]];
    }
}

INLINE float pooled(bool largest, float a, float b) { return !largest ? a + b : (a > b) | (a != a) ? a : b; }

INLINE void pool_as(bool largest, const pool_job *job, int ith, int nth) {
    const int64_t inner = job->inner, rows = job->outer * job->count;
    for (int64_t row = rows * ith / nth, outer = row / job->count, i = row % job->count; row < rows * (ith + 1) / nth; row++) {
        const int64_t start = i * job->stride - job->before, first = max64(start, 0), taps = min64(start + job->size, job->length) - first;
        const float *x = job->x + (outer * job->length + first) * inner;
        float *restrict out = job->out + row * inner;
        if (inner == 1) {
            float result = x[0];
            for (int64_t tap = 1; tap < taps; tap++) result = pooled(largest, result, x[tap]);
            *out = result;
        } else {
            memcpy(out, x, inner * sizeof(float));
            for (int64_t tap = 1; tap < taps; tap++)
                for (int64_t k = 0; k < inner; k++) out[k] = pooled(largest, out[k], x[tap * inner + k]);
        }
        if (++i == job->count) i = 0, outer++;
    }
}

MB_OP(mb_pool, pool_job) {
    if (job->largest) pool_as(true, job, ith, nth);
    else pool_as(false, job, ith, nth);
}
