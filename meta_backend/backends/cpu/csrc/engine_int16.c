/* Q8_0 on AVX2, whose byte products saturate with 8-bit weights. Both sides are widened to 16 bits,
 * which takes no more instructions than moving signs about, and rounds the activations far less. */
#include "formats.h"
#include "quantize.h"

#define TOKENS 5

typedef struct { int16_t q[TOKENS][GROUP]; float scale[TOKENS]; } activation_group;
typedef struct { vu q[GROUP / 2][2]; vf scale[2]; } weight_group;

static bool supports(int type) { return type == Q8_0; }

static void pack(const float *x, int64_t stride, int tokens, int depth, void *packed) {
    activation_group *out = packed;
    if (tokens < TOKENS) memset(out, 0, depth / GROUP * sizeof *out);
    for (int k = 0; k < depth; k += GROUP, out++)
        for (int t = 0; t < tokens; t++) {
            __m256i q[4];
            out->scale[t] = quantize_group(x + t * stride + k, 32767, q, 4);
            UNROLL for (int h = 0; h < 2; h++)
                _mm256_storeu_si256((__m256i *)out->q[t] + h,
                                    _mm256_permute4x64_epi64(_mm256_packs_epi32(q[2 * h], q[2 * h + 1]), 0xd8));
        }
}

static const void *unpack(int type __attribute__((unused)), const uint8_t *chunk, int groups, void *scratch) {
    weight_group *out = scratch;
    for (int index = 0; index < groups; index++)
        UNROLL for (int side = 0; side < 2; side++) {
            const group g = decode(Q8_0, chunk, index, side);
            UNROLL for (int j = 0; j < GROUP / 2; j++) {
                const vu pair = g.q[j / 2] >> j % 2 * 16, widened = (pair & 0xff) | (pair & 0xff00) << 8;
                out[index].q[j][side] = (vu)_mm256_sub_epi16((__m256i)widened, _mm256_set1_epi16(128));
            }
            out[index].scale[side] = g.scale[0];
        }
    return out;
}

static void tile(int type __attribute__((unused)), const void *weights, const void *activations, int groups,
                 float *out, bool first) {
    const weight_group *w = weights;
    const activation_group *a = activations;
    volatile vf *sums = (vf *)out;
    if (first) UNROLL for (int i = 0; i < 2 * TOKENS; i++) sums[i] = (vf){0};
    for (; groups; groups--, w++, a++) {
        vi dots[TOKENS][2] = {0};
        UNROLL for (int j = 0; j < GROUP / 2; j++) {
            vu left = w->q[j][0], right = w->q[j][1];
            KEEP_IN_REGISTER(left);
            KEEP_IN_REGISTER(right);
            UNROLL for (int t = 0; t < TOKENS; t++) {
                const __m256i x = (__m256i)splat_word(&a->q[t][2 * j]);
                dots[t][0] += (vi)_mm256_madd_epi16((__m256i)left, x);
                dots[t][1] += (vi)_mm256_madd_epi16((__m256i)right, x);
                KEEP_IN_REGISTER(dots[t][0]);
                KEEP_IN_REGISTER(dots[t][1]);
            }
        }
        UNROLL for (int t = 0; t < TOKENS; t++)
            UNROLL for (int side = 0; side < 2; side++)
                sums[2 * t + side] += to_float(dots[t][side]) * (w->scale[side] * a->scale[t]);
    }
}

engine engine_int16 = {
    .tile_tokens = TOKENS, .block_tokens = 280, .block_panels = 8, .chunk = 512,
    .token_bytes = sizeof(activation_group) / TOKENS, .supports = supports, .pack = pack, .unpack = unpack, .tile = tile,
};
