// ggml's quantized formats, as they lie in a GGUF file. Each is a struct here and a row of the table in matmul.h.
// Its `unpack` reads one block from each of LANES rows, and calls use(g, weights) for the block's g-th 32 columns.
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
    static constexpr bool INTERLEAVED = false;  // Whether it gives each four groups in the order 0, 2, 1, 3.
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
INLINE void nibbles(Rows rows, int offset, Weights &w) {
    Words packed[4];
    rows.read(offset, packed);
    for (int i = 0; i < 8; i++) w.bytes[i] = bits(packed[i % 4], i / 4 * 4, 4);
}
INLINE void look_up(Rows rows, int offset, __m128i table, Weights &w) {
    nibbles(rows, offset, w);
    for (Words &bytes : w.bytes) bytes = (Words)SIMD(shuffle_epi8)(repeated(table), (Raw)bytes);
}
INLINE void read_32(Rows rows, int offset, Words *out) { rows.read(offset, out), rows.read(offset + 16, out + 4); }

struct Q8_0 : WholeBytes {  // A scale and 32 bytes.
    static constexpr int BYTES = 34;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Weights w;
        w.scale[0] = low_halves(rows.word(0)), read_32(rows, 2, w.bytes);
        for (Words &bytes : w.bytes) bytes ^= BIAS;
        use(0, w);
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a number to add, perhaps 32 fifth bits, and the nibbles.
template <int BITS, bool ADDS> struct Linear : Usual {
    static constexpr int BYTES = 2 + 2 * ADDS + 4 * BITS, LARGEST = (1 << BITS) - 1, OFFSET = ADDS ? 0 : 1 << (BITS - 1);
    static constexpr bool MINIMUM = ADDS;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Weights w;
        Words head[4];
        rows.read(0, head), nibbles(rows, BYTES - 16, w);
        w.scale[0] = low_halves(head[0]), w.minimum[0] = -low_halves(head[0] >> 16);
        const Words fifths = BITS == 4 ? Words{} : ADDS ? head[1] : head[0] >> 16 | head[1] << 16;
        // The product spreads four bits over four bytes.
        for (int i = 0; i < 8; i++) w.bytes[i] |= (fifths >> 4 * i & 15) * 0x02040810 & 0x10101010;
        use(0, w);
    }
};

struct IQ4_NL : WholeBytes {  // A scale, and nibbles that choose among 16 levels.
    static constexpr int BYTES = 18;
    static INLINE __m128i levels() {
        return _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113) ^ _mm_set1_epi32(BIAS);
    }
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Weights w;
        w.scale[0] = low_halves(rows.word(0)), look_up(rows, 2, levels(), w);
        use(0, w);
    }
};

struct IQ4_XS : WholeBytes {  // A scale, the high bit pairs and low nibbles of 8 more, and IQ4_NL's nibbles.
    static constexpr int SIZE = 256, BYTES = 136;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Words head[4];
        rows.read(0, head);
        const Floats scale = low_halves(head[0]);
        for (int g = 0; g < 8; g++) {
            Weights w;
            w.scale[0] = to_floats((Ints)((head[1] >> 4 * g & 15) | (head[0] >> (12 + 2 * g) & 48)) - 32) * scale;
            look_up(rows, 8 + 16 * g, IQ4_NL::levels(), w);
            use(g, w);
        }
    }
};

struct MXFP4 : Usual {  // An exponent, and 4-bit floats. Those are doubled to make them whole, so the scale is halved.
    static constexpr int BYTES = 17, LARGEST = 24, OFFSET = 12;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Weights w;
        const Words exponent = rows.word(0) & 0xFF;
        // The two lowest exponents give zero in place of scales under 1e-38.
        w.scale[0] = (Floats)((exponent - 1) << 23 & (Words)(exponent != 0));
        look_up(rows, 1, _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0), w);
        use(0, w);
    }
};

struct Q2_K : Usual {  // 16 bytes that each hold a scale and a minimum, 64 of bit pairs, and a scale for each kind.
    static constexpr int SIZE = 256, BYTES = 84, LARGEST = 3, PARTS = 2;
    static constexpr bool MINIMUM = true;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Words scales[4], pairs[8];
        rows.read(0, scales);
        const Words both = rows.word(68, 3);
        const Floats scale = low_halves(both), minimum = low_halves(both >> 16);
        for (int half = 0; half < 2; half++) {
            read_32(rows, 16 + 32 * half, pairs);
            UNROLL for (int g = 0; g < 4; g++) {
                Weights w;
                for (int i = 0; i < 8; i++) w.bytes[i] = bits(pairs[i], 2 * g, 2);
                for (int part = 0; part < 2; part++) {
                    w.scale[part] = byte_of(bits(scales[2 * half + g / 2], 0, 4), g % 2 * 2 + part) * scale;
                    w.minimum[part] = byte_of(bits(scales[2 * half + g / 2], 4, 4), g % 2 * 2 + part) * minimum;
                }
                use(4 * half + g, w);
            }
        }
    }
};

struct Q3_K : Usual {  // 32 bytes of third bits, 64 of bit pairs, 16 scales of 6 bits, and a scale for them.
    static constexpr int SIZE = 256, BYTES = 110, LARGEST = 7, OFFSET = 4, PARTS = 2;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Words tail[4], thirds[8], pairs[8];
        rows.read(92, tail), read_32(rows, 0, thirds);
        const Floats scale = low_halves(rows.word(94, 3) >> 16);
        for (int half = 0; half < 2; half++) {
            read_32(rows, 32 + 32 * half, pairs);
            UNROLL for (int g = 0; g < 4; g++) {
                Weights w;
                for (int i = 0; i < 8; i++) w.bytes[i] = bits(pairs[i], 2 * g, 2) | bits(thirds[i] >> 4 * half, g, 1, 2);
                const Words scales = bits(tail[1 + g / 2] >> 4 * half, 0, 4) | bits(tail[3] >> 4 * half, g / 2 * 2, 2, 4);
                for (int part = 0; part < 2; part++) w.scale[part] = (byte_of(scales, g % 2 * 2 + part) - 32) * scale;
                use(4 * half + g, w);
            }
        }
    }
};

// Q4_K and Q5_K: a scale for the scales and one for the minimums, 8 of each in 6 bits, perhaps 32 bytes of fifth
// bits, and the nibbles.
template <int BITS> struct KQuant : Usual {
    static constexpr int SIZE = 256, BYTES = 16 + 32 * BITS, LARGEST = (1 << BITS) - 1;
    static constexpr bool MINIMUM = true;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Words head[4], low[8], fifths[8] = {};
        rows.read(0, head);
        if (BITS == 5) read_32(rows, 16, fifths);
        const Floats scale = low_halves(head[0]), minimum = low_halves(head[0] >> 16);
        // The last four of each have their top 2 bits above the first four, and their low nibbles in the last word.
        const Words scales[] = {bits(head[1], 0, 6), bits(head[3], 0, 4) | bits(head[1], 6, 2, 4)};
        const Words minimums[] = {bits(head[2], 0, 6), bits(head[3], 4, 4) | bits(head[2], 6, 2, 4)};
        for (int half = 0; half < 2; half++) {
            UNROLL for (int g = 0; g < 4; g++) {
                if (g % 2 == 0) read_32(rows, BYTES - 128 + 64 * half + 16 * g, low);
                Weights w;
                for (int i = 0; i < 8; i++) w.bytes[i] = bits(low[i], g % 2 * 4, 4) | bits(fifths[i], g, 1, 4);
                w.scale[0] = byte_of(scales[half], g) * scale, w.minimum[0] = byte_of(minimums[half], g) * minimum;
                use(4 * half + g, w);
            }
            for (Words &rest : fifths) rest >>= 4;
        }
    }
};

struct Q6_K : Usual {  // 128 bytes of low nibbles, 64 of high bit pairs, 16 signed scales and a scale for them.
    static constexpr int SIZE = 256, BYTES = 210, LARGEST = 63, OFFSET = 32, PARTS = 2;
    static constexpr bool INTERLEAVED = true;
    template <class F> static INLINE void unpack(Rows rows, F use) {
        Words scales[4], low[8], high[8];
        rows.read(192, scales);
        const Floats scale = low_halves(rows.word(194, 3) >> 16);
        for (int half = 0; half < 2; half++) {
            read_32(rows, 128 + 32 * half, high);
            UNROLL for (int turn = 0; turn < 4; turn++) {
                const int g = turn / 2 + turn % 2 * 2;  // Groups 0 and 2 share their bytes, and so do 1 and 3.
                if (g < 2) read_32(rows, 64 * half + 32 * g, low);
                Weights w;
                for (int i = 0; i < 8; i++) w.bytes[i] = bits(low[i], g / 2 * 4, 4) | bits(high[i], 2 * g, 2, 4);
                // A signed byte goes to its lane's top, and comes down with its sign.
                for (int part = 0; part < 2; part++) w.scale[part] = to_floats((Ints)(scales[2 * half + g / 2] << (24 - g % 2 * 16 - 8 * part)) >> 24) * scale;
                use(4 * half + g, w);
            }
        }
    }
};

}  // namespace formats
#endif
