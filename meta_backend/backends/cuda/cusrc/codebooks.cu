// Decoders for ggml's IQ formats, whose codes are positions in a table. CODEBOOK lists that of the format FROM.

enum { IQ2_XXS = 16, IQ2_XS, IQ3_XXS, IQ1_S, IQ4_NL, IQ3_S, IQ2_S, IQ4_XS, IQ1_M = 29 };

__device__ const __align__(16) signed char codebook[] = {CODEBOOK};

INLINE u32 u16_at(const u8 *at) { return *(const u16 *)at; }
INLINE u32 u32_at(const u8 *at) { return u16_at(at) | u16_at(at + 2) << 16; }

// Seven signs are stored. The eighth makes the number of negative ones even.
INLINE u32 with_parity(u32 signs) { return signs | (__popc(signs) & 1) << 7; }

// A signed byte of `bytes`. Placed under the exponent of 2^23, it becomes a float without the slow conversion unit.
INLINE float number(u32 bytes, int which) {
    return __uint_as_float(__byte_perm(bytes ^ 0x80808080, 0x4b000000, 0x7440 + which)) - 8388736.0f;
}

// An entry of N numbers, shifted and scaled. Those whose bits are set in `signs` are negated.
template <int N> INLINE void entry(u32 index, float scale, u32 signs, float shift, float *x) {
    const auto words = ((const vector<u32, N / 4> *)codebook)[index];
    EACH(j, N) x[j] = (number(words.at[j / 4], j % 4) + shift) * (signs >> j & 1 ? -scale : scale);
}

// The numbers that the low nibbles of four bytes pick from a table of 16, which stays in registers.
INLINE u32 look_up(u32 bytes) {
    const u32 *table = (const u32 *)codebook, nibbles = bytes & 0x0f0f0f0f;
    const u32 codes = __byte_perm(nibbles | nibbles >> 4, 0, 0x4420), within = codes & 0x7777;
    const u32 low = __byte_perm(table[0], table[1], within), high = __byte_perm(table[2], table[3], within);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// Eight elements from i on. They are group g of 32 in a block of 256, and group l of 4 in its sub-block s.
template <int type> INLINE void decode8(const u8 *data, i64 i, i64 count, float x[8]) {
    const u32 g = (u32)i / 8 % 32, s = g / 4, l = g % 4;
    const u8 *b = data + (type == IQ4_NL ? i >> 5 : i >> 8) * BLOCK_BYTES;
    if (type == IQ4_NL || type == IQ4_XS) {
        const u8 *codes = b + (type == IQ4_NL ? 2 : 8 + 16 * s) + l % 2 * 8;
        float scale = half_at(b);
        if (type == IQ4_XS) scale *= (int)((b[4 + s / 2] >> s % 2 * 4 & 15) | (u16_at(b + 2) >> 2 * s & 3) << 4) - 32;
        EACH(h, 2) {
            const u32 numbers = look_up(u32_at(codes + 4 * h) >> l / 2 * 4);
            EACH(j, 4) x[4 * h + j] = scale * number(numbers, j);
        }
    } else if (type == IQ2_XXS) {
        const u32 rest = u32_at(b + 6 + 8 * s);
        entry<8>(b[2 + 8 * s + l], half_at(b) * (0.5f + (rest >> 28)) / 4, with_parity(rest >> 7 * l & 127), 0, x);
    } else if (type == IQ2_XS) {
        const u32 code = u16_at(b + 2 + 2 * g);
        entry<8>(code & 511, half_at(b) * (0.5f + (b[66 + s] >> l / 2 * 4 & 15)) / 4, with_parity(code >> 9), 0, x);
    } else if (type == IQ2_S) {
        const u32 index = b[2 + g] | (b[66 + s] >> 2 * l & 3) << 8;
        entry<8>(index, half_at(b) * (0.5f + (b[74 + s] >> l / 2 * 4 & 15)) / 4, b[34 + g], 0, x);
    } else if (type == IQ3_XXS) {
        const u32 rest = u32_at(b + 66 + 4 * s), signs = with_parity(rest >> 7 * l & 127);
        EACH(h, 2) entry<4>(b[2 + 2 * g + h], half_at(b) * (0.5f + (rest >> 28)) / 2, signs >> 4 * h, 0, x + 4 * h);
    } else if (type == IQ3_S) {
        const float scale = half_at(b) * (1 + 2 * (b[106 + s / 2] >> s % 2 * 4 & 15));
        EACH(h, 2) entry<4>(b[2 + 2 * g + h] | (b[66 + s] >> (2 * l + h) & 1) << 8, scale, b[74 + g] >> 4 * h, 0, x + 4 * h);
    } else if (type == IQ1_S) {
        const u32 rest = u16_at(b + 34 + 2 * s);
        entry<8>(b[2 + g] | (rest >> 3 * l & 7) << 8, half_at(b) * (1 + 2 * (rest >> 12 & 7)), 0, rest >> 15 ? -0.125f : 0.125f, x);
    } else {  // IQ1_M keeps the block's scale in the top four bits of four words.
        u32 bits = 0;
        EACH(word, 4) bits |= u16_at(b + 48 + 2 * word) >> 12 << 4 * word;
        const u32 high = b[32 + g / 2] >> g % 2 * 4, own = u16_at(b + 48 + s / 2 * 2) >> (s % 2 * 6 + l / 2 * 3) & 7;
        entry<8>(b[g] | (high & 7) << 8, from_f16(bits) * (1 + 2 * own), 0, high & 8 ? -0.125f : 0.125f, x);
    }
}
