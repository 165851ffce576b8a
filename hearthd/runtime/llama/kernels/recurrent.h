// The recurrent layers of Qwen3.5 and its kin: the gated delta net, and the short convolution before it.
#pragma once

#include <algorithm>
#include <cmath>

#include "rows.h"
#include "tensor.h"

namespace recurrent {

// ---- GATED_DELTA_NET. A head's state is a square matrix whose rows never meet. So LANES of them go through all
// the tokens while they are in the L1 cache, where llama.cpp walks the whole state four times for each token.

inline bool supports_delta_net(const Tensor *op) {
    // Some models give each column a decay of its own.
    return op->op == Tensor::GATED_DELTA_NET && op->src[3]->ne[0] == 1 && op->src[2]->ne[0] % LANES == 0;
}

struct Dots {
    Floats k, q;
};

// The products of N rows with k and with q, folded until N == LANES leaves one in each lane.
template <int N> INLINE Dots dots(const float *rows, int size, const float *k, const float *q) {
    Dots d[4] = {};
    if constexpr (N > 4) {
        d[0] = dots<N / 2>(rows, size, k, q), d[1] = dots<N / 2>(rows + N / 2 * size, size, k, q);
        return {fold(d[0].k, d[1].k), fold(d[0].q, d[1].q)};
    }
    for (int i = 0; i < size; i += LANES)
        for (int r = 0; r < 4; r++) {
            const Floats state = held(load<Floats>(rows + r * size + i));
            d[r].k += state * load<Floats>(k + i), d[r].q += state * load<Floats>(q + i);
        }
    return {fold(fold(d[0].k, d[1].k), fold(d[2].k, d[3].k)), fold(fold(d[0].q, d[1].q), fold(d[2].q, d[3].q))};
}

struct Token {
    const float *q, *k, *v;
    float decay, beta, kq;
};

// Takes LANES rows of a state through one token, and returns their outputs.
INLINE Floats advance(Token t, int row, int size, const float *before, float *after) {
    const Dots d = dots<LANES>(before, size, t.k, t.q);
    const Floats delta = (load<Floats>(t.v + row) - t.decay * d.k) * t.beta;
    for (int r = 0; r < LANES; r += 4) {
        const float four[] = {delta[r], delta[r + 1], delta[r + 2], delta[r + 3]};
        for (int i = 0; i < size; i += LANES) {
            const Floats key = held(load<Floats>(t.k + i));
            for (int j = 0; j < 4; j++) store(after + (r + j) * size + i, load<Floats>(before + (r + j) * size + i) * t.decay + key * four[j]);
        }
    }
    return t.decay * d.q + delta * t.kq;
}

// The result holds the outputs, and then the states after each of the last few tokens, the latest first.
inline void delta_net(const Tensor *op, const Thread &thread) {
    const Tensor *queries = op->src[0], *keys = op->src[1], *values = op->src[2], *decays = op->src[3], *betas = op->src[4];
    const int64_t size = values->ne[0], heads = values->ne[1], tokens = values->ne[2], sequences = values->ne[3], kept = op->op_params[0];
    float *outputs = (float *)op->data, *states = outputs + size * heads * tokens * sequences;
    const float scale = 1 / std::sqrt(float(size));
    constexpr int64_t SPAN = 32;  // Tokens whose inputs stay in the cache while a head's rows take their turns.
    thread.share(sequences * heads, size / LANES, [&](int64_t both, int first, int end) {
        const int64_t sequence = both / heads, head = both % heads;
        auto input = [&](const Tensor *t, int64_t token) { return (const float *)t->at(head % t->ne[1], token, sequence / (sequences / t->ne[3])); };
        auto state_after = [&](int64_t token) {
            if (token < 0) return (float *)op->src[5]->at(0, head, sequence);
            return states + (std::min(tokens - 1 - token, kept - 1) * sequences * heads + both) * size * size;
        };
        for (int64_t start = 0; start < tokens; start += SPAN) {
            Token span[SPAN];
            const int count = std::min(SPAN, tokens - start);
            for (int t = 0; t < count; t++) {
                const float *q = input(queries, start + t), *k = input(keys, start + t);
                Floats kq = {};
                for (int i = 0; i < size; i += LANES) kq += load<Floats>(k + i) * load<Floats>(q + i);
                span[t] = {q, k, input(values, start + t), std::exp(*input(decays, start + t)), *input(betas, start + t), total(kq)};
            }
            for (int row = first * LANES; row < end * LANES; row += LANES)
                for (int t = 0; t < count; t++) {
                    const float *before = state_after(start + t - 1) + row * size;
                    float *after = state_after(start + t) + row * size;
                    // With the usual size as a constant, the loops unroll.
                    const Floats output = size == 128 ? advance(span[t], row, 128, before, after) : advance(span[t], row, size, before, after);
                    store(outputs + ((sequence * tokens + start + t) * heads + head) * size + row, output * scale);
                }
        }
    });
}

#if LANES > 4

// ---- The convolution takes a row for each channel, where all else has a row for each token. So CONCAT transposes
// on the way in and SSM_CONV on the way out. llama.cpp does both a number at a time.

inline bool supports_concat(const Tensor *op) {
    if (op->op != Tensor::CONCAT || op->op_params[0] != 0) return false;
    const Tensor *added = op->src[1];
    return op->has_float_rows() && op->src[0]->has_float_rows() && added->nb[1] == sizeof(float) && op->ne[1] % LANES == 0;
}

inline void concat(const Tensor *op, const Thread &thread) {
    const Tensor *earlier = op->src[0], *added = op->src[1];
    const int before = earlier->ne[0], tokens = added->ne[0], whole = tokens - tokens % LANES;
    thread.share(op->ne[2] * op->ne[3], op->ne[1] / LANES, [&](int64_t sequence, int first, int end) {
        const int64_t i2 = sequence % op->ne[2], i3 = sequence / op->ne[2];
        for (int channel = first * LANES; channel < end * LANES; channel += LANES) {
            auto out = [&](int i) { return (float *)op->at(channel + i, i2, i3); };
            const char *from = added->at(channel, i2, i3);
            for (int i = 0; i < LANES; i++) {
                const float *state = (float *)earlier->at(channel + i, i2, i3);
                for (int t = 0; t < before; t++) out(i)[t] = state[t];
                for (int t = whole; t < tokens; t++) out(i)[before + t] = load<float>(from + t * added->nb[0] + i * sizeof(float));
            }
            for (int t = 0; t < whole; t += LANES)
                for (int i = 0; i < LANES; i += 4) {
                    Words columns[4];
                    Rows{from + t * added->nb[0], added->nb[0]}.read(i * sizeof(float), columns);
                    for (int j = 0; j < 4; j++) store(out(i + j) + before + t, columns[j]);
                }
        }
    });
}

inline bool supports_convolution(const Tensor *op) {
    return op->op == Tensor::SSM_CONV && op->src[1]->ne[0] == 4 && op->src[1]->has_float_rows() && op->ne[0] % LANES == 0;
}

inline void convolution(const Tensor *op, const Thread &thread) {
    const Tensor *x = op->src[0], *w = op->src[1];
    thread.share(op->ne[2], op->ne[0] / LANES, [&](int64_t sequence, int first, int end) {
        for (int channel = first * LANES; channel < end * LANES; channel += LANES) {
            Words taps[4], window[4];
            Rows{w->at(channel), w->nb[1]}.read(0, taps);
            const Rows rows{x->at(channel, sequence), x->nb[1]};
            for (int token = 0; token < op->ne[1]; token++) {
                rows.read(token * sizeof(float), window);
                Floats sum = {};
                for (int i = 0; i < 4; i++) sum += (Floats)window[i] * (Floats)taps[i];
                store((float *)op->at(token, sequence) + channel, sum);
            }
        }
    });
}

#endif

}  // namespace recurrent
