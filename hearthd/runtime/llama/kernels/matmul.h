// Quantized weights times a batch of activations on x86: ggml's MUL_MAT, for Q8_0, Q4_K and Q6_K.
//
// Each lane of a vector works on one row of the weights, so no sum crosses lanes. 32 weights from each of LANES
// rows are unpacked into registers once, and then meet every token of the batch. On Arm, llama.cpp already
// repacks these formats for the same purpose.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "simd.h"
#include "tensor.h"

#if LANES > 4
namespace matmul {

constexpr int TOKENS = 128;  // Tokens that share one unpacking. Their activations should fit in L2.

// Activations: 32 numbers of one token, rounded to bytes.
struct Group {
    int32_t bytes[8];
    float scale, sum;
    int32_t start[2];  // What each half's dot product starts from, to cancel the weights' offset.
};

// Weights: 32 from each row, as bytes. A weight is (byte - OFFSET) * scale - minimum.
struct Weights {
    Ints bytes[8];
    Floats scale[2], minimum;  // Only Q6_K has a scale for each half, and only Q4_K a minimum.
};

#if LANES == 16
using Raw = __m512i;
#define SIMD(name) _mm512_##name
INLINE Raw load_rows(const char *at, size_t stride) {
    auto two = [&](const char *p) { return _mm256_loadu2_m128i((const __m128i *)(p + stride), (const __m128i *)p); };
    return _mm512_inserti64x4(_mm512_castsi256_si512(two(at)), two(at + 2 * stride), 1);
}
INLINE Floats low_halves(Ints x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Raw)x)); }
INLINE __m128i to_bytes(const Floats *x, float factor) { return _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(*x * factor)); }
#else
using Raw = __m256i;
#define SIMD(name) _mm256_##name
INLINE Raw load_rows(const char *at, size_t stride) { return _mm256_loadu2_m128i((const __m128i *)(at + stride), (const __m128i *)at); }
INLINE Floats low_halves(Ints x) {
    const Raw low = (Raw)(x & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE __m128i to_bytes(const Floats *x, float factor) {
    const Raw words = (Raw)in_order((Floats)_mm256_packs_epi32(_mm256_cvtps_epi32(x[0] * factor), _mm256_cvtps_epi32(x[1] * factor)));
    return _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
#endif

// Adds the products of four unsigned and four signed bytes to each lane.
#if LANES == 16 || defined(__AVXVNNI__)
constexpr bool VNNI = true;
INLINE Ints dot(Ints sum, Ints a, Ints b) { return (Ints)SIMD(dpbusd_epi32)((Raw)sum, (Raw)a, (Raw)b); }
#else
constexpr bool VNNI = false;
INLINE Ints dot(Ints sum, Ints a, Ints b) {
    return sum + (Ints)SIMD(madd_epi16)(SIMD(maddubs_epi16)((Raw)a, (Raw)b), SIMD(set1_epi16)(1));
}
#endif

// 16 bytes of each row, transposed: out[i] holds the i-th four bytes of them all.
INLINE void transpose(const char *at, size_t stride, Ints *out) {
    Raw rows[4];
    for (int i = 0; i < 4; i++) rows[i] = load_rows(at + i * stride, 4 * stride);
    const Raw a = SIMD(unpacklo_epi32)(rows[0], rows[1]), b = SIMD(unpacklo_epi32)(rows[2], rows[3]);
    const Raw c = SIMD(unpackhi_epi32)(rows[0], rows[1]), d = SIMD(unpackhi_epi32)(rows[2], rows[3]);
    out[0] = (Ints)SIMD(unpacklo_epi64)(a, b), out[1] = (Ints)SIMD(unpackhi_epi64)(a, b);
    out[2] = (Ints)SIMD(unpacklo_epi64)(c, d), out[3] = (Ints)SIMD(unpackhi_epi64)(c, d);
}

// Each format calls use(weights) for every 32 columns of its block number `block`, in order.
struct Q8_0 {
    static constexpr int SIZE = 32, BYTES = 34, OFFSET = VNNI ? 128 : 0;
    template <class F> static INLINE void unpack(const char *rows, size_t stride, int block, F use) {
        const char *at = rows + block * BYTES;
        Weights w;
        transpose(at, stride, w.bytes);
        w.scale[0] = low_halves(w.bytes[0]);
        transpose(at + 2, stride, w.bytes), transpose(at + 18, stride, w.bytes + 4);
        if (VNNI) for (Ints &bytes : w.bytes) bytes ^= 0x80808080;
        use(w);
    }
};

struct Q6_K {  // 128 bytes of low nibbles, 64 of high bit pairs, 16 scales and a scale for them.
    static constexpr int SIZE = 256, BYTES = 210, OFFSET = 32;
    template <class F> static INLINE void unpack(const char *rows, size_t stride, int block, F use) {
        const char *at = rows + block * BYTES;
        Ints scales[4], low[16], high[8];
        transpose(at + 194, stride, scales);
        const Floats scale = low_halves(scales[3] >> 16);
        transpose(at + 192, stride, scales);
        for (int half = 0; half < 2; half++) {
            for (int i = 0; i < 4; i++) transpose(at + 64 * half + 16 * i, stride, low + 4 * i);
            for (int i = 0; i < 2; i++) transpose(at + 128 + 32 * half + 16 * i, stride, high + 4 * i);
#pragma GCC unroll 4
            for (int g = 0; g < 4; g++) {
                Weights w;
                for (int i = 0; i < 8; i++) {  // Group g's high bits are bits 2g and 2g + 1 of their bytes.
                    const Ints pair = g < 2 ? (Ints)SIMD(slli_epi32)((Raw)high[i], 4 - 2 * g) : high[i] >> (2 * g - 4);
                    w.bytes[i] = (low[g % 2 * 8 + i] >> (g / 2 * 4) & 0x0F0F0F0F) | (pair & 0x30303030);
                }
                for (int i = 0; i < 2; i++) {  // A signed byte goes to its lane's top, and comes down with its sign.
                    const Ints top = (Ints)SIMD(slli_epi32)((Raw)scales[2 * half + g / 2], 24 - g % 2 * 16 - 8 * i);
                    w.scale[i] = to_floats(top >> 24) * scale;
                }
                use(w);
            }
        }
    }
};

// As llama.cpp repacks it on x86. Eight rows share a block: their 8 scales and 8 minimums in F16, 12 bytes of
// 6-bit scales and minimums for each 32 columns, and then the nibbles, the rows taking turns by 8 bytes.
struct Q4_K {
    static constexpr int SIZE = 256, BYTES = 144, OFFSET = 0;
    template <class F> static INLINE void unpack(const char *rows, size_t stride, int block, F use) {
        const char *at = rows + block * BYTES * 8, *second = at + (LANES == 16 ? 8 * stride : 0);
        char halves[2][32];
        for (int i = 0; i < 2; i++) memcpy(halves[i], at + 16 * i, 16), memcpy(halves[i] + 16, second + 16 * i, 16);
        const Floats scale = load_halves(halves[0]), minimum = load_halves(halves[1]);
        for (int pair = 0; pair < 4; pair++) {
            Ints nibbles[8];
            for (int i = 0; i < 4; i++) {
                const int from = 128 + 256 * pair + 64 * i;
                const Floats a = load<Floats>(at + from), b = load<Floats>(second + from + (LANES == 16 ? 0 : 32));
                nibbles[2 * i] = (Ints)evens(a, b), nibbles[2 * i + 1] = (Ints)odds(a, b);
            }
#pragma GCC unroll 2
            for (int g = 0; g < 2; g++) {
                Weights w;
                for (int i = 0; i < 8; i++) w.bytes[i] = nibbles[i] >> 4 * g & 0x0F0F0F0F;
                const int from = 32 + 24 * pair + 12 * g;
                const __m128i a = six_bits(at + from), b = six_bits(second + from);
                const __m128i scales = _mm_unpacklo_epi64(a, b), minimums = _mm_unpackhi_epi64(a, b);
                w.scale[0] = to_floats(load_bytes(&scales)) * scale, w.minimum = to_floats(load_bytes(&minimums)) * minimum;
                use(w);
            }
        }
    }
    // Eight scales and eight minimums from 12 bytes. Bytes 0-3 hold four scales and 4-7 four minimums, in their low
    // 6 bits. The other four of each have their top 2 bits above those, and their low nibbles in bytes 8-11.
    static INLINE __m128i six_bits(const char *at) {
        const __m128i x = load<__m128i>(at), low = _mm_srlv_epi32(_mm_shuffle_epi32(x, 0x98), _mm_setr_epi32(0, 0, 0, 4));
        const __m128i high = _mm_srli_epi32(_mm_shuffle_epi32(x, 0x50), 2);
        return (low & _mm_set1_epi64x(0x0F0F0F0F3F3F3F3F)) | (high & _mm_set1_epi64x(0x3030303000000000));
    }
};

template <class Format> void quantize(const float *from, Group &group) {
    Floats x[32 / LANES], most = {};
    for (int i = 0; i < 32 / LANES; i++) x[i] = load<Floats>(from + i * LANES), most = larger(most, larger(x[i], -x[i]));
    const float top = largest(most), factor = top ? 127 / top : 0;
    int sums[2];
    for (int i = 0; i < 2; i++) {
        const __m128i bytes = to_bytes(x + i * 16 / LANES, factor), parts = _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), __m128i{});
        memcpy(group.bytes + 4 * i, &bytes, 16);
        sums[i] = parts[0] + parts[1] - 16 * 128;
    }
    group.scale = top / 127, group.sum = sums[0] + sums[1];
    group.start[0] = -Format::OFFSET * (sums[0] + (std::is_same_v<Format, Q6_K> ? 0 : sums[1]));
    group.start[1] = -Format::OFFSET * sums[1];
}

// N tokens at once, because each one's dot products wait for each other.
template <class Format, int N> INLINE void accumulate(const Weights &w, const Group *x, Floats *sums) {
    constexpr int PARTS = std::is_same_v<Format, Q6_K> ? 2 : 1;
    Ints dots[N][PARTS];
    for (int n = 0; n < N; n++) for (int part = 0; part < PARTS; part++) dots[n][part] = x[n].start[part] + Ints{};
    for (int i = 0; i < 8; i++)
        for (int n = 0; n < N; n++) {
            Ints a = w.bytes[i], b = x[n].bytes[i] + Ints{};
#if LANES == 8
            // Without VNNI, products of whole bytes saturate. So the weight's sign moves to the activation.
            if (!VNNI && std::is_same_v<Format, Q8_0>) b = (Ints)SIMD(sign_epi8)((Raw)b, (Raw)a), a = (Ints)SIMD(abs_epi8)((Raw)a);
#endif
            dots[n][i * PARTS / 8] = dot(dots[n][i * PARTS / 8], a, b);
        }
    for (int n = 0; n < N; n++) {
        Floats sum = to_floats(dots[n][0]) * w.scale[0];
        if constexpr (PARTS == 2) sum += to_floats(dots[n][1]) * w.scale[1];
        if constexpr (std::is_same_v<Format, Q4_K>) sum -= w.minimum * x[n].sum;
        sums[n] += sum * x[n].scale;
    }
}

template <class Format> void multiply(const char *rows, size_t stride, int columns, const Group *x, int tokens, Floats *sums) {
    const char *coming = rows + LANES * stride;
    std::fill_n(sums, tokens, Floats{});
    for (int block = 0; block < columns / Format::SIZE; block++)
        Format::unpack(rows, stride, block, [&](const Weights &w) __attribute__((always_inline)) {
            constexpr int STEP = LANES * Format::BYTES * 32 / Format::SIZE;
            for (int at = 0; at < STEP; at += 64) prefetch(coming + at);
            int n = 0;
            for (; n + 4 <= tokens; n += 4) accumulate<Format, 4>(w, x + n, sums + n);
            for (; n < tokens; n++) accumulate<Format, 1>(w, x + n, sums + n);
            coming += STEP, x += tokens;
        });
}

template <class Format> void compute_as(const Tensor *op, const Thread &thread) {
    const Tensor *w = op->src[0], *x = op->src[1];
    const int groups = w->ne[0] / 32, tiles = w->ne[1] / LANES, tokens = x->ne[1];
    const int batches = (tokens + TOKENS - 1) / TOKENS;
    auto start_of = [&](int batch) { return tokens * batch / batches; };
    auto *next = (std::atomic<int> *)thread.shared;
    Group *quantized = (Group *)((char *)thread.shared + 64);
    if (thread.index == 0) new (next) std::atomic<int>(0);
    for (int batch = 0; batch < batches; batch++) {
        const int first = start_of(batch), count = start_of(batch + 1) - first;
        for (int g = groups * thread.index / thread.count; g < groups * (thread.index + 1) / thread.count; g++)
            for (int n = 0; n < count; n++)
                quantize<Format>((float *)x->at(first + n) + 32 * g, quantized[first * groups + g * count + n]);
    }
    thread.barrier(thread.pool);
    // Threads take long stretches first, which keeps their reading in order, and short ones last, to end together.
    // A swap that fails, as it does if another thread has taken a stretch, loads the first free task.
    for (int task = *next, end; task < batches * tiles;) {
        end = task + std::max(1, (batches * tiles - task) / (2 * thread.count));
        if (!next->compare_exchange_weak(task, end)) continue;
        for (; task < end; task++) {
            const int batch = task / tiles, row = task % tiles * LANES;
            const int first = start_of(batch), count = start_of(batch + 1) - first;
            Floats sums[TOKENS];
            multiply<Format>(w->at(row), w->nb[1], w->ne[0], quantized + first * groups, count, sums);
            for (int n = 0; n < count; n++) memcpy((float *)op->at(first + n) + row, sums + n, sizeof *sums);
        }
    }
}

// `repacked` says that the weights are in llama.cpp's CPU_REPACK buffer.
inline bool supports(const Tensor *op, bool repacked) {
    const Tensor *w = op->src[0], *x = op->src[1];
    const bool known = w->type == Tensor::Q4_K ? repacked : !w->extra && (w->type == Tensor::Q6_K || w->type == Tensor::Q8_0);
    return known && x->type == Tensor::F32 && x->nb[0] == sizeof(float) && x->ne[2] * x->ne[3] == 1 && w->ne[1] % LANES == 0;
}

inline size_t shared_bytes(const Tensor *op) { return 64 + op->src[1]->ne[1] * op->src[1]->ne[0] / 32 * sizeof(Group); }

inline void compute(const Tensor *op, const Thread &thread) {
    const Tensor::Type type = op->src[0]->type;
    (type == Tensor::Q4_K ? compute_as<Q4_K> : type == Tensor::Q6_K ? compute_as<Q6_K> : compute_as<Q8_0>)(op, thread);
}

}  // namespace matmul
#endif
