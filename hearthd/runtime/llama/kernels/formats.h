// ggml's quantized formats, as they lie in a GGUF file. Each is a struct that unpacks one block from each of
// LANES rows, and a row of the table in matmul.h.
#pragma once

#include "rows.h"

#if LANES > 4
namespace formats {

#if LANES == 16 || defined(__AVXVNNI__)
constexpr bool VNNI = true;
#else
constexpr bool VNNI = false;
#endif

// 32 weights from each row, as bytes. A weight is (byte - OFFSET) * scale - minimum.
struct Weights {
    Words bytes[8];
    Floats scale[2], minimum[2];
};

// What a format is, unless it says otherwise. It must give its BYTES, and LARGEST, which no unpacked byte exceeds.
struct Usual {
    static constexpr int SIZE = 32;  // Weights in a block.
    static constexpr int OFFSET = 0;
    static constexpr int PARTS = 1;  // With 2, each 16 weights have a scale and minimum of their own.
    static constexpr bool MINIMUM = false;
};

// Weights from -128 to 127. VNNI takes them with an offset. Without it their products would saturate, so they stay signed.
struct WholeBytes : Usual {
    static constexpr int LARGEST = 255, OFFSET = VNNI ? 128 : 0;
    static constexpr uint32_t BIAS = OFFSET * 0x01010101u;
};

// From each byte, `count` bits that start at bit `from`, moved to start at bit `to`.
INLINE Words bits(Words x, int from, int count, int to = 0) {
    return (from > to ? x >> (from - to) : x << (to - from)) & (((1u << count) - 1) << to) * 0x01010101u;
}
INLINE Floats byte_of(Words x, int which) { return to_floats((Ints)(x >> 8 * which & 0xFF)); }

// 16 bytes whose low nibbles are the first 16 weights, and whose high nibbles are the rest.
INLINE void nibbles(Rows rows, int offset, Words (&out)[8]) {
    Words packed[4];
    rows.read(offset, packed);
    for (int i = 0; i < 8; i++) out[i] = bits(packed[i % 4], i / 4 * 4, 4);
}
INLINE void look_up(Rows rows, int offset, __m128i table, Weights &w) {
    Words indexes[8];
    nibbles(rows, offset, indexes);
    for (int i = 0; i < 8; i++) w.bytes[i] = (Words)SIMD(shuffle_epi8)(repeated(table), (Raw)indexes[i]);
}
INLINE void read_32(Rows rows, int offset, Words *out) { rows.read(offset, out), rows.read(offset + 16, out + 4); }

struct Q8_0 : WholeBytes {  // A scale and 32 bytes.
    static constexpr int BYTES = 34;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words bytes[8];
        read_32(rows, 2, bytes);
        w->scale[0] = low_halves(rows.word(0));
        for (int i = 0; i < 8; i++) w->bytes[i] = bytes[i] ^ BIAS;
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a number to add, perhaps 32 fifth bits, and the nibbles.
template <int BITS, bool ADDS> struct Linear : Usual {
    static constexpr int BYTES = 2 + 2 * ADDS + 4 * BITS, LARGEST = (1 << BITS) - 1, OFFSET = ADDS ? 0 : 1 << (BITS - 1);
    static constexpr bool MINIMUM = ADDS;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words head[4], bytes[8];
        rows.read(0, head), nibbles(rows, BYTES - 16, bytes);
        w->scale[0] = low_halves(head[0]);
        if (ADDS) w->minimum[0] = -low_halves(head[0] >> 16);
        const Words fifths = BITS == 4 ? Words{} : ADDS ? head[1] : head[0] >> 16 | head[1] << 16;
        // The product spreads four bits over four bytes.
        for (int i = 0; i < 8; i++) w->bytes[i] = bytes[i] | ((fifths >> 4 * i & 15) * 0x02040810 & 0x10101010);
    }
};

struct IQ4_NL : WholeBytes {  // A scale, and nibbles that choose among 16 levels.
    static constexpr int BYTES = 18;
    static INLINE __m128i levels() {
        return _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113) ^ _mm_set1_epi32(BIAS);
    }
    static INLINE void unpack(Rows rows, Weights *w) { w->scale[0] = low_halves(rows.word(0)), look_up(rows, 2, levels(), *w); }
};

struct IQ4_XS : WholeBytes {  // A scale, the high bit pairs and low nibbles of 8 more, and IQ4_NL's nibbles.
    static constexpr int SIZE = 256, BYTES = 136;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words head[4];
        rows.read(0, head);
        const Floats scale = low_halves(head[0]);
        for (int g = 0; g < 8; g++) {
            w[g].scale[0] = to_floats((Ints)((head[1] >> 4 * g & 15) | (head[0] >> (12 + 2 * g) & 48)) - 32) * scale;
            look_up(rows, 8 + 16 * g, IQ4_NL::levels(), w[g]);
        }
    }
};

struct MXFP4 : Usual {  // An exponent, and 4-bit floats. Those are doubled to make them whole, so the scale is halved.
    static constexpr int BYTES = 17, LARGEST = 24, OFFSET = 12;
    static INLINE void unpack(Rows rows, Weights *w) {
        const Words exponent = rows.word(0) & 0xFF;
        // The two lowest exponents give zero in place of scales under 1e-38.
        w->scale[0] = (Floats)((exponent - 1) << 23 & (Words)(exponent != 0));
        look_up(rows, 1, _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), *w);
    }
};

struct Q2_K : Usual {  // 16 bytes that each hold a scale and a minimum, 64 of bit pairs, and a scale for each kind.
    static constexpr int SIZE = 256, BYTES = 84, LARGEST = 3, PARTS = 2;
    static constexpr bool MINIMUM = true;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words scales[4], pairs[8];
        rows.read(0, scales);
        const Words both = rows.word(68, 3);
        const Floats scale = low_halves(both), minimum = low_halves(both >> 16);
        UNROLL for (int g = 0; g < 8; g++) {
            if (g % 4 == 0) read_32(rows, 16 + 8 * g, pairs);
            for (int i = 0; i < 8; i++) w[g].bytes[i] = bits(pairs[i], g % 4 * 2, 2);
            for (int part = 0; part < 2; part++) {
                w[g].scale[part] = byte_of(bits(scales[g / 2], 0, 4), g % 2 * 2 + part) * scale;
                w[g].minimum[part] = byte_of(bits(scales[g / 2], 4, 4), g % 2 * 2 + part) * minimum;
            }
        }
    }
};

struct Q3_K : Usual {  // 32 bytes of third bits, 64 of bit pairs, 16 scales of 6 bits, and a scale for them.
    static constexpr int SIZE = 256, BYTES = 110, LARGEST = 7, OFFSET = 4, PARTS = 2;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words tail[4], thirds[8], pairs[8];
        rows.read(92, tail), read_32(rows, 0, thirds);
        const Floats scale = low_halves(rows.word(94, 3) >> 16);
        UNROLL for (int g = 0; g < 8; g++) {
            if (g % 4 == 0) read_32(rows, 32 + 8 * g, pairs);
            for (int i = 0; i < 8; i++) w[g].bytes[i] = bits(pairs[i], g % 4 * 2, 2) | bits(thirds[i], g, 1, 2);
            const Words scales = bits(tail[1 + g / 2 % 2], g / 4 * 4, 4) | bits(tail[3], g / 2 * 2, 2, 4);
            for (int part = 0; part < 2; part++) w[g].scale[part] = (byte_of(scales, g % 2 * 2 + part) - 32) * scale;
        }
    }
};

// Q4_K and Q5_K: a scale for the scales and one for the minimums, 8 of each in 6 bits, perhaps 32 bytes of fifth
// bits, and the nibbles.
template <int BITS> struct KQuant : Usual {
    static constexpr int SIZE = 256, BYTES = 16 + 32 * BITS, LARGEST = (1 << BITS) - 1;
    static constexpr bool MINIMUM = true;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words head[4], low[8], fifths[8] = {};
        rows.read(0, head);
        if (BITS == 5) read_32(rows, 16, fifths);
        const Floats scale = low_halves(head[0]), minimum = low_halves(head[0] >> 16);
        UNROLL for (int g = 0; g < 8; g++) {
            if (g % 2 == 0) read_32(rows, BYTES - 128 + 16 * g, low);
            for (int i = 0; i < 8; i++) w[g].bytes[i] = bits(low[i], g % 2 * 4, 4) | bits(fifths[i], g, 1, 4);
            // The last four have their top 2 bits above the first four, and their low nibbles in the last word.
            auto six_bits = [&](int kind) { return g < 4 ? bits(head[1 + kind], 0, 6) : bits(head[3], 4 * kind, 4) | bits(head[1 + kind], 6, 2, 4); };
            w[g].scale[0] = byte_of(six_bits(0), g % 4) * scale, w[g].minimum[0] = byte_of(six_bits(1), g % 4) * minimum;
        }
    }
};

struct Q6_K : Usual {  // 128 bytes of low nibbles, 64 of high bit pairs, 16 signed scales and a scale for them.
    static constexpr int SIZE = 256, BYTES = 210, LARGEST = 63, OFFSET = 32, PARTS = 2;
    static INLINE void unpack(Rows rows, Weights *w) {
        Words scales[4];
        rows.read(192, scales);
        const Floats scale = low_halves(rows.word(194, 3) >> 16);
        UNROLL for (int i = 0; i < 16; i++) w[i / 2].scale[i % 2] = to_floats((Ints)(scales[i / 4] << (24 - i % 4 * 8)) >> 24) * scale;
        for (int half = 0; half < 2; half++)
            for (int part = 0; part < 2; part++) {
                Words low[2][4], high[4];
                rows.read(64 * half + 16 * part, low[0]), rows.read(64 * half + 16 * part + 32, low[1]);
                rows.read(128 + 32 * half + 16 * part, high);
                UNROLL for (int g = 0; g < 4; g++)
                    for (int i = 0; i < 4; i++) w[4 * half + g].bytes[4 * part + i] = bits(low[g % 2][i], g / 2 * 4, 4) | bits(high[i], 2 * g, 2, 4);
            }
    }
};

}  // namespace formats
#endif
