/* Vectors of the widest width that this build has, through the compiler's portable extensions. */
#pragma once

#include <string.h>

#include "kernels.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES > 4
#include <immintrin.h>
#endif

/* Weight rows that are stored interleaved, so that one vector holds the same word of LANES rows. */
#define PANEL (2 * LANES)

#define CACHE_LINE 64

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

/* Left to itself, GCC shuffles a tile's sums between registers and spills some. */
#if LANES > 4
#define MULTIPLY_ADD(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define MULTIPLY_ADD(sum, a, b) ((sum) += (a) * (b))
#endif

typedef float vf __attribute__((vector_size(4 * LANES), aligned(1)));
typedef int32_t vi __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES), aligned(1)));

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

/* Gives b if either is NaN. */
INLINE vf larger(vf a, vf b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE float lane_sum(vf x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#else
#if LANES == 8
    x += _mm256_permute2f128_ps(x, x, 1);
#endif
    return (x[0] + x[2]) + (x[1] + x[3]);
#endif
}

INLINE float lane_max(vf x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
#if LANES == 8
    x = larger(x, _mm256_permute2f128_ps(x, x, 1));
#endif
    const float even = x[0] > x[2] ? x[0] : x[2], odd = x[1] > x[3] ? x[1] : x[3];
    return even > odd ? even : odd;
#endif
}

INLINE bool any_lane(vi mask) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif LANES == 8
    return _mm256_movemask_ps((__m256)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

/* The F16 in the low half of each word. */
INLINE vf half_to_float(vu words) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
#elif LANES == 8
    __m256i low = (__m256i)(words & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
    vu magnitude = (vu)((vf)((words & 0x7fff) << 13) * 0x1p112f);
    vu not_finite = (vu)((words & 0x7c00) == 0x7c00) & 0x7f800000;
    return (vf)(magnitude | not_finite | (words & 0x8000) << 16);
#endif
}

/* Below this, e^x is taken as 0: it cannot change a sum that holds a 1, and denormals are slow. */
#define EXP_FLOOR -60.0f

/* e^x for x <= 0, to about one unit in the last place. */
INLINE vf exp_negative(vf x) {
    const float round_to_integer = 0x1.8p23f;
    vf shifted = x * 1.44269504089f + round_to_integer;
    vf n = shifted - round_to_integer;
    vf r = x - n * 0.693145751953125f - n * 1.42860682e-6f;
    vf p = r * (1.0f / 5040) + 1.0f / 720;
    p = ((((p * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    p = p * r + 1.0f;
    return (vf)((vi)(p * (vf)(((vu)shifted << 23) + 0x3f800000)) & ~(x < EXP_FLOOR));
}

INLINE vf minus_abs(vf x) { return (vf)((vu)x | 0x80000000); }

/* ggml's own go through F16 tables. */
INLINE vf activate(int kind, vf x) {
    if (kind == RELU) return larger((vf){0}, x);
    if (kind == ELU) return choose(x < 0.0f, exp_negative(minus_abs(x)) - 1.0f, x);
    if (kind == TANH || kind == SIGMOID) {
        const vf e = exp_negative(minus_abs(kind == TANH ? x + x : x));
        return (kind == TANH ? choose(x < 0.0f, e - 1.0f, 1.0f - e) : choose(x < 0.0f, e, splat(1))) / (e + 1.0f);
    }
    if (kind == GELU) {
        /* Half of erfc(|x| / sqrt(2)), to 1e-7 (Abramowitz and Stegun, 7.1.26). */
        const vf t = 1.0f / (1.0f - 0.2316419f * minus_abs(x));
        const vf tail = ((((t * 0.5307027145f - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f) *
                        t * exp_negative(-0.5f * x * x);
        return x * choose(x < 0.0f, tail, 1.0f - tail);
    }
    /* The others are x * sigmoid(u), since (1 + tanh(u)) / 2 is sigmoid(2u). */
    const vf u = kind == GELU_TANH ? x * (x * x * 0.0713548162726f + 1.5957691216057f) : kind == SILU ? x : x * 1.702f;
    const vf e = exp_negative(minus_abs(u));
    return choose(x < 0.0f, x * e, x) / (e + 1.0f);
}

#if LANES == 16
INLINE __mmask16 first_lanes(int64_t count) { return (1u << max64(count, 0)) - 1; }
#elif LANES == 8
INLINE __m256i first_lanes(int64_t count) { return (__m256i)((vi){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count); }
#endif

INLINE vf load_some(const float *from, int64_t count) {
    if (count >= LANES) return *(const vf *)from;
#if LANES == 16
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
#elif LANES == 8
    return _mm256_maskload_ps(from, first_lanes(count));
#else
    float some[LANES] = {0};
    if (count > 0) memcpy(some, from, count * sizeof(float));
    return *(vf *)some;
#endif
}

INLINE void store_some(float *to, vf x, int64_t count) {
    if (count >= LANES) *(vf *)to = x;
#if LANES == 16
    else _mm512_mask_storeu_ps(to, first_lanes(count), x);
#elif LANES == 8
    else _mm256_maskstore_ps(to, first_lanes(count), x);
#else
    else if (count > 0) memcpy(to, &x, count * sizeof(float));
#endif
}

/* The lanes of a and b in turns: those of their first halves, and then those of their second. */
INLINE void interleave(vf a, vf b, vf *out) {
#if LANES == 16
    const vi first = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    out[0] = _mm512_permutex2var_ps(a, (__m512i)first, b);
    out[1] = _mm512_permutex2var_ps(a, (__m512i)(first + 8), b);
#elif LANES == 8
    const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    out[0] = _mm256_permute2f128_ps(low, high, 0x20);
    out[1] = _mm256_permute2f128_ps(low, high, 0x31);
#else
    out[0] = (vf){a[0], b[0], a[1], b[1]};
    out[1] = (vf){a[2], b[2], a[3], b[3]};
#endif
}

/* Transposes LANES vectors. Each round rotates the bits of an element's position by one. */
INLINE void transpose_square(vf *rows) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vf mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) interleave(rows[i], rows[i + LANES / 2], mixed + 2 * i);
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

/* Tokens in an F32 tile: two sums each, in as many registers as are left. */
#define F32_TOKENS (LANES == 16 ? 12 : 6)

#define STEP 8

/* out[t][0..PANEL) (+)= sum over k of a[t * a_token + k / STEP * a_step + k % STEP] * panel[k][0..PANEL).
 * The depth is a multiple of STEP. If it `fetches`, each step asks for one more cache line from `ahead` on. */
INLINE void f32_rows(int tokens, const float *panel, const float *a, int64_t a_token, int64_t a_step, int64_t depth,
                     float *out, int64_t out_token, bool first, bool fetches, const char *ahead) {
    vf sums[F32_TOKENS][2] = {0};
    for (; depth > 0; depth -= STEP, a += a_step) {
        if (fetches) __builtin_prefetch(ahead, 0, 2), ahead += CACHE_LINE;
        UNROLL for (int k = 0; k < STEP; k++, panel += PANEL) {
            vf left = *(const vf *)panel, right = *(const vf *)(panel + LANES);
            UNROLL for (int t = 0; t < tokens; t++) {
                vf x = splat(a[t * a_token + k]);
                MULTIPLY_ADD(sums[t][0], x, left);
                MULTIPLY_ADD(sums[t][1], x, right);
            }
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        vf *row = (vf *)(out + t * out_token);
        UNROLL for (int v = 0; v < 2; v++) row[v] = first ? sums[t][v] : row[v] + sums[t][v];
    }
}

INLINE void f32_tile(const float *panel, const float *a, int64_t a_token, int64_t a_step, int64_t depth,
                     float *out, int64_t out_token, bool first) {
    f32_rows(F32_TOKENS, panel, a, a_token, a_step, depth, out, out_token, first, false, NULL);
}
