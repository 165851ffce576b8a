// Multiplies a panel of a matrix's rows by some tokens' activations.
//
// Each lane of a vector works on one row, so no sum crosses lanes. A tile is LANES rows, and a chunk 256 columns.
#pragma once

#include <algorithm>

#include "formats.h"

#if LANES > 4
namespace matmul {

using formats::VNNI, formats::Weights;

constexpr int TOKENS = 128;  // The most that share one unpacking.
constexpr int GROUPS = 8;    // Of 32 columns, in a chunk.

// Activations: 32 numbers of one token, rounded to bytes.
struct Group {
    uint32_t bytes[8];
    float scale;
    union {
        int32_t start;  // What a dot product starts from, to cancel the weights' offset.
        float sum;      // Of the bytes, for formats that have a minimum instead.
    } parts[2];
};

// One use of a matrix: where a token's activations start within each chunk's, and where its results go.
struct Use {
    size_t offset;
    float *out;
};

struct Panel {
    const char *weights, *coming;  // The next panel is fetched meanwhile, a few lines at a time and in order.
    size_t stride;
    int row, groups;
    const char *activations;  // By chunk and then by token, which is the order in which they are needed.
    size_t chunk_stride;
    const Use *uses;
    int tokens;
};

// Adds the products of four unsigned and four signed bytes to each lane. Without VNNI it adds them in pairs, to
// the lane's two halves, and `widened` joins those.
#if LANES == 16 || defined(__AVXVNNI__)
template <int> INLINE Ints dot(Ints sum, Words a, Words b) { return (Ints)SIMD(dpbusd_epi32)((Raw)sum, (Raw)a, (Raw)b); }
#else
template <int LARGEST> INLINE Ints dot(Ints sum, Words a, Words b) {
    if (LARGEST == 255) b = (Words)SIMD(sign_epi8)((Raw)b, (Raw)a), a = (Words)SIMD(abs_epi8)((Raw)a);
    return held((Ints)SIMD(add_epi16)((Raw)sum, SIMD(maddubs_epi16)((Raw)a, (Raw)b)));
}
#endif
INLINE Ints widened(Ints halves) { return (Ints)SIMD(madd_epi16)((Raw)halves, SIMD(set1_epi16)(1)); }

// One group of T tiles meets N tokens. LARGEST, PARTS and MINIMUM are the format's.
template <int LARGEST, int PARTS, bool MINIMUM, int T, int N>
INLINE void accumulate(const Weights *w, const Group *const (&x)[N], int g, Floats (&sums)[N][T]) {
    // As many steps as cannot overflow.
    constexpr int STEPS = std::min(8 / PARTS, VNNI || LARGEST < 16 ? 8 : LARGEST < 32 ? 4 : LARGEST < 64 ? 2 : 1);
#define EACH UNROLL for (int n = 0; n < N; n++) UNROLL for (int t = 0; t < T; t++)
    Floats scaled[N][T];
    UNROLL for (int part = 0; part < PARTS; part++) {
        Ints dots[N][T];
        EACH dots[n][t] = (MINIMUM ? 0 : x[n][g].parts[part].start) + Ints{};
        UNROLL for (int first = part * 8 / PARTS; first < (part + 1) * 8 / PARTS; first += STEPS) {
            Ints halves[N][T] = {}, (&into)[N][T] = VNNI ? dots : halves;
            UNROLL for (int i = first; i < first + STEPS; i++) {
                Words bytes[T];
                UNROLL for (int t = 0; t < T; t++) bytes[t] = N > 1 ? held(w[t].bytes[i]) : w[t].bytes[i];
                EACH into[n][t] = dot<LARGEST>(into[n][t], bytes[t], x[n][g].bytes[i] + Words{});
            }
            if (!VNNI) EACH dots[n][t] += widened(halves[n][t]);
        }
        EACH {
            const Floats whole = to_floats(dots[n][t]);
            scaled[n][t] = part ? fused(whole, w[t].scale[part], scaled[n][t]) : whole * w[t].scale[part];
            if (MINIMUM) scaled[n][t] = fused(-w[t].minimum[part], splat(x[n][g].parts[part].sum), scaled[n][t]);
        }
    }
    EACH sums[n][t] = fused(scaled[n][t], splat(x[n][g].scale), sums[n][t]);
#undef EACH
}

// ---- Few tokens: reading the weights is the cost. A panel is one tile, and its weights stay in registers.

constexpr int NARROW = REGISTERS == 32 ? 8 : 4;  // Tokens up to which this kernel is the faster.

// Fetches BYTES into the L1 cache. Left alone, the compiler puts prefetches in bunches, which overflow the CPU's queue
// of misses. So each one pretends to change one of the weights, which keeps it beside the arithmetic on that weight.
template <int BYTES> INLINE void prefetch_among(Weights &w, const char *from) {
    constexpr int LINES = (BYTES + 63) / 64;
    UNROLL for (int line = 0; line < LINES; line++)
        asm volatile("prefetcht0 %1" : "+v"(w.bytes[line * 8 / LINES]) : "m"(from[line * 64]));
}

// For N tokens from `first` on.
template <class F, int N> __attribute__((noinline)) void multiply_tokens(const Panel &p, int first) {
    constexpr int BLOCK = F::SIZE / 32, AHEAD = LANES * F::BYTES / BLOCK;
    auto use = [&](int n) { return p.uses[first + n]; };
    const char *coming = p.coming;
    Rows rows{p.weights, p.stride};
    const Group *x[N];
    Floats sums[N][1] = {};
    UNROLL for (int n = 0; n < N; n++) x[n] = (const Group *)(p.activations + use(n).offset);
    for (int group = 0; group < p.groups; rows.start += F::BYTES) {
        F::unpack(rows, [&](int g, Weights w) __attribute__((always_inline)) {
            prefetch_among<AHEAD>(w, coming);
            coming += AHEAD;
            accumulate<F::LARGEST, F::PARTS, F::MINIMUM>(&w, x, g, sums);
        });
        const size_t step = BLOCK * sizeof(Group) + ((group += BLOCK) % GROUPS ? 0 : p.chunk_stride - GROUPS * sizeof(Group));
        UNROLL for (int n = 0; n < N; n++) x[n] = (const Group *)((const char *)x[n] + step);
    }
    UNROLL for (int n = 0; n < N; n++) store(use(n).out + p.row, sums[n][0]);
}

template <class F> void multiply_narrow(const Panel &p) {
    for (int first = 0; first < p.tokens; first += NARROW)
        with_constant<NARROW>(p.tokens - first, [&](auto count) { multiply_tokens<F, count>(p, first); });
}

// ---- Many tokens: a chunk of two tiles is unpacked into the L1 cache, and meets four tokens at a time. Then each
// load serves several dot products, and none waits for the one before.

constexpr int TILES = 2, TOGETHER = 4;

using Chunk = Weights[GROUPS][TILES];

template <class F> void unpack_chunk(Rows rows, int chunk, int groups, Chunk &out) {
    for (int t = 0; t < TILES; t++)
        for (int first = 0; first < groups; first += F::SIZE / 32) {
            const char *block = rows.start + t * LANES * rows.stride + (chunk * GROUPS + first) / (F::SIZE / 32) * F::BYTES;
            F::unpack({block, rows.stride}, [&](int g, const Weights &w) __attribute__((always_inline)) {
                Weights &to = out[first + g][t];
                UNROLL for (int i = 0; i < 8; i++) to.bytes[i] = w.bytes[i];
                UNROLL for (int part = 0; part < F::PARTS; part++) {
                    to.scale[part] = w.scale[part];
                    if (F::MINIMUM) to.minimum[part] = w.minimum[part];
                }
            });
        }
}

template <int LARGEST, int PARTS, bool MINIMUM, bool INTERLEAVED>
__attribute__((noinline)) void multiply_chunks(const Panel &p, void (*unpack)(Rows, int, int, Chunk &)) {
    Chunk weights;
    Floats partial[TOKENS][TILES];
    const size_t bytes = TILES * LANES * p.stride, ahead = bytes / (p.groups * ((p.tokens + TOGETHER - 1) / TOGETHER)) + 1;
    size_t fetched = 0, due = 0;
    for (int chunk = 0; chunk * GROUPS < p.groups; chunk++) {
        const int groups = std::min(GROUPS, p.groups - chunk * GROUPS);
        const bool last = (chunk + 1) * GROUPS >= p.groups;
        unpack({p.weights, p.stride}, chunk, groups, weights);
        for (int from = 0; from < p.tokens; from += TOGETHER)
            with_constant<TOGETHER>(p.tokens - from, [&](auto count) __attribute__((always_inline)) {
                constexpr int N = count;
                const Group *x[N];
                Floats sums[N][TILES];
                UNROLL for (int n = 0; n < N; n++) {
                    x[n] = (const Group *)(p.activations + chunk * p.chunk_stride + p.uses[from + n].offset);
                    UNROLL for (int t = 0; t < TILES; t++) sums[n][t] = chunk ? partial[from + n][t] : Floats{};
                }
                for (int turn = 0; turn < groups; turn++) {
                    // In the narrow kernel's order, so that both give the same bits.
                    const int g = INTERLEAVED ? (turn & 4) | (turn & 2) >> 1 | (turn & 1) << 1 : turn;
                    for (due += ahead; fetched < due; fetched += 64) prefetch(p.coming + fetched);
                    accumulate<LARGEST, PARTS, MINIMUM>(weights[g], x, g, sums);
                }
                // Results go out from here, so that their cache misses are spread among the arithmetic.
                UNROLL for (int n = 0; n < N; n++) {
                    float *to = last ? p.uses[from + n].out + p.row : (float *)partial[from + n];
                    UNROLL for (int t = 0; t < TILES; t++) store(to + t * LANES, sums[n][t]);
                }
            });
    }
}

// With VNNI the largest byte makes no difference, so more formats share their code.
template <class F> void multiply_wide(const Panel &p) {
    multiply_chunks<VNNI ? 255 : F::LARGEST, F::PARTS, F::MINIMUM, F::INTERLEAVED>(p, unpack_chunk<F>);
}

}  // namespace matmul
#endif
