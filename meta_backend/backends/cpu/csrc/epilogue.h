/* How matmuls and convolutions of images write their results. */
#pragma once

#include "simd.h"

/* Finishes `rows` rows of one panel's sums, and writes them to `out` from (row, column) on. */
void write_panel(const epilogue *e, const float *sums, int64_t rows, float *out, int64_t width, int64_t row, int64_t column);

/* Asks for the memory that the same call of write_panel will meet. Its rows are too far apart for the hardware to guess. */
INLINE void prefetch_panel(const epilogue *e, int64_t rows, const float *out, int64_t width, int64_t row, int64_t column) {
    for (int64_t at = row * width + column; rows > 0; rows--, at += width)
        UNROLL for (int i = 0; i < PANEL; i += CACHE_LINE / sizeof(float)) {
            __builtin_prefetch(out + at + i, 1, 2);
            if (e->residual) __builtin_prefetch(e->residual + at + i, 0, 2);
        }
}
