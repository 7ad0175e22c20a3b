// One small decoder for each of ggml's block formats.

// Of 256 elements.
__device__ constexpr int bytes_of(int type) {
    return type == Q8_0 ? 272 : type == Q4_0 || type == Q4_K ? 144 : type == Q4_1 ? 160 : type == Q5_1 ? 192
         : type == Q2_K ? 84 : type == Q3_K ? 110 : type == Q6_K ? 210 : 176;
}

// `mask` bits from `shift` on, of two pairs of bytes that are `gap` apart. Most blocks are aligned to two bytes only.
template <int gap, bool aligned = false> INLINE u32 bits4(const u8 *at, int shift, u32 mask) {
    const u32 raw = aligned && gap == 2 ? *(const u32 *)at : __byte_perm(*(const u16 *)at, *(const u16 *)(at + gap), 0x5410);
    return raw >> shift & mask * 0x01010101;
}

// Each byte of q stands for byte * scale + min.
struct codes { u32 q; float scale, min; };

// Of the 256 elements at `b`: the pair at 16 * sixteenth + within, and the pair `gap` later.
template <int gap> INLINE codes decode4(const u8 *b, int type, u32 sixteenth, u32 within) {
    const u32 s = sixteenth / 2, at = sixteenth % 2 * 16 + within;
    codes c;
    if (type == Q8_0) {
        b += s * 34;
        c.q = bits4<gap>(b + 2 + at, 0, 255) ^ 0x80808080;
        c.scale = half_at(b), c.min = -128 * c.scale;
    } else if (type < Q8_0) {
        const int has_min = type == Q4_1 || type == Q5_1, five_bits = type >= Q5_0, head = 2 + 2 * has_min + 4 * five_bits;
        b += s * (head + 16);
        c.q = bits4<gap>(b + head + within, sixteenth % 2 * 4, 15);
        if (five_bits) {
            // The product moves bit i of a nibble to bit 4 of byte i.
            const u32 high = ((const u16 *)(b + head - 4))[sixteenth % 2] >> within;
            c.q |= ((high & 3) | (high >> gap & 3) << 2) * 0x02040810 & 0x10101010;
        }
        c.scale = half_at(b), c.min = has_min ? half_at(b + 2) : c.scale * (five_bits ? -16 : -8);
    } else if (type == Q4_K || type == Q5_K) {
        const uint4 head = *(const uint4 *)b;
        c.q = bits4<gap, true>(b + (type == Q4_K ? 16 : 48) + s / 2 * 32 + at, s % 2 * 4, 15);
        if (type == Q5_K) c.q |= bits4<gap, true>(b + 16 + at, s, 1) << 4;
        const u32 scales = s < 4 ? head.y & 0x3f3f3f3f : (head.w & 0x0f0f0f0f) | (head.y >> 2 & 0x30303030);
        const u32 mins = s < 4 ? head.z & 0x3f3f3f3f : (head.w >> 4 & 0x0f0f0f0f) | (head.z >> 2 & 0x30303030);
        const u16 d = head.x, m = head.x >> 16;
        c.scale = half_at(&d) * (scales >> s % 4 * 8 & 255), c.min = -half_at(&m) * (mins >> s % 4 * 8 & 255);
    } else if (type == Q6_K) {
        c.q = bits4<gap>(b + s / 4 * 64 + s % 2 * 32 + at, s / 2 % 2 * 4, 15) | bits4<gap>(b + 128 + s / 4 * 32 + at, s % 4 * 2, 3) << 4;
        c.scale = half_at(b + 208) * (signed char)b[192 + sixteenth], c.min = -32 * c.scale;
    } else if (type == Q3_K) {
        c.q = bits4<gap>(b + 32 + s / 4 * 32 + at, s % 4 * 2, 3) | bits4<gap>(b + at, s, 1) << 2;
        const int code = (b[96 + sixteenth % 8] >> sixteenth / 8 * 4 & 15) | (b[104 + sixteenth % 4] >> sixteenth / 4 * 2 & 3) << 4;
        c.scale = half_at(b + 108) * (code - 32), c.min = -4 * c.scale;
    } else {  // Q2_K
        c.q = bits4<gap>(b + 16 + s / 4 * 32 + at, s % 4 * 2, 3);
        c.scale = half_at(b + 80) * (b[sixteenth] & 15), c.min = -half_at(b + 82) * (b[sixteenth] >> 4);
    }
    return c;
}

// Eight elements from i on, of a tensor in any of those types.
template <int type> INLINE void decode8(const u8 *data, i64 i, i64 count, float x[8]) {
    if constexpr (type == F32 || type == F16 || type == BF16) return load_some<type>(data, i, count, x);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const codes c = decode4<2>(data + (i >> 8) * bytes_of(type), type, (u32)i / 16 % 16, (u32)i % 16 + 4 * half);
        // A byte placed under the exponent of 2^23 becomes a float without the slow conversion unit.
#pragma unroll
        for (int j = 0; j < 4; j++)
            x[4 * half + j] = (__uint_as_float(__byte_perm(c.q, 0x4b000000, 0x7440 + j)) - 8388608.0f) * c.scale + c.min;
    }
}
