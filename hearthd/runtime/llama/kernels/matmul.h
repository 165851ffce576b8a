// Quantized weights times a batch of activations on x86: ggml's MUL_MAT, and MUL_MAT_ID for a mixture's experts.
//
// The activations are rounded to bytes, and then the threads share out panels of rows. On Arm, llama.cpp's own
// products are used, for which it repacks the weights.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "panel.h"
#include "tensor.h"

#if LANES > 4
namespace matmul {

struct Format {
    Tensor::Type type;
    int offset, parts;
    bool minimum;
    void (*narrow)(const Panel &), (*wide)(const Panel &);
};

template <class F> constexpr Format format(Tensor::Type type) {
    return {type, F::OFFSET, F::PARTS, F::MINIMUM, multiply_narrow<F>, multiply_wide<F>};
}

constexpr Format FORMATS[] = {
    format<formats::Linear<4, false>>(Tensor::Q4_0),
    format<formats::Linear<4, true>>(Tensor::Q4_1),
    format<formats::Linear<5, false>>(Tensor::Q5_0),
    format<formats::Linear<5, true>>(Tensor::Q5_1),
    format<formats::Q8_0>(Tensor::Q8_0),
    format<formats::Q2_K>(Tensor::Q2_K),
    format<formats::Q3_K>(Tensor::Q3_K),
    format<formats::KQuant<4>>(Tensor::Q4_K),
    format<formats::KQuant<5>>(Tensor::Q5_K),
    format<formats::Q6_K>(Tensor::Q6_K),
    format<formats::IQ4_NL>(Tensor::IQ4_NL),
    format<formats::IQ4_XS>(Tensor::IQ4_XS),
    format<formats::MXFP4>(Tensor::MXFP4),
};

inline const Format *format_of(const Tensor *weights) {
    for (const Format &format : FORMATS)
        if (format.type == weights->type) return &format;
    return nullptr;
}

#if LANES == 16
INLINE __m128i to_bytes(const Floats *x, float factor) { return _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(*x * factor)); }
#else
INLINE __m128i to_bytes(const Floats *x, float factor) {
    const Raw words = (Raw)in_order((Floats)_mm256_packs_epi32(_mm256_cvtps_epi32(x[0] * factor), _mm256_cvtps_epi32(x[1] * factor)));
    return _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
#endif

// The chunk's maxima are found together, since one reduction across lanes costs about as much as all eight.
inline void quantize_chunk(const Format &format, const float *from, int groups, Group *to) {
    constexpr int VECTORS = 32 / LANES;
    Floats most[GROUPS] = {};
    for (int g = 0; g < groups; g++)
        for (int i = 0; i < VECTORS; i++) most[g] = larger(most[g], magnitude(load<Floats>(from + 32 * g + i * LANES)));
    UNROLL for (int left = LANES, count = GROUPS; left > 1; left /= 2, count = (count + 1) / 2)
        UNROLL for (int i = 0; i < count; i += 2) {
            const Floats a = most[i], b = most[std::min(i + 1, count - 1)];
            most[i / 2] = larger(evens(a, b), odds(a, b));
        }
    const Floats scales = most[0] / 127, factors = (Floats)((Ints)(127 / most[0]) & (most[0] > 1e-30f));
    for (int g = 0; g < groups; g++) {
        Floats x[VECTORS];
        memcpy(x, from + 32 * g, sizeof x);
        int sums[2];
        for (int i = 0; i < 2; i++) {
            const __m128i bytes = to_bytes(x + i * 16 / LANES, factors[g]), parts = _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), __m128i{});
            store(to[g].bytes + 4 * i, bytes);
            sums[i] = parts[0] + parts[1] - 16 * 128;
        }
        if (format.parts == 1) sums[0] += sums[1];
        to[g].scale = scales[g];
        for (int i = 0; i < 2; i++)
            if (format.minimum) to[g].parts[i].sum = sums[i];
            else to[g].parts[i].start = -format.offset * sums[i];
    }
}

// The uses, grouped by the matrix that they go through. That is how an expert's weights are read once for all its tokens.
struct Plan {
    struct Batch {
        const char *weights;
        int first, count;
    };
    std::vector<Use> uses;
    std::vector<Batch> batches;
    std::vector<int> counts, places;  // For each matrix: how many uses it has, and where its next one goes.
    std::atomic<int> next;

    void make(const Tensor *op) {
        const Tensor *w = op->src[0], *x = op->src[1], *ids = op->op == Tensor::MUL_MAT_ID ? op->src[2] : nullptr;
        const int count = op->rows(), slots = op->ne[1];
        auto matrix_of = [&](int i) { return ids ? load<int32_t>(ids->at(i / slots) + i % slots * ids->nb[0]) : 0; };
        uses.resize(count), batches.clear(), counts.assign(w->ne[2], 0), places.resize(w->ne[2]), next = 0;
        for (int i = 0; i < count; i++) {
            if (matrix_of(i) >= 0) counts[matrix_of(i)]++;
            else memset(op->row(i), 0, op->ne[0] * sizeof(float));  // -1 stands for no expert.
        }
        for (int matrix = 0, first = 0; matrix < w->ne[2]; matrix++) {
            const int size = counts[matrix], parts = (size + TOKENS - 1) / TOKENS;
            for (int part = 0; part < parts; part++)
                batches.push_back({w->at(0, matrix), first + size * part / parts, size * (part + 1) / parts - size * part / parts});
            places[matrix] = first, first += size;
        }
        for (int i = 0; i < count; i++) {
            // A token's experts may all get the same activations.
            const int token = i / slots, slot = i % slots, input = token * x->ne[1] + slot % x->ne[1];
            if (matrix_of(i) >= 0) uses[places[matrix_of(i)]++] = {input * GROUPS * sizeof(Group), (float *)op->row(i)};
        }
    }
};

inline bool supports(const Tensor *op) {
    // A hint in the second parameter asks for another algorithm.
    if (!(op->op == Tensor::MUL_MAT_ID || (op->op == Tensor::MUL_MAT && op->src[0]->ne[2] == 1)) || op->op_params[1]) return false;
    const Tensor *w = op->src[0];
    // `extra` marks weights that llama.cpp has repacked.
    return format_of(w) && !w->extra && w->ne[1] >= LANES && w->ne[3] == 1 && op->src[1]->has_float_rows();
}

inline int chunks_of(const Tensor *x) { return (x->ne[0] / 32 + GROUPS - 1) / GROUPS; }
inline size_t shared_bytes(const Tensor *op) { return 64 + op->src[1]->rows() * chunks_of(op->src[1]) * GROUPS * sizeof(Group); }

inline Group *quantized(const Thread &thread) { return (Group *)((char *)thread.shared + 64); }

// This thread's share of the activations.
inline void quantize(const Tensor *op, const Thread &thread) {
    const Tensor *x = op->src[1];
    const Format &format = *format_of(op->src[0]);
    const int tokens = x->rows(), groups = x->ne[0] / 32;
    thread.share(tokens, chunks_of(x), [&](int token, int first, int end) {
        const float *from = (float *)x->row(token);
        for (int chunk = first; chunk < end; chunk++) {
            Group *to = quantized(thread) + (size_t(chunk) * tokens + token) * GROUPS;
            quantize_chunk(format, from + chunk * GROUPS * 32, std::min(GROUPS, groups - chunk * GROUPS), to);
        }
    });
}

inline void compute(const Tensor *op, const Thread &thread) {
    static thread_local Plan own_plan;
    const Tensor *w = op->src[0];
    const Format &format = *format_of(w);
    const int tokens = op->src[1]->rows(), rows = w->ne[1], groups = w->ne[0] / 32;
    if (thread.index == 0) {
        own_plan.make(op);
        *(Plan **)thread.shared = &own_plan;
    }
    quantize(op, thread);
    thread.barrier(thread.pool);

    Plan &plan = **(Plan **)thread.shared;
    const bool wide = plan.uses.size() > NARROW * plan.batches.size() && rows >= TILES * LANES;
    const int height = wide ? TILES * LANES : LANES, panels = (rows + height - 1) / height, tasks = panels * plan.batches.size();
    // A last panel that would be short starts earlier, so two threads may store the same numbers in some rows.
    auto row_of = [&](int task) { return std::min(task % panels * height, rows - height); };
    auto weights_of = [&](int task) { return plan.batches[task / panels].weights + row_of(task) * w->nb[1]; };
    // Threads take long stretches first, which keeps their reading in order, and short ones last, to end together.
    int taken = 0, stretch_end = 0;
    auto take = [&] {
        if (++taken < stretch_end) return taken;
        taken = plan.next;
        do stretch_end = taken + std::max(1, (tasks - taken) / (2 * thread.count));
        while (!plan.next.compare_exchange_weak(taken, stretch_end));
        return taken;
    };
    for (int task = take(), coming; task < tasks; task = coming) {
        coming = take();
        const Plan::Batch &batch = plan.batches[task / panels];
        (wide ? format.wide : format.narrow)({weights_of(task), weights_of(coming < tasks ? coming : task), w->nb[1], row_of(task), groups,
                                              (char *)quantized(thread), tokens * GROUPS * sizeof(Group), &plan.uses[batch.first], batch.count});
    }
}

}  // namespace matmul
#endif
