/* F32 arithmetic on every weight type. Weights are decoded one cache-sized piece at a time. */
#include "formats.h"

static bool supports(int type __attribute__((unused))) { return true; }

/* Layout: [step][token][STEP]. Short runs of each token need no transposing, and keep the tile's offsets constant. */
static void pack(const float *x, int64_t stride, int tokens, int depth, void *packed) {
    float *out = packed;
    if (tokens < F32_TOKENS || depth % GROUP) memset(out, 0, round_up(depth, GROUP) * F32_TOKENS * sizeof(float));
    for (int t = 0; t < tokens; t++) {
        int k = 0;
        for (; k + STEP <= depth; k += STEP) memcpy(out + k * F32_TOKENS + t * STEP, x + t * stride + k, STEP * sizeof(float));
        if (k < depth) memcpy(out + k * F32_TOKENS + t * STEP, x + t * stride + k, (depth - k) * sizeof(float));
    }
}

INLINE void dequantize(int type, const uint8_t *chunk, int groups, vf *out) {
    for (int index = 0; index < groups; index++, out += 2 * GROUP)
        for (int side = 0; side < 2; side++) {
            const group g = decode(type, chunk, index, side);
            UNROLL for (int j = 0; j < 8; j++)
                UNROLL for (int byte = 0; byte < 4; byte++) out[2 * (4 * j + byte) + side] = element(&g, j, byte);
        }
}

static const void *unpack(int type, const uint8_t *chunk, int groups, void *scratch) {
    vf *out = scratch;
    if (type == F32) return chunk;
    if (type == F16 || type == BF16) {
        const vu *words = (const vu *)chunk;
        for (int pair = 0; pair < groups * GROUP / 2; pair++)
            UNROLL for (int side = 0; side < 2; side++) {
                const vu word = words[2 * pair + side];
                out[4 * pair + side] = type == F16 ? half_to_float(word) : (vf)(word << 16);
                out[4 * pair + 2 + side] = type == F16 ? half_to_float(word >> 16) : (vf)(word & 0xffff0000);
            }
    }
#define DEQUANTIZE(TYPE) dequantize(TYPE, chunk, groups, out)
    FOR_QUANTIZED(type, DEQUANTIZE)
    return out;
}

_Static_assert(FETCHED_LINES == GROUP / STEP, "the tile fetches one line in each step");

static void tile(const void *weights, const void *activations, int tokens, int groups, float *sums, bool first, const void *ahead) {
#define ROWS(count) f32_rows(count, weights, activations, STEP, STEP * F32_TOKENS, groups * GROUP, sums, PANEL, first, true, ahead)
    if (tokens <= F32_TOKENS / 2) ROWS(F32_TOKENS / 2);
    else ROWS(F32_TOKENS);
}

engine engine_f32 = {
    .tile_tokens = F32_TOKENS, .block_tokens = 288, .block_panels = 16, .chunk = 256, .token_bytes = 4 * GROUP,
    .supports = supports, .pack = pack, .unpack = unpack, .fetching_tile = tile,
};
