/* BF16 products with F32 sums, through AVX-512 BF16 or AMX. BF16 has F32's range, so nothing overflows.
 *
 * A panel of BF16 weights is already in the pairwise layout that both want. Quantized weights are
 * decoded to it.
 *
 * F16 weights would lose three bits, so the split engine takes two products, a1 w1 + a2 w2. Here w1 is w
 * rounded, and w2 = w1 + (w - w1) / SHARE. a1 is all but SHARE of an activation, rounded, and a2 is the
 * rest. So a2 restores both roundings at once, and the error is half that of rounding a to F16. */
#include "formats.h"

#define DOT_TOKENS 12
#define AMX_TOKENS 32
#define GROUP_VECTORS GROUP /* 16 pairs, for two sides */
#define SHARE 0x1p-5f

static bool supports(int type) { return type != F32 && type != F16; }
static bool supports_split(int type) { return type == F16; }

INLINE vf rounded(vf x) { return (vf)(((vu)x + 0x8000) & 0xffff0000); }

/* Layout: [group][term][token][32]. */
INLINE void pack_as(int tile_tokens, int terms, const float *x, int64_t stride, int tokens, int depth, vu *out) {
    if (tokens < tile_tokens) memset(out, 0, ceil_div(depth, GROUP) * terms * tile_tokens * sizeof *out);
    for (int t = 0; t < tokens; t++)
        for (int k = 0; k < depth; k += GROUP) {
            vf low = load_some(x + t * stride + k, depth - k), high = load_some(x + t * stride + k + LANES, depth - k - LANES);
            vu *slot = out + k / GROUP * terms * tile_tokens + t;
            if (terms == 2) {
                const vf most_low = rounded(low * (1 - SHARE)), most_high = rounded(high * (1 - SHARE));
                slot[tile_tokens] = (vu)_mm512_cvtne2ps_pbh(high - most_high, low - most_low);
                low = most_low, high = most_high;
            }
            *slot = (vu)_mm512_cvtne2ps_pbh(high, low);
        }
}

#define PACK(name, tile_tokens, terms)                                                  \
    static void name(const float *x, int64_t stride, int tokens, int depth, void *out) { \
        pack_as(tile_tokens, terms, x, stride, tokens, depth, out);                     \
    }
PACK(pack_dot, DOT_TOKENS, 1)
PACK(pack_amx, AMX_TOKENS, 1)
PACK(pack_split, AMX_TOKENS, 2)

/* The upper halves of two floats, as one word. */
INLINE vu pair_of(vu even, vu odd) { return even >> 16 | (odd & 0xffff0000); }

/* Rounding up a NaN whose payload is all ones would carry it over to zero. */
INLINE vf plain_nan(vf x) { return choose(x != x, splat(__builtin_nanf("")), x); }

INLINE void dequantize(int type, const uint8_t *chunk, int groups, vu *out) {
    const uint32_t half_unit = 0x8000;
    for (int index = 0; index < groups; index++, out += GROUP_VECTORS)
        for (int side = 0; side < 2; side++) {
            group g = decode(type, chunk, index, side);
            UNROLL for (int h = 0; h < 2; h++) g.scale[h] = plain_nan(g.scale[h]), g.min[h] = plain_nan(g.min[h]);
            UNROLL for (int pair = 0; pair < GROUP / 2; pair++)
                out[2 * pair + side] = pair_of((vu)element(&g, pair / 2, pair % 2 * 2) + half_unit,
                                               (vu)element(&g, pair / 2, pair % 2 * 2 + 1) + half_unit);
        }
}

static const void *unpack(int type, const uint8_t *chunk, int groups, void *out) {
    if (type == BF16) return chunk;
#define DEQUANTIZE(TYPE) dequantize(TYPE, chunk, groups, out)
    FOR_QUANTIZED(type, DEQUANTIZE)
    return out;
}

static const void *unpack_split(int type __attribute__((unused)), const uint8_t *chunk, int groups, void *scratch) {
    const __m256i *halves = (const __m256i *)chunk;
    for (vu *out = scratch; groups; groups--, out += 2 * GROUP_VECTORS)
        for (int i = 0; i < GROUP_VECTORS; i++, halves += 2) {
            const vf low = _mm512_cvtph_ps(_mm256_loadu_si256(halves)), high = _mm512_cvtph_ps(_mm256_loadu_si256(halves + 1));
            const vf near_low = rounded(low), near_high = rounded(high);
            out[i] = (vu)_mm512_cvtne2ps_pbh(near_high, near_low);
            out[GROUP_VECTORS + i] = (vu)_mm512_cvtne2ps_pbh(near_high + (high - near_high) / SHARE, near_low + (low - near_low) / SHARE);
        }
    return scratch;
}

static void tile_dot(int type __attribute__((unused)), const void *weights, const void *activations, int groups,
                     float *out, bool first) {
    const vu *w = weights;
    const int32_t *a = activations;
    vf sums[2 * DOT_TOKENS];
    UNROLL for (int i = 0; i < 2 * DOT_TOKENS; i++) sums[i] = first ? (vf){0} : ((vf *)out)[i];
    for (; groups; groups--, a += DOT_TOKENS * GROUP / 2)
        for (int pair = 0; pair < GROUP / 2; pair++, w += 2)
            UNROLL for (int t = 0; t < DOT_TOKENS; t++) {
                const __m512bh x = (__m512bh)_mm512_set1_epi32(a[t * GROUP / 2 + pair]);
                sums[2 * t] = _mm512_dpbf16_ps(sums[2 * t], (__m512bh)w[0], x);
                sums[2 * t + 1] = _mm512_dpbf16_ps(sums[2 * t + 1], (__m512bh)w[1], x);
            }
    UNROLL for (int i = 0; i < 2 * DOT_TOKENS; i++) ((vf *)out)[i] = sums[i];
}

engine engine_bf16 = {
    .tile_tokens = DOT_TOKENS, .block_tokens = 528, .block_panels = 8, .chunk = 256, .token_bytes = 2 * GROUP,
    .supports = supports, .pack = pack_dot, .unpack = unpack, .tile = tile_dot,
};

typedef struct { uint8_t palette, start_row, reserved[14]; uint16_t row_bytes[16]; uint8_t rows[16]; } tile_config;

/* ggml's own AMX kernels configure a thread only once, and crash unless they find that again. */
static _Thread_local tile_config previous_config;

/* Tile registers 0-3 hold 32 tokens by 32 rows of sums, 4-5 the activations, 6-7 the weights. */
static void amx_begin(void) {
    static const tile_config ours = {
        .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("sttilecfg %0; ldtilecfg %1" : "=m"(previous_config) : "m"(ours));
}

static void amx_end(void) { __asm__ volatile("ldtilecfg %0" : : "m"(previous_config)); }

INLINE void amx_product(const vu *w, const vu *a) {
    _tile_stream_loadd(4, a, 64);
    _tile_loadd(6, w, 128);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, w + 1, 128);
    _tile_dpbf16ps(1, 4, 7);
    _tile_stream_loadd(5, a + 16, 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}

static void tile_amx(int type, const void *weights, const void *activations, int groups, float *sums, bool first) {
    const vu *w = weights, *a = activations;
    float *lower = sums + 16 * PANEL;
    if (first) {
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    } else {
        _tile_stream_loadd(0, sums, 128); _tile_stream_loadd(1, sums + LANES, 128);
        _tile_stream_loadd(2, lower, 128); _tile_stream_loadd(3, lower + LANES, 128);
    }
    for (int steps = type == F16 ? 2 * groups : groups; steps; steps--, w += GROUP_VECTORS, a += AMX_TOKENS) amx_product(w, a);
    _tile_stored(0, sums, 128); _tile_stored(1, sums + LANES, 128);
    _tile_stored(2, lower, 128); _tile_stored(3, lower + LANES, 128);
}

engine engine_amx = {
    .tile_tokens = AMX_TOKENS, .block_tokens = 512, .block_panels = 8, .chunk = 512, .token_bytes = 2 * GROUP, .reads_ahead = true,
    .supports = supports, .pack = pack_amx, .unpack = unpack, .tile = tile_amx, .begin = amx_begin, .end = amx_end,
};

engine engine_amx_split = {
    .tile_tokens = AMX_TOKENS, .block_tokens = 512, .block_panels = 8, .chunk = 256, .token_bytes = 4 * GROUP,
    .supports = supports_split, .pack = pack_split, .unpack = unpack_split, .tile = tile_amx,
    .begin = amx_begin, .end = amx_end,
};
