// Integer vectors on x86 in which each lane belongs to one row of a matrix.
#pragma once

#include "simd.h"

#if LANES > 4

#if LANES == 16
using Raw = __m512i;
#define SIMD(name) _mm512_##name
INLINE Raw load_rows(const char *at, size_t stride) {
    auto two = [&](const char *p) { return _mm256_loadu2_m128i((const __m128i *)(p + stride), (const __m128i *)p); };
    return _mm512_inserti64x4(_mm512_castsi256_si512(two(at)), two(at + 2 * stride), 1);
}
INLINE Floats low_halves(Words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Raw)x)); }
INLINE Raw repeated(__m128i x) { return _mm512_broadcast_i32x4(x); }
#else
using Raw = __m256i;
#define SIMD(name) _mm256_##name
INLINE Raw load_rows(const char *at, size_t stride) { return _mm256_loadu2_m128i((const __m128i *)(at + stride), (const __m128i *)at); }
INLINE Floats low_halves(Words x) {
    const Raw low = (Raw)(x & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE Raw repeated(__m128i x) { return _mm256_broadcastsi128_si256(x); }
#endif

// LANES rows, `stride` bytes apart.
struct Rows {
    const char *start;
    size_t stride;

    // 16 bytes of each row, transposed: out[i] holds the i-th four bytes of them all.
    INLINE void read(size_t offset, Words *out) const {
        Raw rows[4];
        for (int i = 0; i < 4; i++) rows[i] = load_rows(start + offset + i * stride, 4 * stride);
        const Raw a = SIMD(unpacklo_epi32)(rows[0], rows[1]), b = SIMD(unpacklo_epi32)(rows[2], rows[3]);
        const Raw c = SIMD(unpackhi_epi32)(rows[0], rows[1]), d = SIMD(unpackhi_epi32)(rows[2], rows[3]);
        out[0] = (Words)SIMD(unpacklo_epi64)(a, b), out[1] = (Words)SIMD(unpackhi_epi64)(a, b);
        out[2] = (Words)SIMD(unpacklo_epi64)(c, d), out[3] = (Words)SIMD(unpackhi_epi64)(c, d);
    }
    // One of those four. The other three cost nothing, as the compiler drops them.
    INLINE Words word(size_t offset, int which = 0) const {
        Words words[4];
        return read(offset, words), words[which];
    }
};

#endif
