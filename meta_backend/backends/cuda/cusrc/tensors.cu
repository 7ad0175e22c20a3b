// The general ops, a thread for each result. Those that only move data take it in words of 2, 4 or 16 bytes.

INLINE i64 own_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// The rows of a slice's result from `offset` on are those from `start`, `step` apart. A negative start is padding.
struct run { int offset, start, step; };

// Of [outer][size][inner] operands laid end to end along the middle.
template <typename word>
INLINE void slice(const word *first, const word *second, const run *runs, word *out, int n_runs, i64 outer, i64 length, i64 inner,
                  i64 first_size, i64 second_size, word fill) {
    const i64 at = own_index(), line = at / inner, k = at - line * inner, i = line / length, row = line - i * length;
    if (i >= outer) return;
    while (n_runs > 1) {
        const int half = n_runs / 2;
        if (runs[half].offset <= row) runs += half, n_runs -= half;
        else n_runs = half;
    }
    const i64 index = runs->start + (row - runs->offset) * runs->step, beyond = index - first_size;
    out[at] = index < 0 ? fill : beyond < 0 ? first[(i * first_size + index) * inner + k] : second[(i * second_size + beyond) * inner + k];
}

#define MOVES(bytes, word, fill)                                                                                          \
    KERNEL slice_##bytes(const word *first, const word *second, const run *runs, word *out, i64 n_runs, i64 outer,        \
                         i64 length, i64 inner, i64 first_size, i64 second_size, i64 bits) {                              \
        slice<word>(first, second, runs, out, n_runs, outer, length, inner, first_size, second_size, fill);               \
    }                                                                                                                     \
    KERNEL transpose_##bytes(const word *x, word *out, i64 n0, i64 n1, i64 n2, i64 n3, i64 s0, i64 s1, i64 s2, i64 s3) {  \
        const i64 at = own_index(), l = at % n3, k = at / n3 % n2, j = at / n3 / n2 % n1, i = at / n3 / n2 / n1;          \
        if (i < n0) out[at] = x[i * s0 + j * s1 + k * s2 + l * s3];                                                       \
    }
MOVES(2, u16, bits) MOVES(4, u32, bits) MOVES(16, uint4, make_uint4(bits, bits, bits, bits))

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
