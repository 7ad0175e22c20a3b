// What the kernels that ../chains.py writes are made of. Every value is a float, and an integer is the bits of one.

#define I(x) __float_as_int(x)
#define U(x) __float_as_uint(x)
#define WORD(x) __uint_as_float(x)

INLINE u16 to_f16(float x) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

INLINE float rounded_to_f16(float x) {
    const u16 half = to_f16(x);
    return half_at(&half);
}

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

// Up to N elements from i on, or one of them N times.
template <int N> INLINE void load(const void *from, int type, bool is_repeated, i64 i, i64 count, float x[8]) {
    if (N == 8 && !is_repeated) return load8(from, type, i, count, x);
#pragma unroll
    for (int j = 0; j < N; j++) x[j] = load1(from, type, i);
}

template <int N> INLINE void store(void *to, int type, i64 i, i64 count, const float x[8]) {
    if (type != F16) return store8(to, type == BF16, i, N == 8 ? count : 1, x);
#pragma unroll
    for (int j = 0; j < N; j++)
        if (j < count) ((u16 *)to)[i + j] = to_f16(x[j]);
}
