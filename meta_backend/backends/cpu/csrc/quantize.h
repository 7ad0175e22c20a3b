/* Rounds one group of activations to integers. Shared by the integer engines (x86 only). */
#pragma once

#include "simd.h"

/* Fills `vectors` of q, up to 4, with integers of at most `limit` in size, and returns their F32 scale. */
INLINE float quantize_group(const float *x, float limit, __m256i *q, int vectors) {
    __m256 values[4];
    __m256i bits = _mm256_setzero_si256();
    UNROLL for (int i = 0; i < vectors; i++) {
        values[i] = _mm256_loadu_ps(x + 8 * i);
        /* Compared as integers, NaN is the largest, so it reaches the scale and then the result. */
        bits = _mm256_max_epi32(bits, _mm256_and_si256(_mm256_castps_si256(values[i]), _mm256_set1_epi32(INT32_MAX)));
    }
    __m128i top = _mm_max_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0x4e));
    top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0xb1));
    const float largest = _mm_cvtss_f32(_mm_castsi128_ps(top));
    const __m256 inverse = _mm256_set1_ps(largest > 1e-33f ? limit / largest : 0.0f);
    UNROLL for (int i = 0; i < vectors; i++) q[i] = _mm256_cvtps_epi32(_mm256_mul_ps(values[i], inverse));
    return largest * (1.0f / limit);
}

/* Stops the compiler from regrouping a chain of additions, which makes it spill registers. */
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))

INLINE vi splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (vi){0};
}
