// Vectors for AVX-512, AVX2 and NEON. The compiler's vector extension supplies the arithmetic, so only
// conversions and shuffles are written for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
// GCC 12 warns about its own AVX-512 headers.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#ifdef __AVX512VNNI__  // The few CPUs that have AVX-512 without it use the AVX2 code.
#define LANES 16
#else
#define LANES 8
#endif
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#else
#error "this CPU has neither AVX2 nor NEON"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
constexpr int REGISTERS = LANES == 8 ? 16 : 32;

template <class T> INLINE T load(const void *from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}
template <class T> INLINE void store(void *to, T value) { memcpy(to, &value, sizeof value); }
INLINE void prefetch(const char *at) { __builtin_prefetch(at, 0, 2); }  // Into the L2 cache.
// Into the L1 cache, which is faster for what is read once and soon.
INLINE void prefetch_near(const char *at) { __builtin_prefetch(at, 0, 3); }
INLINE Floats splat(float x) { return x - Floats{}; }
// Keeps a vector in a register. GCC would otherwise load it again for each use, and loads would limit the speed.
template <class T> INLINE T held(T x) {
#if LANES > 4
    asm("" : "+v"(x));
#endif
    return x;
}
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

// fold(a, b) adds neighbouring lanes: a's sums fill the first half of the result, and b's the second.
// fused(a, b, c) is a * b + c with one rounding. Left to itself, the compiler fuses some loops and not others.
#if LANES == 16
constexpr Ints EVEN = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
INLINE Floats evens(Floats a, Floats b) { return _mm512_permutex2var_ps(a, (__m512i)EVEN, b); }
INLINE Floats odds(Floats a, Floats b) { return _mm512_permutex2var_ps(a, (__m512i)(EVEN + 1), b); }
INLINE Floats fold(Floats a, Floats b) { return evens(a, b) + odds(a, b); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Ints load_bytes(const void *from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE float load_half(const void *from) { return _cvtsh_ss(load<uint16_t>(from)); }
INLINE Floats load_bfloats(const void *from) { return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE unsigned lanes_over(Floats x, float bar) { return _mm512_cmp_ps_mask(x, splat(bar), _CMP_GT_OQ); }
#elif LANES == 8
INLINE Floats in_order(Floats x) { return (Floats)_mm256_permute4x64_pd((__m256d)x, 0xD8); }
INLINE Floats evens(Floats a, Floats b) { return in_order(_mm256_shuffle_ps(a, b, 0x88)); }
INLINE Floats odds(Floats a, Floats b) { return in_order(_mm256_shuffle_ps(a, b, 0xDD)); }
INLINE Floats fold(Floats a, Floats b) { return in_order(_mm256_hadd_ps(a, b)); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Ints load_bytes(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)); }
INLINE float load_half(const void *from) { return _cvtsh_ss(load<uint16_t>(from)); }
INLINE Floats load_bfloats(const void *from) { return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE unsigned lanes_over(Floats x, float bar) { return _mm256_movemask_ps(_mm256_cmp_ps(x, splat(bar), _CMP_GT_OQ)); }
#else
INLINE Floats evens(Floats a, Floats b) { return vuzp1q_f32(a, b); }
INLINE Floats odds(Floats a, Floats b) { return vuzp2q_f32(a, b); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats fold(Floats a, Floats b) { return vpaddq_f32(a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats load_halves(const void *from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Ints load_bytes(const void *from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))); }
INLINE float load_half(const void *from) { return load<__fp16>(from); }
#endif

#if LANES == 4
INLINE float largest(Floats x) { return vmaxvq_f32(x); }
#else
INLINE float largest(Floats x) {
    for (int left = LANES; left > 1; left /= 2) x = larger(evens(x, x), odds(x, x));
    return x[0];
}
#endif
INLINE float total(Floats x) {
    for (int left = LANES; left > 1; left /= 2) x = fold(x, x);
    return x[0];
}

INLINE void transpose(Floats (&square)[LANES]) {
    Floats next[LANES];
#if LANES == 8  // Here `evens` and `odds` take two instructions each.
    UNROLL for (int i = 0; i < 8; i += 4) {
        const Floats a = _mm256_unpacklo_ps(square[i], square[i + 1]), b = _mm256_unpacklo_ps(square[i + 2], square[i + 3]);
        const Floats c = _mm256_unpackhi_ps(square[i], square[i + 1]), d = _mm256_unpackhi_ps(square[i + 2], square[i + 3]);
        next[i] = _mm256_shuffle_ps(a, b, 0x44);
        next[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
        next[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
        next[i + 3] = _mm256_shuffle_ps(c, d, 0xEE);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        square[i] = _mm256_permute2f128_ps(next[i], next[i + 4], 0x20);
        square[i + 4] = _mm256_permute2f128_ps(next[i], next[i + 4], 0x31);
    }
#else
    UNROLL for (int left = LANES; left > 1; left /= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[i] = evens(square[2 * i], square[2 * i + 1]);
            next[i + LANES / 2] = odds(square[2 * i], square[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
#endif
}

// Adding this to a float rounds it to an integer, which is then in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;

// 2 to the power of x <= 0, within 3e-7. Under 2^-60 it gives zero, which keeps slow denormals out of sums.
INLINE Floats power_of_two(Floats x) {
    const Floats rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
    const Floats power =
        1.f + f * (0.69314697f + f * (0.24022220f + f * (0.05550733f + f * (0.00967151f + f * 0.00132647f))));
    return (Floats)((Ints)((Words)power + ((Words)rounded << 23)) & ~(x < -60.f));
}

constexpr float LOG2_E = 1.44269504f;

// tanh(y), given x = 2 * y * LOG2_E.
INLINE Floats tanh_of_doubled(Floats x) {
    const Floats e = power_of_two(-magnitude(x));
    return (Floats)((Ints)((1.f - e) / (1.f + e)) | ((Ints)x & INT32_MIN));
}

// Calls f with `count`, which is 1 to MOST, as a compile-time constant, so that its loops unroll into registers.
template <int MOST, class F> INLINE void with_constant(int count, F f) {
    if constexpr (MOST > 1)
        if (count < MOST) return with_constant<MOST - 1>(count, f);
    f(std::integral_constant<int, MOST>{});
}
