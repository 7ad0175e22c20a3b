/* Dequantizes a panel of rows in ggml's layout, then calls a single-threaded BLAS on it. */
#include "kernels.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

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
