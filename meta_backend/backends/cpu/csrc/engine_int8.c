/* Quantized weights times 8-bit activations, on AVX2 and on AVX-512 VNNI. Scales and sums are F32.
 *
 * AVX2 adds products up in 16 bits. For 4-bit weights a whole group fits. Wider ones fit once they
 * are centred on zero, and as the additions wrap, it is enough to start each sum at minus the centre
 * times the activations' sum.
 *
 * Q3_K and Q6_K have a scale for each half of a group. Their activations get one too, which costs the tile
 * nothing and halves the reach of an outlier. As they are packed differently, they are an engine of their own. */
#include "formats.h"
#include "quantize.h"

#if LANES == 16
#define VNNI 1
#define TOKENS 6
#else
#define VNNI 0
#define TOKENS 4
#endif

typedef struct {
    int8_t q[TOKENS][GROUP];
    float scale[TOKENS], extra[TOKENS]; /* extra: the sum, or with HALVES the second half's scale */
    int32_t start16[TOKENS], start32[2][TOKENS]; /* for weights centred on 16; on 32, by halves */
} activation_group;

typedef struct {
    vu q[8][2];
    vf scale[2], extra[2]; /* extra: the min, or with HALVES the second half's scale */
} weight_group;

enum mode { PLAIN, CENTRED, HALVES };

INLINE enum mode mode_of(int type) {
    if (type == Q6_K || type == Q3_K) return HALVES;
    return !VNNI && (type == Q5_0 || type == Q5_1 || type == Q5_K) ? CENTRED : PLAIN;
}

static bool supports(int type) {
    return type != F32 && type != F16 && type != BF16 && type != Q2_K && (VNNI || type != Q8_0) && mode_of(type) != HALVES;
}

static bool supports_halves(int type) { return mode_of(type) == HALVES; }

/* `sums` holds the sums of a step's four byte positions. AVX2 keeps two 16-bit sums in a word. */
INLINE int32_t start_word(__m128i sums, int centre) {
    const uint32_t low = -centre * (_mm_extract_epi32(sums, 0) + _mm_extract_epi32(sums, 1));
    const uint32_t high = -centre * (_mm_extract_epi32(sums, 2) + _mm_extract_epi32(sums, 3));
    return VNNI ? low + high : (low & 0xffff) | high << 16;
}

INLINE void pack_as(bool by_halves, const float *x, int64_t stride, int tokens, int depth, void *packed) {
    activation_group *out = packed;
    if (tokens < TOKENS) memset(out, 0, depth / GROUP * sizeof *out);
    for (int k = 0; k < depth; k += GROUP, out++)
        for (int t = 0; t < tokens; t++) {
            __m256i q[4];
            out->scale[t] = quantize_group(x + t * stride + k, 127, q, by_halves ? 2 : 4);
            if (by_halves) out->extra[t] = quantize_group(x + t * stride + k + GROUP / 2, 127, q + 2, 2);
            __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
            bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            _mm256_storeu_si256((__m256i *)out->q[t], bytes);

            __m128i halves[2];
            UNROLL for (int h = 0; h < 2; h++) {
                const __m256i both = _mm256_add_epi32(q[2 * h], q[2 * h + 1]);
                halves[h] = _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
                if (by_halves) out->start32[h][t] = start_word(halves[h], 32);
            }
            if (by_halves) continue;
            __m128i whole = _mm_add_epi32(halves[0], halves[1]);
            out->start16[t] = start_word(whole, 16);
            whole = _mm_add_epi32(whole, _mm_shuffle_epi32(whole, 0x4e));
            whole = _mm_add_epi32(whole, _mm_shuffle_epi32(whole, 0xb1));
            out->extra[t] = out->scale[t] * _mm_cvtsi128_si32(whole);
        }
}

static void pack(const float *x, int64_t stride, int tokens, int depth, void *packed) {
    pack_as(false, x, stride, tokens, depth, packed);
}

static void pack_halves(const float *x, int64_t stride, int tokens, int depth, void *packed) {
    pack_as(true, x, stride, tokens, depth, packed);
}

INLINE void unpack_as(int type, const uint8_t *chunk, int groups, weight_group *out) {
    for (int index = 0; index < groups; index++, out++)
        UNROLL for (int side = 0; side < 2; side++) {
            const group g = decode(type, chunk, index, side);
            const enum mode mode = mode_of(type);
            UNROLL for (int j = 0; j < 8; j++) out->q[j][side] = g.q[j];
            out->scale[side] = g.scale[0];
            out->extra[side] = mode == HALVES ? g.scale[1] : mode == CENTRED ? g.min[0] + g.scale[0] * 16.0f : g.min[0];
        }
}

static const void *unpack(int type, const uint8_t *chunk, int groups, void *out) {
#define UNPACK(TYPE) unpack_as(TYPE, chunk, groups, out)
    FOR_QUANTIZED(type, UNPACK)
    return out;
}

INLINE vi dot_step(vi sum, vu weights, vi activations) {
#if VNNI
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
#else
    return (vi)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations));
#endif
}

INLINE vf dot_value(vi sum) {
#if VNNI
    return to_float(sum);
#else
    return to_float((vi)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)));
#endif
}

INLINE void tile_as(enum mode mode, const weight_group *w, const activation_group *a, int groups, vf *restrict out) {
    const int parts = mode == HALVES ? 2 : 1, steps = 8 / parts;
#if VNNI
    vf sums[2 * TOKENS];
    UNROLL for (int i = 0; i < 2 * TOKENS; i++) sums[i] = out[i];
#else
    volatile vf *sums = out; /* the 16 registers are all needed for the integer sums */
#endif
    for (; groups; groups--, w++, a++)
        UNROLL for (int part = 0; part < parts; part++) {
            vi dots[TOKENS][2];
            UNROLL for (int t = 0; t < TOKENS; t++)
                dots[t][0] = dots[t][1] =
                    mode == PLAIN ? (vi){0} : splat_word(mode == HALVES ? &a->start32[part][t] : &a->start16[t]);
            UNROLL for (int j = part * steps; j < (part + 1) * steps; j++) {
                vu left = w->q[j][0], right = w->q[j][1];
                KEEP_IN_REGISTER(left);
                KEEP_IN_REGISTER(right);
                UNROLL for (int t = 0; t < TOKENS; t++) {
                    const vi x = splat_word(&a->q[t][4 * j]);
                    dots[t][0] = dot_step(dots[t][0], left, x);
                    dots[t][1] = dot_step(dots[t][1], right, x);
                    KEEP_IN_REGISTER(dots[t][0]);
                    KEEP_IN_REGISTER(dots[t][1]);
                }
            }
            UNROLL for (int t = 0; t < TOKENS; t++)
                UNROLL for (int side = 0; side < 2; side++) {
                    vf sum = sums[2 * t + side];
                    if (mode != HALVES) sum += w->extra[side] * a->extra[t];
                    const vf scale = part ? w->extra[side] * a->extra[t] : w->scale[side] * a->scale[t];
                    sums[2 * t + side] = sum + dot_value(dots[t][side]) * scale;
                }
        }
#if VNNI
    UNROLL for (int i = 0; i < 2 * TOKENS; i++) out[i] = sums[i];
#endif
}

static void tile(int type, const void *weights, const void *activations, int groups, float *sums, bool first) {
    vf *out = (vf *)sums;
    if (first) UNROLL for (int i = 0; i < 2 * TOKENS; i++) ((volatile vf *)out)[i] = (vf){0};
    switch (mode_of(type)) {
    case PLAIN: tile_as(PLAIN, weights, activations, groups, out); break;
    case CENTRED: tile_as(CENTRED, weights, activations, groups, out); break;
    case HALVES: tile_as(HALVES, weights, activations, groups, out); break;
    }
}

#define SHARED                                                                                \
    .tile_tokens = TOKENS, .block_tokens = VNNI ? 528 : 288, .block_panels = 8, .chunk = 512, \
    .token_bytes = sizeof(activation_group) / TOKENS, .unpack = unpack, .tile = tile

engine engine_int8 = {SHARED, .supports = supports, .pack = pack};
engine engine_int8_halves = {SHARED, .supports = supports_halves, .pack = pack_halves};
