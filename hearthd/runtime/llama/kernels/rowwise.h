// Operations on one row at a time: RMS norm, scaling, activations and gated activations.
//
// llama.cpp does most of these a number at a time, and gives a row to one thread however long it is.
#pragma once

#include <cmath>

#include "simd.h"
#include "tensor.h"

namespace rowwise {

// ggml_unary_op and ggml_glu_op.
enum Unary : int32_t { TANH = 4, SIGMOID = 7, GELU = 8, SILU = 10 };
enum Gated : int32_t { GEGLU = 1, SWIGLU = 2, SWIGLU_OAI = 3 };

INLINE Floats sigmoid(Floats x) {
    const Floats e = power_of_two(magnitude(x) * -LOG2_E);
    return (x < 0 ? e : splat(1)) / (1.f + e);
}
INLINE Floats silu(Floats x) { return x * sigmoid(x); }
INLINE Floats gelu(Floats x) { return x * sigmoid(x * (1.59576912f + 0.07135482f * x * x)); }  // The usual one, by tanh.

inline bool in_vectors(const Tensor *t) { return t->has_float_rows() && t->ne[0] % LANES == 0; }

// Sets each vector of the result to f(a's, b's), where the rows of a and b start at their offsets, in bytes.
template <class F> INLINE void each(const Tensor *op, const Thread &thread, const Tensor *a, size_t a_offset, const Tensor *b, size_t b_offset, F f) {
    thread.share(op->rows(), op->ne[0] / LANES, [&](int64_t row, int first, int end) {
        const char *x = a->row(row) + a_offset, *y = b->row(row) + b_offset;
        char *out = op->row(row);
        for (size_t at = first * sizeof(Floats); at < end * sizeof(Floats); at += sizeof(Floats))
            store(out + at, f(load<Floats>(x + at), load<Floats>(y + at)));
    });
}

inline bool supports_unary(const Tensor *op) {
    const int kind = op->op_params[0];
    return op->op == Tensor::UNARY && (kind == TANH || kind == SIGMOID || kind == GELU || kind == SILU) && in_vectors(op) && in_vectors(op->src[0]);
}

inline void unary(const Tensor *op, const Thread &thread) {
    auto apply = [&](auto f) { each(op, thread, op->src[0], 0, op->src[0], 0, f); };
    switch (op->op_params[0]) {
    case TANH: return apply([](Floats x, Floats) { return tanh_of_doubled(x * (2 * LOG2_E)); });
    case SIGMOID: return apply([](Floats x, Floats) { return sigmoid(x); });
    case GELU: return apply([](Floats x, Floats) { return gelu(x); });
    case SILU: return apply([](Floats x, Floats) { return silu(x); });
    }
}

inline bool supports_gated(const Tensor *op) {
    const int kind = op->op_params[0];
    return op->op == Tensor::GLU && (kind == GEGLU || kind == SWIGLU || kind == SWIGLU_OAI) && in_vectors(op) && in_vectors(op->src[0]);
}

// With one input, the gate is the first half of each row, or the second if the halves are swapped.
inline void gated(const Tensor *op, const Thread &thread) {
    const Tensor *gate = op->src[0], *up = op->src[1] ? op->src[1] : gate;
    const size_t half = op->src[1] ? 0 : op->ne[0] * sizeof(float), swapped = op->op_params[1] ? half : 0;
    const float alpha = load<float>(op->op_params + 2), limit = load<float>(op->op_params + 3);
    auto apply = [&](auto f) { each(op, thread, gate, swapped, up, half - swapped, f); };
    switch (op->op_params[0]) {
    case GEGLU: return apply([](Floats x, Floats y) { return gelu(x) * y; });
    case SWIGLU: return apply([](Floats x, Floats y) { return silu(x) * y; });
    case SWIGLU_OAI:
        return apply([=](Floats x, Floats y) {
            x = x > limit ? splat(limit) : x, y = y > limit ? splat(limit) : y < -limit ? splat(-limit) : y;
            return x * sigmoid(alpha * x) * (y + 1.f);
        });
    }
}

// MUL by one number for each row, or for several rows. That is how a mixture weighs its experts' results.
inline bool supports_scaling(const Tensor *op) {
    return op->op == Tensor::MUL && op->src[1]->ne[0] == 1 && op->src[1]->type == Tensor::F32 && in_vectors(op) && in_vectors(op->src[0]);
}

inline void scaling(const Tensor *op, const Thread &thread) {
    const Tensor *factors = op->src[1];
    thread.share(op->rows(), 1, [&](int64_t row, int, int) {
        const int64_t i1 = row % op->ne[1], i2 = row / op->ne[1] % op->ne[2], i3 = row / op->ne[1] / op->ne[2];
        const float factor = load<float>(factors->at(i1 % factors->ne[1], i2 % factors->ne[2], i3 % factors->ne[3]));
        const float *x = (float *)op->src[0]->at(i1, i2, i3);
        float *out = (float *)op->at(i1, i2, i3);
        for (int i = 0, size = op->ne[0]; i < size; i += LANES) store(out + i, load<Floats>(x + i) * factor);
    });
}

inline bool supports_norm(const Tensor *op) { return op->op == Tensor::RMS_NORM && in_vectors(op) && in_vectors(op->src[0]); }

inline void norm(const Tensor *op, const Thread &thread) {
    thread.share(op->rows(), 1, [&](int64_t row, int, int) {
        const float *x = (float *)op->src[0]->row(row);
        float *out = (float *)op->row(row);
        const int size = op->ne[0];
        Floats squares = {};
        for (int i = 0; i < size; i += LANES) squares += load<Floats>(x + i) * load<Floats>(x + i);
        const float scale = 1 / std::sqrt(total(squares) / size + load<float>(op->op_params));
        for (int i = 0; i < size; i += LANES) store(out + i, load<Floats>(x + i) * scale);
    });
}

}  // namespace rowwise
