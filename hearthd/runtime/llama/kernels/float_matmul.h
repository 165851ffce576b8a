// F32, F16 or BF16 weights times a batch of activations on x86: ggml's MUL_MAT.
//
// llama.cpp has one kernel for a single token and another for several, which round differently. Here every result
// is summed in the same order. Quantized models keep a few small matrices in these types, such as a mixture's router.
#pragma once

#include <algorithm>

#include "simd.h"
#include "tensor.h"

#if LANES > 4
namespace float_matmul {

constexpr int ROWS = 4;                           // That are multiplied together,
constexpr int TOKENS = REGISTERS == 32 ? 6 : 2;  // by at most this many tokens.
constexpr int PANEL = 32;                         // Rows in a task. They stay in the L2 cache while the tokens pass.

// A format reads STEP weights and activations at a time, and adds their products to a vector.
struct F32 {
    static constexpr int STEP = LANES;
    static INLINE Floats weights(const char *row, int at) { return load<Floats>(row + 4 * at); }
    static INLINE Floats activations(const char *row, int at) { return load<Floats>(row + 4 * at); }
    static INLINE Floats add(Floats w, Floats x, Floats sum) { return fused(w, x, sum); }
};
struct F16 : F32 {
    static INLINE Floats weights(const char *row, int at) { return load_halves(row + 2 * at); }
};
#if defined(__AVX512BF16__) && LANES == 16
struct BF16 {
    static constexpr int STEP = 2 * LANES;
    static INLINE Floats weights(const char *row, int at) { return load<Floats>(row + 2 * at); }
    static INLINE Floats activations(const char *row, int at) {
        return (Floats)_mm512_cvtne2ps_pbh(load<Floats>(row + 4 * (at + LANES)), load<Floats>(row + 4 * at));
    }
    static INLINE Floats add(Floats w, Floats x, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x); }
};
#else
struct BF16 : F32 {
    static INLINE Floats weights(const char *row, int at) { return load_bfloats(row + 2 * at); }
};
#endif

// Multiplies the rows from `first` to `end` by N tokens.
template <class Format, int N> INLINE void multiply(const Tensor *op, int first, int end, int token) {
    const Tensor *w = op->src[0];
    const int columns = w->ne[0];
    const size_t stride = w->nb[1], step_bytes = ROWS * Format::STEP * w->nb[0];
    // Finding a token's row takes several divisions, so it is done once for all the weights' rows.
    const char *x[N];
    char *out[N];
    UNROLL for (int n = 0; n < N; n++) {
        x[n] = op->src[1]->row(token + n);
        out[n] = op->row(token + n);
    }
    const char *weights = w->at(first);
    for (int row = first; row < end; row += ROWS, weights += ROWS * stride) {
        // The next rows are fetched while the first tokens pass. Later tokens find them in the cache.
        const char *coming = token ? nullptr : weights + ROWS * stride;
        Floats sums[N][ROWS] = {};
        for (int at = 0; at < columns; at += Format::STEP) {
            if (coming) {
                for (size_t line = 0; line < step_bytes; line += 64) prefetch(coming + line);
                coming += step_bytes;
            }
            Floats some[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) some[r] = held(Format::weights(weights + r * stride, at));
            UNROLL for (int n = 0; n < N; n++) {
                const Floats activations = held(Format::activations(x[n], at));
                UNROLL for (int r = 0; r < ROWS; r++) sums[n][r] = Format::add(some[r], activations, sums[n][r]);
            }
        }
        UNROLL for (int n = 0; n < N; n++) {
            Floats totals = fold(fold(sums[n][0], sums[n][1]), fold(sums[n][2], sums[n][3]));
            for (int left = LANES / ROWS; left > 1; left /= 2) totals = fold(totals, totals);
            memcpy(out[n] + row * sizeof(float), &totals, ROWS * sizeof(float));
        }
    }
}

template <class Format> void multiply_panel(const Tensor *op, int first, int end) {
    const int tokens = op->rows();
    for (int token = 0; token < tokens; token += TOKENS)
        with_constant<TOKENS>(tokens - token, [&](auto count) __attribute__((always_inline)) { multiply<Format, count>(op, first, end, token); });
}

inline bool supports(const Tensor *op) {
    // A hint in the second parameter asks for another algorithm.
    if (op->op != Tensor::MUL_MAT || op->op_params[1]) return false;
    const Tensor *w = op->src[0];
    const bool is_float = w->type == Tensor::F32 || w->type == Tensor::F16 || w->type == Tensor::BF16;
    const bool is_matrix = w->rows() == w->ne[1] && w->nb[0] == (w->type == Tensor::F32 ? 4 : 2);
    return is_float && is_matrix && !w->extra && w->ne[0] % 32 == 0 && w->ne[1] % ROWS == 0 && op->src[1]->has_float_rows();
}

inline void compute(const Tensor *op, const Thread &thread) {
    const Tensor *w = op->src[0];
    const auto panel = w->type == Tensor::F32 ? multiply_panel<F32> : w->type == Tensor::F16 ? multiply_panel<F16> : multiply_panel<BF16>;
    thread.share(1, w->ne[1] / ROWS, [&](int, int first, int end) {
        for (int row = first * ROWS; row < end * ROWS; row += PANEL) panel(op, row, std::min(row + PANEL, end * ROWS));
    });
}

}  // namespace float_matmul
#endif
