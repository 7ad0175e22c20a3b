// The general ops that no Fusion takes in.

INLINE i64 own_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// A thread for each line along the middle of [outer][length][inner]. Floats are summed in double precision.
KERNEL scan(const void *x, void *out, i64 outer, i64 length, i64 inner, i64 largest, i64 integers) {
    const i64 line = own_index(), first = line / inner * length * inner + line % inner;
    if (line >= outer * inner) return;
    i64 whole = largest ? -(1ll << 31) : 0;
    double real = largest ? NEGATIVE_INFINITY : 0;
    for (i64 at = first; at < first + length * inner; at += inner) {
        if (integers) {
            const i64 a = ((const int *)x)[at];
            ((int *)out)[at] = whole = largest ? max(whole, a) : whole + a;
        } else {
            const float a = ((const float *)x)[at];
            ((float *)out)[at] = real = largest ? largest_of(a, real) : real + a;
        }
    }
}

KERNEL pool(const float *x, float *out, i64 outer, i64 length, i64 inner, i64 count, i64 size, i64 stride, i64 before, i64 largest) {
    const i64 at = own_index(), i = at / inner / count, start = at / inner % count * stride - before;
    if (i >= outer) return;
    x += i * length * inner + at % inner;
    float y = largest ? NEGATIVE_INFINITY : 0;
    for (i64 tap = max(start, 0ll); tap < min(start + size, length); tap++) y = largest ? largest_of(y, x[tap * inner]) : y + x[tap * inner];
    out[at] = y;
}

// ggml rounds activations to integers, which loses NaN. This puts it back in the matmul's result. A block for each token.
KERNEL keep_nan(const float *x, float *out, i64 depth, i64 rows) {
    int has_nan = 0;
    for (i64 i = threadIdx.x; i < depth; i += blockDim.x) {
        const float a = x[blockIdx.x * depth + i];
        has_nan |= a != a;
    }
    if (!__syncthreads_or(has_nan)) return;
    for (i64 i = threadIdx.x; i < rows; i += blockDim.x) out[blockIdx.x * rows + i] = __int_as_float(0x7fc00000);
}

// For a convolution of [batch][height][width][words]. Each array has the rows first, and then the columns.
struct window { int words, image[2], result[2], taps[2], stride[2], dilation[2], before[2]; };

// The patches of the result's pixels from `first` on, as the rows of a matrix of `count` words. A thread for each word.
template <typename word> INLINE void patches(const word *x, word *out, i64 first, i64 count, const window &w) {
    if (own_index() >= count) return;
    const u32 at = own_index(), taps = w.taps[0] * w.taps[1], tap = at / w.words % taps, pixel = first + at / w.words / taps;
    const u32 line = pixel / w.result[1];
    const int row = line % w.result[0] * w.stride[0] + tap / w.taps[1] * w.dilation[0] - w.before[0];
    const int column = pixel % w.result[1] * w.stride[1] + tap % w.taps[1] * w.dilation[1] - w.before[1];
    const bool is_inside = 0 <= row && row < w.image[0] && 0 <= column && column < w.image[1];
    out[at] = is_inside ? x[(((i64)(line / w.result[0]) * w.image[0] + row) * w.image[1] + column) * w.words + at % w.words] : word{};
}

#define PATCHES(bytes, word) \
    KERNEL patches_##bytes(const word *x, word *out, i64 first, i64 count, const window w) { patches(x, out, first, count, w); }
PATCHES(2, u16) PATCHES(16, uint4)
