/* The panel layout, and one small decoder for each block format.
 *
 * A panel holds PANEL rows in exactly the bytes that ggml would use. For each block it has the
 * block's 4-byte words, each repeated across the rows, and then the rows' odd F16 field if the
 * format has one. So a decoder is the format's scalar formula, applied to vectors of words. */
#pragma once

#include "simd.h"

typedef struct { int elements, bytes, half_at; /* offset of the odd F16, or -1 */ } format;

INLINE format format_of(int type) {
    switch (type) {
    case F32: return (format){GROUP, 128, -1};
    case Q4_0: return (format){GROUP, 18, 0};
    case Q4_1: return (format){GROUP, 20, -1};
    case Q5_0: return (format){GROUP, 22, 0};
    case Q5_1: return (format){GROUP, 24, -1};
    case Q8_0: return (format){GROUP, 34, 0};
    case Q2_K: return (format){256, 84, -1};
    case Q3_K: return (format){256, 110, 108};
    case Q4_K: return (format){256, 144, -1};
    case Q5_K: return (format){256, 176, -1};
    case Q6_K: return (format){256, 210, 208};
    default: return (format){GROUP, 64, -1}; /* F16 and BF16 */
    }
}

INLINE bool has_decoder(int type) { return type <= Q6_K || type == BF16; }

INLINE int64_t panel_bytes(int type, int64_t depth) {
    format f = format_of(type);
    return ceil_div(depth, f.elements) * f.bytes * PANEL;
}

/* Calls `call(TYPE)` with a constant, so that each format gets its own straight-line code. */
#define FOR_QUANTIZED(type, call)                                                                 \
    switch (type) {                                                                               \
    case Q4_0: call(Q4_0); break; case Q4_1: call(Q4_1); break; case Q5_0: call(Q5_0); break;     \
    case Q5_1: call(Q5_1); break; case Q8_0: call(Q8_0); break; case Q2_K: call(Q2_K); break;     \
    case Q3_K: call(Q3_K); break; case Q4_K: call(Q4_K); break; case Q5_K: call(Q5_K); break;     \
    case Q6_K: call(Q6_K); break;                                                                 \
    }

/* 32 elements of LANES rows: element i is byte i % 4 of q[i / 4], times scale[i / 16], plus min[i / 16]. */
typedef struct { vu q[8]; vf scale[2], min[2]; } group;

#define WORD(i) (words[2 * (i)])
#define BYTE(first_word, i) (WORD((first_word) + (i) / 4) >> 8 * ((i) % 4) & 0xff)
#define BITS(word, shift, mask) ((word) >> (shift) & (mask) * 0x01010101u)

/* Decodes group `index` of a panel, for its left (0) or right (1) LANES rows. */
INLINE group decode(int type, const uint8_t *panel, unsigned index, int side) {
    const format f = format_of(type);
    const unsigned per_block = f.elements / GROUP, s = index % per_block;
    const uint8_t *block = panel + (size_t)(index / per_block) * f.bytes * PANEL;
    const vu *words = (const vu *)block + side;
    const vu scales = f.half_at >= 0 ? __builtin_convertvector(((const vh *)(block + f.bytes / 4 * 4 * PANEL))[side], vu)
                                     : WORD(type == Q2_K ? 20 : 0);
    const vf d = half_to_float(scales), m = half_to_float(scales >> 16);
    group g;

    switch (type) {
    case Q8_0:
        UNROLL for (int j = 0; j < 8; j++) g.q[j] = WORD(j) ^ 0x80808080;
        g.scale[0] = d, g.min[0] = d * -128.0f;
        break;
    case Q4_0: case Q4_1: case Q5_0: case Q5_1: {
        const bool has_min = f.half_at < 0, five_bits = type == Q5_0 || type == Q5_1;
        UNROLL for (int j = 0; j < 8; j++) {
            g.q[j] = BITS(WORD(has_min + five_bits + j % 4), j / 4 * 4, 15);
            /* The product moves bit i of a nibble to bit 4 of byte i. */
            if (five_bits) g.q[j] |= (WORD(has_min) >> 4 * j & 15) * 0x02040810 & 0x10101010;
        }
        g.scale[0] = d, g.min[0] = has_min ? m : d * (five_bits ? -16.0f : -8.0f);
        break;
    }
    case Q4_K: case Q5_K: {
        UNROLL for (int j = 0; j < 8; j++) {
            g.q[j] = BITS(WORD((type == Q5_K ? 12 : 4) + s / 2 * 8 + j), s % 2 * 4, 15);
            if (type == Q5_K) g.q[j] |= BITS(WORD(4 + j), s, 1) << 4;
        }
        vu a = BYTE(1, s % 4), b = BYTE(2, s % 4), c = BYTE(3, s % 4);
        g.scale[0] = d * to_float((vi)(s < 4 ? a & 63 : (c & 15) | a >> 6 << 4));
        g.min[0] = -m * to_float((vi)(s < 4 ? b & 63 : c >> 4 | b >> 6 << 4));
        break;
    }
    case Q6_K:
        UNROLL for (int j = 0; j < 8; j++)
            g.q[j] = BITS(WORD(s / 4 * 16 + s % 2 * 8 + j), s / 2 % 2 * 4, 15) |
                     BITS(WORD(32 + s / 4 * 8 + j), s % 4 * 2, 3) << 4;
        UNROLL for (unsigned h = 0; h < 2; h++) {
            g.scale[h] = d * to_float((vi)(BYTE(48, 2 * s + h) << 24) >> 24);
            g.min[h] = g.scale[h] * -32.0f;
        }
        return g;
    case Q3_K:
        /* Shifted to centre on 32 like Q6_K, so that both use one tile. */
        UNROLL for (int j = 0; j < 8; j++)
            g.q[j] = (BITS(WORD(8 + s / 4 * 8 + j), s % 4 * 2, 3) | BITS(WORD(j), s, 1) << 2) + 28 * 0x01010101u;
        UNROLL for (unsigned h = 0; h < 2; h++) {
            const unsigned i = 2 * s + h;
            vu scale = (BYTE(24, i % 8) >> i / 8 * 4 & 15) | (BYTE(26, i % 4) >> i / 4 * 2 & 3) << 4;
            g.scale[h] = d * to_float((vi)scale - 32);
            g.min[h] = g.scale[h] * -32.0f;
        }
        return g;
    default: /* Q2_K */
        UNROLL for (int j = 0; j < 8; j++) g.q[j] = BITS(WORD(4 + s / 4 * 8 + j), s % 4 * 2, 3);
        UNROLL for (unsigned h = 0; h < 2; h++) {
            g.scale[h] = d * to_float((vi)(BYTE(0, 2 * s + h) & 15));
            g.min[h] = -m * to_float((vi)(BYTE(0, 2 * s + h) >> 4));
        }
        return g;
    }
    g.scale[1] = g.scale[0], g.min[1] = g.min[0];
    return g;
}

/* Element 4 * j + byte of a group. The middle bytes are masked where they lie, which saves a shift. */
INLINE vf element(const group *g, int j, int byte) {
    const vu q = byte == 3 ? g->q[j] >> 24 : g->q[j] & 0xffu << 8 * byte;
    const float unshift = byte == 1 ? 0x1p-8f : byte == 2 ? 0x1p-16f : 1.0f;
    return to_float((vi)q) * (g->scale[j / 4] * unshift) + g->min[j / 4];
}
