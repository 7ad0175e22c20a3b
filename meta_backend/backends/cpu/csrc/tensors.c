/* The general ops that ggml lacks, or does one element at a time. */
#include <math.h>

#include "simd.h"

INLINE void fill_elements(char *out, int64_t count, int64_t element_bytes, uint32_t bits) {
    if (!bits) memset(out, 0, count * element_bytes);
    else for (int64_t i = 0; i < count; i++) ((uint32_t *)out)[i] = bits;
}

/* Copies `count` rows of one `outer` slab, from row `index` of the joined operands on. */
static void copy_rows(const slice_job *job, int64_t outer, int64_t index, int64_t step, int64_t count, char *out) {
    const int64_t row_bytes = job->inner * job->element_bytes;
    for (int64_t rows; count; count -= rows, index += rows * step, out += rows * row_bytes) {
        const int64_t beyond = index - job->first_size;
        const char *from = beyond < 0 ? job->first + (outer * job->first_size + index) * row_bytes
                                      : job->second + (outer * job->second_size + beyond) * row_bytes;
        rows = step != 1 ? 1 : beyond < 0 ? min64(count, -beyond) : count;
        if (rows * row_bytes == 4) memcpy(out, from, 4);
        else memcpy(out, from, rows * row_bytes);
    }
}

MB_OP(mb_slice, slice_job) {
    const int64_t length = job->runs[job->n_runs].offset, rows = job->outer * length, stop = rows * (ith + 1) / nth;
    int64_t at = rows * ith / nth, outer = at / length, row = at % length;
    const slice_run *run = job->runs;
    while (run[1].offset <= row) run++;
    while (at < stop) {
        const int64_t count = min64(run[1].offset - row, stop - at);
        char *out = job->out + at * job->inner * job->element_bytes;
        if (run->start < 0) fill_elements(out, count * job->inner, job->element_bytes, job->fill_bits);
        else copy_rows(job, outer, run->start + (row - run->offset) * run->step, run->step, count, out);
        at += count;
        row += count;
        run++;
        if (row == length) row = 0, run = job->runs, outer++;
    }
}

#define TRANSPOSE_TILE 16

/* out[i][j] = x[j][i], for at most LANES rows and columns of four bytes. */
INLINE void transpose_words(const float *x, int64_t x_pitch, float *out, int64_t out_pitch, int64_t rows, int64_t columns) {
    vf square[LANES];
    UNROLL for (int j = 0; j < LANES; j++) square[j] = load_some(x + min64(j, columns - 1) * x_pitch, rows);
    transpose_square(square);
    UNROLL for (int i = 0; i < LANES; i++)
        if (i < rows) store_some(out + i * out_pitch, square[i], columns);
}

static void transpose_band(const float *x, int64_t x_pitch, float *out, int64_t out_pitch, int64_t rows, int64_t columns) {
    for (int64_t j = 0; j < columns; j += LANES)
        for (int64_t i = 0; i < rows; i += LANES)
            transpose_words(x + j * x_pitch + i, x_pitch, out + i * out_pitch + j, out_pitch, rows - i, columns - j);
}

/* In tiles, so that both sides are met a cache line at a time. */
INLINE void transpose_as(int64_t bytes, const transpose_job *job, int ith, int nth) {
    const int64_t *size = job->sizes, *from = job->reads, *to = job->writes;
    const int64_t bands = ceil_div(size[2], TRANSPOSE_TILE), items = size[0] * size[1] * bands;
    for (int64_t item = items * ith / nth; item < items * (ith + 1) / nth; item++) {
        const int64_t a = item / bands / size[1], b = item / bands % size[1], band = item % bands * TRANSPOSE_TILE;
        const char *x = job->x + (a * from[0] + b * from[1]) * bytes;
        char *restrict out = job->out + (a * to[0] + b * to[1]) * bytes;
        if (bytes == 4 && from[2] == 1) {
            transpose_band((const float *)x + band, from[3], (float *)out + band * to[2], to[2], min64(TRANSPOSE_TILE, size[2] - band), size[3]);
            continue;
        }
        const int64_t run = from[3] == 1 ? size[3] : TRANSPOSE_TILE;
        for (int64_t column = 0; column < size[3]; column += run)
            for (int64_t i = band; i < min64(band + TRANSPOSE_TILE, size[2]); i++)
                if (from[3] == 1) memcpy(out + i * to[2] * bytes, x + i * from[2] * bytes, run * bytes);
                else for (int64_t j = column; j < min64(column + run, size[3]); j++)
                    memcpy(out + (i * to[2] + j) * bytes, x + (i * from[2] + j * from[3]) * bytes, bytes);
    }
}

MB_OP(mb_transpose, transpose_job) {
    if (job->element_bytes == 4) transpose_as(4, job, ith, nth);
    else transpose_as(2, job, ith, nth);
}

/* Floats are summed in double precision, as in PyTorch. Integers wrap around. */
MB_OP(mb_scan, scan_job) {
    const int64_t inner = job->inner, lines = job->outer * inner;
    for (int64_t line = lines * ith / nth; line < lines * (ith + 1) / nth; line++) {
        const int64_t first = line / inner * job->length * inner + line % inner, stop = first + job->length * inner;
        int64_t whole = job->largest ? INT32_MIN : 0;
        double real = job->largest ? -INFINITY : 0;
        for (int64_t at = first; at < stop && job->integers; at += inner) {
            const int32_t x = ((const int32_t *)job->x)[at];
            whole = job->largest ? max64(whole, x) : whole + x;
            ((int32_t *)job->out)[at] = (int32_t)whole;
        }
        for (int64_t at = first; at < stop && !job->integers; at += inner) {
            const float x = ((const float *)job->x)[at];
            real = !job->largest ? real + x : (x > real) | (x != x) ? x : real;
            ((float *)job->out)[at] = real;
        }
    }
}

#define SUM_COLUMNS 512
#define SUM_ROWS 4

INLINE double term(bool squared, float x, const float *centre) { return squared ? (x - *centre) * (x - *centre) : x; }

INLINE float sum_of_row(bool squared, const float *x, const float *centre, int64_t length) {
    double sums[LANES] = {0}, total = 0;
    int64_t at = 0;
    for (; at + LANES <= length; at += LANES)
        for (int i = 0; i < LANES; i++) sums[i] += term(squared, x[at + i], centre);
    for (int i = 0; i < LANES && at; i++) total += sums[i];
    for (; at < length; at++) total += term(squared, x[at], centre);
    return total;
}

INLINE void sum_columns(bool squared, const float *x, const float *centre, float *out, int64_t length, int64_t pitch, int64_t columns) {
    double sums[SUM_COLUMNS];
    int64_t row = 0;
    memset(sums, 0, columns * sizeof *sums);
    for (; row + SUM_ROWS <= length; row += SUM_ROWS)
        for (int64_t i = 0; i < columns; i++)
            UNROLL for (int k = 0; k < SUM_ROWS; k++) sums[i] += term(squared, x[(row + k) * pitch + i], centre + i);
    for (; row < length; row++)
        for (int64_t i = 0; i < columns; i++) sums[i] += term(squared, x[row * pitch + i], centre + i);
    for (int64_t i = 0; i < columns; i++) out[i] = sums[i];
}

INLINE void sum_as(bool squared, const sum_job *job, int ith, int nth) {
    const int64_t inner = job->inner, results = job->outer * inner, stop = results * (ith + 1) / nth;
    for (int64_t at = results * ith / nth, count; at < stop; at += count) {
        const float *x = job->x + at / inner * job->length * inner + at % inner, *centre = job->centre + at;
        count = min64(min64(inner - at % inner, stop - at), SUM_COLUMNS);
        if (inner == 1) job->out[at] = sum_of_row(squared, x, centre, job->length);
        else sum_columns(squared, x, centre, job->out + at, job->length, inner, count);
    }
}

/* In double precision, since a sum may have millions of terms. */
MB_OP(mb_sum, sum_job) {
    if (job->centre) sum_as(true, job, ith, nth);
    else sum_as(false, job, ith, nth);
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
