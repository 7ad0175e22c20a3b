/* The element-wise ops that follow a product, applied while its sums are still in the cache. */
#include "epilogue.h"

INLINE vf columns_of(const float *values, int64_t at, int64_t count, float otherwise) {
    return values ? load_some(values + at, count) : splat(otherwise);
}

/* For rows that have the same shift, which starts at `shift_at`. */
INLINE void write_as(int activation, const epilogue *e, const vf *sums, int64_t rows, float *out, int64_t width,
                     int64_t row, int64_t column, int64_t shift_at) {
    const float *residual = e->residual;
    for (int side = 0; side < 2 && column < width; side++, column += LANES) {
        const int64_t left = width - column;
        /* Adding -0 changes nothing, not even the sign of a zero. */
        const vf bias = columns_of(e->bias, column, left, -0.0f), scale = columns_of(e->scale, column, left, 1);
        const vf shift = columns_of(e->shift, shift_at + column, left, -0.0f);
        for (int64_t i = 0, at = row * width + column; i < rows; i++, at += width) {
            vf y = (sums[2 * i + side] + bias) * scale + shift;
            if (residual) y += load_some(residual + at, left);
            store_some(out + at, activation ? activate(activation, y) : y, left);
        }
    }
}

void write_panel(const epilogue *e, const float *sums, int64_t rows, float *out, int64_t width, int64_t row, int64_t column) {
    for (int64_t count; rows > 0; rows -= count, row += count, sums += count * PANEL) {
        const int64_t run = e->shift_rows ? row / e->shift_rows : 0;
        count = e->shift_rows ? min64(rows, (run + 1) * e->shift_rows - row) : rows;
#define WRITE(activation) write_as(activation, e, (const vf *)sums, count, out, width, row, column, run * width)
        switch (e->activation) {
        case RELU: WRITE(RELU); break;
        case GELU: WRITE(GELU); break;
        case GELU_TANH: WRITE(GELU_TANH); break;
        case QUICK_GELU: WRITE(QUICK_GELU); break;
        case SILU: WRITE(SILU); break;
        default: WRITE(0);
        }
    }
}
