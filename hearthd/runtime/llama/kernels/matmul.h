// Quantized weights times a batch of activations on x86: ggml's MUL_MAT, and MUL_MAT_ID for a mixture's experts.
//
// Each lane of a vector works on one row of the weights, so no sum crosses lanes. A panel of rows is unpacked 256
// columns at a time, and those then meet every token of the batch. On Arm, llama.cpp repacks the weights for the
// same purpose.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "formats.h"
#include "tensor.h"

#if LANES > 4
namespace matmul {

using formats::VNNI, formats::Weights;

constexpr int TOKENS = 128;  // Tokens that share one unpacking.
constexpr int GROUPS = 8;    // Groups of 32 columns that are unpacked at once: a chunk.
constexpr int TILES = 2;     // A panel is one or two tiles of LANES rows.
constexpr int NARROW = 4;    // Up to this many tokens, reading the weights is the cost, and a panel is one tile.

// Activations: 32 numbers of one token, rounded to bytes.
struct Group {
    uint32_t bytes[8];
    float scale;
    union {
        int32_t start;  // What a dot product starts from, to cancel the weights' offset.
        float sum;      // Of the bytes, for formats that have a minimum instead.
    } parts[2];
};

// One use of a matrix: which token's activations go in, and where its results go.
struct Use {
    int token;
    float *out;
};

// Fetches the next panel while this one is multiplied, a few lines at a time and in the order of memory.
struct Prefetcher {
    const char *at, *end;
    int bytes;
    INLINE void step() {
        for (const char *stop = std::min(at + bytes, end); at < stop; at += 64) prefetch(at);
    }
};

// One chunk of a panel, with the activations for its columns.
struct Chunk {
    Weights weights[TILES][GROUPS];
    Floats sums[TOKENS][TILES];
    const Group *x;
    const Use *uses;
    int tokens, groups, rows[TILES];
    bool first, last;
    Prefetcher ahead;
};

// Adds the products of four unsigned and four signed bytes to each lane. Without VNNI it adds them in pairs, to
// the lane's two halves, and `widened` joins those.
#if LANES == 16 || defined(__AVXVNNI__)
template <int> INLINE Ints dot(Ints sum, Words a, Words b) { return (Ints)SIMD(dpbusd_epi32)((Raw)sum, (Raw)a, (Raw)b); }
#else
template <int LARGEST> INLINE Ints dot(Ints sum, Words a, Words b) {
    if (LARGEST == 255) b = (Words)SIMD(sign_epi8)((Raw)b, (Raw)a), a = (Words)SIMD(abs_epi8)((Raw)a);
    return (Ints)held((Floats)SIMD(add_epi16)((Raw)sum, SIMD(maddubs_epi16)((Raw)a, (Raw)b)));
}
#endif
INLINE Ints widened(Ints halves) { return (Ints)SIMD(madd_epi16)((Raw)halves, SIMD(set1_epi16)(1)); }

// T tiles meet N tokens, so that each load serves several dot products and none waits for the one before.
template <int LARGEST, int PARTS, bool MINIMUM, int T, int N> INLINE void multiply_tokens(Chunk &c, int from, Prefetcher &ahead) {
    // As many steps as cannot overflow.
    constexpr int STEPS = std::min(8 / PARTS, VNNI || LARGEST < 16 ? 8 : LARGEST < 32 ? 4 : LARGEST < 64 ? 2 : 1);
    const Group *x[N];
    Floats sums[N][T];
    UNROLL for (int n = 0; n < N; n++) {
        x[n] = c.x + c.uses[from + n].token * GROUPS;
        UNROLL for (int t = 0; t < T; t++) sums[n][t] = c.first ? Floats{} : c.sums[from + n][t];
    }
    for (int g = 0; g < c.groups; g++) {
        ahead.step();
        Floats scaled[N][T];
        UNROLL for (int part = 0; part < PARTS; part++) {
            Ints dots[N][T];
            UNROLL for (int n = 0; n < N; n++) UNROLL for (int t = 0; t < T; t++) dots[n][t] = (MINIMUM ? 0 : x[n][g].parts[part].start) + Ints{};
            UNROLL for (int first = part * 8 / PARTS; first < (part + 1) * 8 / PARTS; first += STEPS) {
                Ints halves[N][T] = {}, (&into)[N][T] = VNNI ? dots : halves;
                UNROLL for (int i = first; i < first + STEPS; i++) {
                    Words w[T];
                    UNROLL for (int t = 0; t < T; t++) w[t] = (Words)held((Floats)c.weights[t][g].bytes[i]);
                    UNROLL for (int n = 0; n < N; n++) UNROLL for (int t = 0; t < T; t++) into[n][t] = dot<LARGEST>(into[n][t], w[t], x[n][g].bytes[i] + Words{});
                }
                if (!VNNI) UNROLL for (int n = 0; n < N; n++) UNROLL for (int t = 0; t < T; t++) dots[n][t] += widened(halves[n][t]);
            }
            UNROLL for (int n = 0; n < N; n++) UNROLL for (int t = 0; t < T; t++) {
                const Floats product = to_floats(dots[n][t]) * c.weights[t][g].scale[part];
                scaled[n][t] = part ? scaled[n][t] + product : product;
                if (MINIMUM) scaled[n][t] -= c.weights[t][g].minimum[part] * x[n][g].parts[part].sum;
            }
        }
        UNROLL for (int n = 0; n < N; n++) UNROLL for (int t = 0; t < T; t++) sums[n][t] += scaled[n][t] * x[n][g].scale;
    }
    // Results go out from here, so that their cache misses are spread among the arithmetic.
    UNROLL for (int n = 0; n < N; n++)
        UNROLL for (int t = 0; t < T; t++) store(c.last ? (void *)(c.uses[from + n].out + c.rows[t]) : &c.sums[from + n][t], sums[n][t]);
}

constexpr int TOGETHER = 4;  // Tokens in registers.

template <int LARGEST, int PARTS, bool MINIMUM, int T> void multiply_chunk(Chunk &c) {
    Prefetcher ahead = c.ahead;
    for (int from = 0; from < c.tokens; from += TOGETHER)
        with_constant<TOGETHER>(c.tokens - from, [&](auto N) { multiply_tokens<LARGEST, PARTS, MINIMUM, T, N>(c, from, ahead); });
    c.ahead = ahead;
}

template <class F> void unpack_chunk(Rows rows, int groups, Weights *w) {
    for (int g = 0; g < groups; g += F::SIZE / 32, rows.start += F::BYTES) F::unpack(rows, w + g);
}

struct Format {
    Tensor::Type type;
    int chunk_bytes, offset, parts;
    bool minimum;
    void (*unpack)(Rows, int groups, Weights *);
    void (*multiply[TILES])(Chunk &);
};

template <class F> constexpr Format format(Tensor::Type type) {
    constexpr int LARGEST = VNNI ? 255 : F::LARGEST;  // With VNNI it makes no difference, so formats share code.
    return {type, F::BYTES * 32 * GROUPS / F::SIZE, F::OFFSET, F::PARTS, F::MINIMUM, unpack_chunk<F>,
            {multiply_chunk<LARGEST, F::PARTS, F::MINIMUM, 1>, multiply_chunk<LARGEST, F::PARTS, F::MINIMUM, 2>}};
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
    std::vector<int> ends;
    std::atomic<int> next;

    void make(const Tensor *op) {
        const Tensor *w = op->src[0], *x = op->src[1], *ids = op->op == Tensor::MUL_MAT_ID ? op->src[2] : nullptr;
        const int count = op->rows(), slots = op->ne[1];
        auto matrix_of = [&](int i) { return ids ? load<int32_t>(ids->at(i / slots) + i % slots * ids->nb[0]) : 0; };
        uses.resize(count), batches.clear(), ends.assign(w->ne[2], 0), next = 0;
        for (int i = 0; i < count; i++) {
            if (matrix_of(i) >= 0) ends[matrix_of(i)]++;
            else memset(op->row(i), 0, op->ne[0] * sizeof(float));  // -1 stands for no expert.
        }
        for (int matrix = 0, first = 0; matrix < w->ne[2]; matrix++) {
            const int size = ends[matrix], parts = (size + TOKENS - 1) / TOKENS;
            for (int part = 0; part < parts; part++)
                batches.push_back({w->at(0, matrix), first + size * part / parts, size * (part + 1) / parts - size * part / parts});
            ends[matrix] = first, first += size;
        }
        // A token's experts may all get the same activations.
        for (int i = 0; i < count; i++)
            if (matrix_of(i) >= 0) uses[ends[matrix_of(i)]++] = {int(i / slots * x->ne[1] + i % slots % x->ne[1]), (float *)op->row(i)};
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

inline void compute(const Tensor *op, const Thread &thread) {
    static thread_local Plan own_plan;
    const Tensor *w = op->src[0], *x = op->src[1];
    const Format &format = *format_of(w);
    const int tokens = x->rows(), chunks = chunks_of(x), rows = w->ne[1];
    auto groups_in = [&](int chunk) { return std::min<int>(GROUPS, x->ne[0] / 32 - chunk * GROUPS); };
    // Ordered by chunk and then by token, which is the order in which a panel meets them.
    Group *quantized = (Group *)((char *)thread.shared + 64);
    if (thread.index == 0) own_plan.make(op), *(Plan **)thread.shared = &own_plan;
    thread.share(tokens, chunks, [&](int token, int first, int end) {
        const float *from = (float *)x->row(token);
        for (int chunk = first; chunk < end; chunk++)
            quantize_chunk(format, from + chunk * GROUPS * 32, groups_in(chunk), quantized + (size_t(chunk) * tokens + token) * GROUPS);
    });
    thread.barrier(thread.pool);

    Plan &plan = **(Plan **)thread.shared;
    const int tiles = plan.uses.size() > NARROW * plan.batches.size() && rows >= TILES * LANES ? TILES : 1, height = tiles * LANES;
    const int panels = (rows + height - 1) / height, tasks = panels * plan.batches.size();
    // A last panel that would be short starts earlier, and computes some rows again.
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
    Chunk c;
    for (int task = take(), coming; task < tasks; task = coming) {
        coming = take();
        const Plan::Batch &batch = plan.batches[task / panels];
        const char *weights = weights_of(task), *ahead = coming < tasks ? weights_of(coming) : weights;
        const int bytes = coming < tasks ? height * w->nb[1] : 0, steps = x->ne[0] / 32 * ((batch.count + TOGETHER - 1) / TOGETHER);
        c.ahead = {ahead, ahead + bytes, bytes / steps + 1};
        c.uses = &plan.uses[batch.first], c.tokens = batch.count;
        for (int t = 0; t < tiles; t++) c.rows[t] = row_of(task) + t * LANES;
        for (int chunk = 0; chunk < chunks; chunk++) {
            c.x = quantized + size_t(chunk) * tokens * GROUPS, c.groups = groups_in(chunk), c.first = chunk == 0, c.last = chunk == chunks - 1;
            for (int t = 0; t < tiles; t++)
                format.unpack({weights + t * LANES * w->nb[1] + chunk * format.chunk_bytes, w->nb[1]}, c.groups, c.weights[t]);
            format.multiply[tiles - 1](c);
        }
    }
}

}  // namespace matmul
#endif
