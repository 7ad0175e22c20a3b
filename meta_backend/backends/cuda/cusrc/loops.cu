// What the kernels that ../loop_kernels.py writes are made of. Every value is a float, and an integer is the bits of one.

#define I(x) __float_as_int(x)
#define U(x) __float_as_uint(x)
#define WORD(x) __uint_as_float(x)

INLINE float rounded_to_f16(float x) { return from_f16(f16_pair(x, 0)); }

// As in Python, the remainder has the sign of the divisor.
INLINE float float_remainder(float a, float b) {
    const float left = fmodf(a, b);
    return left != 0 && (left < 0) != (b < 0) ? left + b : left;
}

INLINE float float_quotient(float a, float b) {
    const float left = fmodf(a, b);
    return b == 0 ? a / b : rintf((a - left) / b) - (left != 0 && (left < 0) != (b < 0));
}

INLINE i64 integer_remainder(i64 a, i64 b) { return b ? (a % b + b) % b : 0; }
INLINE i64 integer_quotient(i64 a, i64 b) { return b ? (a - integer_remainder(a, b)) / b : 0; }

// n is below 2^31.
INLINE u32 quotient(u32 n, u32 reciprocal, u32 shift) { return (__umulhi(n, reciprocal) + n) >> shift; }
INLINE i64 quotient(i64 n, i64 divisor) { return n / divisor; }

// The rows of a slice's result from `offset` on are those from `start`, `step` apart. A start of -1 is padding.
struct run { int offset, start, step; };

INLINE int index_in(const run *runs, int count, int row) {
    while (count > 1) {
        const int half = count / 2;
        if (runs[half].offset <= row) runs += half, count -= half;
        else count = half;
    }
    return runs->start + (row - runs->offset) * runs->step;
}

// A block has 256 threads, in lines of `across`. Those of its first line get the totals of their columns.
template <int function, int N> INLINE void fold_down(float *total, u32 across) {
    __shared__ float totals[N][256];
    for (u32 gap = 128; gap >= across; gap /= 2) {
        if (gap <= threadIdx.x && threadIdx.x < 2 * gap) EACH(j, N) totals[j][threadIdx.x] = total[j];
        __syncthreads();
        if (threadIdx.x < gap) EACH(j, N) total[j] = fold<function>(total[j], totals[j][threadIdx.x + gap]);
    }
}
