/* The ops that call a single-threaded BLAS on each of ggml's threads. */
#include <string.h>

#include "kernels.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

/* Dequantizes a panel of rows in ggml's layout, then multiplies by it. */
MB_OP(mb_blas_matmul, blas_job) {
    const int64_t stop = job->rows * (ith + 1) / nth;
    float *decoded = (float *)(job->scratch->base + ith * job->scratch->stride);
    for (int64_t row = job->rows * ith / nth, count; row < stop; row += count) {
        const char *weight = job->weight + row * job->row_bytes;
        count = job->to_float ? min64(job->panel_rows, stop - row) : stop - row;
        if (job->to_float) job->to_float(weight, decoded, count * job->depth);
        job->sgemm(ROW_MAJOR, AS_IS, TRANSPOSED, job->tokens, count, job->depth, 1.0f, job->x, job->depth,
                   job->to_float ? decoded : (const float *)weight, job->depth, 0.0f, job->out + row, job->rows);
    }
}

/* Each thread takes a run of the rows of all the matrices. */
MB_OP(mb_batched_matmul, batched_job) {
    const int64_t rows = job->rows, all = job->batches[0] * job->batches[1] * rows, stop = all * (ith + 1) / nth;
    for (int64_t at = all * ith / nth, count; at < stop; at += count) {
        const int64_t outer = at / rows / job->batches[1], inner = at / rows % job->batches[1];
        const float *a = job->a + outer * job->strides[0] + inner * job->strides[1] + at % rows * job->depth;
        count = min64(rows - at % rows, stop - at);
        job->sgemm(ROW_MAJOR, AS_IS, job->transposed ? TRANSPOSED : AS_IS, count, job->columns, job->depth, 1.0f, a, job->depth,
                   job->b + outer * job->strides[2] + inner * job->strides[3], job->transposed ? job->depth : job->columns, 0.0f,
                   job->out + at * job->columns, job->columns);
    }
}

/* A convolution's patches are laid out a piece at a time, which stays in the cache. */
#define PATCH_PIXELS 448
#define PATCH_DEPTH 384
#define FEWEST_FOR_BLAS 4

MB_API int64_t mb_conv2d_scratch(void) { return PATCH_PIXELS * PATCH_DEPTH * sizeof(float); }

/* What tap (i, j) meets in `plane`, for `pixels` results from `first` on. */
static void lay_out(const conv2d_job *job, const float *plane, int64_t i, int64_t j, int64_t first, int64_t pixels, float *restrict to) {
    const int64_t step = job->stride[1], left = j * job->dilation[1] - job->before[1], columns = job->result[1];
    const int64_t enters = ceil_div(max64(-left, 0), step), leaves = ceil_div(max64(job->image[1] - left, 0), step);
    for (int64_t row = first / columns, start = first % columns; pixels; row++, start = 0) {
        const int64_t stop = min64(columns, start + pixels), y = row * job->stride[0] + i * job->dilation[0] - job->before[0];
        const int64_t low = y < 0 || y >= job->image[0] ? stop : min64(max64(enters, start), stop), high = max64(min64(leaves, stop), low);
        const float *from = plane + y * job->image[1] + left;
        for (int64_t x = start; x < low; x++) *to++ = 0;
        if (step == 1) for (int64_t x = low; x < high; x++) *to++ = from[x];
        else for (int64_t x = low; x < high; x++) *to++ = from[x * step];
        for (int64_t x = high; x < stop; x++) *to++ = 0;
        pixels -= stop - start;
    }
}

MB_OP(mb_conv2d, conv2d_job) {
    const int64_t taps = job->taps[0] * job->taps[1], depth = job->channels * taps, plane = job->image[0] * job->image[1];
    const int64_t area = job->result[0] * job->result[1], tiles = ceil_div(area, PATCH_PIXELS), images = job->batch * job->groups;
    const int64_t shares = images * tiles < 4 * nth && images * tiles % nth ? min64(nth, job->filters) : 1;
    const bool is_laid_out = taps == 1 && job->stride[0] * job->stride[1] == 1;
    const int64_t chunk = is_laid_out ? depth : ceil_div(depth, ceil_div(depth, PATCH_DEPTH));
    float *patches = (float *)(job->scratch->base + ith * job->scratch->stride);

    for (int64_t item; (item = next_item(&job->next, images * tiles * shares, nth)) >= 0;) {
        const int64_t image = item / shares / tiles, tile = item / shares % tiles, share = item % shares;
        const int64_t first = area * tile / tiles, pixels = area * (tile + 1) / tiles - first;
        const int64_t filter = job->filters * share / shares, filters = job->filters * (share + 1) / shares - filter;
        const float *x = job->x + image * job->channels * plane, *w = job->weight + (image % job->groups * job->filters + filter) * depth;
        float *out = job->out + (image * job->filters + filter) * area + first;
        for (int64_t k = 0; k < depth; k += chunk) {
            const int64_t count = min64(chunk, depth - k), pitch = is_laid_out ? plane : pixels;
            const float *laid = is_laid_out ? x + first : patches;
            for (int64_t at = k; at < k + count && !is_laid_out; at++)
                lay_out(job, x + at / taps * plane, at % taps / job->taps[1], at % job->taps[1], first, pixels, patches + (at - k) * pixels);
            if (filters >= FEWEST_FOR_BLAS) {
                job->sgemm(ROW_MAJOR, AS_IS, AS_IS, filters, pixels, count, 1.0f, w + k, depth, laid, pitch, k > 0, out, area);
                continue;
            }
            for (int64_t f = 0; f < filters; f++) {
                float *restrict sums = out + f * area;
                if (!k) memset(sums, 0, pixels * sizeof(float));
                for (int64_t at = 0; at < count; at++)
                    for (int64_t p = 0; p < pixels; p++) sums[p] += w[f * depth + k + at] * laid[at * pitch + p];
            }
        }
    }
}
