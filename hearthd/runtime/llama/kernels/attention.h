// Flash attention on the CPU: ggml's FLASH_ATTN_EXT, with F16 or Q8_0 keys and values.
//
// llama.cpp walks the history once for every query head and every row. Here all the queries that share a KV
// head share one walk, a block of keys at a time. Scores are kept in base 2, where softmax is cheaper.
//
// A query's arithmetic is the same whether it is alone or one of hundreds, and a masked key adds an exact zero.
// With the order that attention_plan.h gives, its result is always the same bits.
#pragma once

#include <cmath>

#include "attention_plan.h"

namespace attention {

constexpr float LOWEST = -1e30f;        // Finite, so that a query which sees no key gives zeros and not NaN.
constexpr int CHUNK = BLOCK;            // Numbers of each key or value that are decoded at a time, into the L1 cache.
constexpr int VECTORS = BLOCK / LANES;  // In a row of scores, or of a decoded chunk.
constexpr int LINE = 64;                // Bytes in a cache line.

struct F16 {
    static INLINE Floats read(const char *row, unsigned at) { return load_halves(row + 2 * at); }
};
struct Q8 {  // Blocks of a scale and 32 bytes.
    static INLINE Floats read(const char *row, unsigned at) {
        const char *block = row + at / 32 * 34;
        return to_floats(load_bytes(block + 2 + at % 32)) * load_half(block);
    }
};
template <class F> INLINE void with_format(const Tensor *kv, F f) { kv->type == Tensor::F16 ? f(F16{}) : f(Q8{}); }

using Decoded = Floats[BLOCK][VECTORS];
using Addresses = const char *[BLOCK];

// Where a block's keys or values are, for the tile's first head. A cell that nothing sees may hold anything, and
// even zero times infinity is NaN. So a missing key is replaced by one that is seen.
inline void locate(const Op &op, const Tensor *kv, const Tile &t, const Block &block, Addresses &rows) {
    const char *base = kv->at(0, t.head, t.slice / (op.q->ne[3] / kv->ne[3]));
    for (int j = 0; j < BLOCK; j++) {
        const int key = block.keys[j] == NO_KEY ? block.some_key : block.keys[j];
        rows[j] = base + op.cell_of(t.slice, key) * kv->nb[1];
    }
}

// These two prefetch BLOCK of `lines` as they go. Keys are transposed, so that a vector holds one number of LANES keys.
template <class Format> void decode_keys(const Addresses &rows, size_t offset, int first, int size, Decoded &to, const char **lines) {
    constexpr int PER_SQUARE = BLOCK / (VECTORS * VECTORS) + (BLOCK % (VECTORS * VECTORS) != 0);
    const char **end = lines + BLOCK;
    for (int j = 0; j < BLOCK; j += LANES)
        for (int d = 0; d < size; d += LANES) {
            if (lines < end) UNROLL for (int i = 0; i < PER_SQUARE; i++) prefetch(*lines++);
            Floats square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = Format::read(rows[j + i] + offset, first + d);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) to[d + i][j / LANES] = square[i];
        }
}

template <class Format> void decode_values(const Addresses &rows, size_t offset, int first, int size, Decoded &to, const char **lines) {
    for (int j = 0; j < BLOCK; j++) {
        prefetch(lines[j]);
        const char *row = rows[j] + offset;
        UNROLL for (int d = 0; d < CHUNK; d += LANES)
            if (d < size) to[j][d / LANES] = Format::read(row, first + d);
    }
}

// Both halves of attention are this product: out[row] = out[row] * keep[row] + the sum of a[row][step] * b[step].
struct Product {
    Floats *out;
    int out_stride, vectors;
    const float *keep;  // Null keeps all.
    const float *a;
    int a_stride, steps;
    const Decoded &b;
    const char **lines;  // One is prefetched at each step of the first piece.

    template <int M, int N> INLINE void piece(int row, int vector) const {
        Floats sums[M][N], *to = out + row * out_stride + vector;
        const float *from = a + row * a_stride;
        const bool prefetching = row == 0 && vector == 0;
        UNROLL for (int m = 0; m < M; m++)
            UNROLL for (int n = 0; n < N; n++) sums[m][n] = to[m * out_stride + n] * (keep ? keep[row + m] : 1.f);
        for (int step = 0; step < steps; step++) {
            if (prefetching) prefetch(lines[step]);
            Floats x[N];
            UNROLL for (int n = 0; n < N; n++) x[n] = held(b[step][vector + n]);
            UNROLL for (int m = 0; m < M; m++)
                UNROLL for (int n = 0; n < N; n++) sums[m][n] = fused(splat(from[m * a_stride + step]), x[n], sums[m][n]);
        }
        UNROLL for (int m = 0; m < M; m++)
            UNROLL for (int n = 0; n < N; n++) to[m * out_stride + n] = sums[m][n];
    }

    __attribute__((noinline)) void run(int rows) const {
        constexpr int MOST_ROWS = 6;
        for (int row = 0; row < rows; row += MOST_ROWS)
            with_constant<MOST_ROWS>(rows - row, [&](auto count) __attribute__((always_inline)) {
                constexpr int M = count, N = 4 * M + 5 <= REGISTERS ? 4 : 2;
                int vector = 0;
                for (; vector + N <= vectors; vector += N) piece<M, N>(row, vector);
                for (; vector < vectors; vector++) piece<M, 1>(row, vector);
            });
    }
};

// Turns one query's scores into weights. Returns the factor by which its earlier weights shrink.
INLINE float weigh(const Op &op, Floats *scores, const uint16_t *mask, float &top, Floats &sum) {
    Floats most = splat(top), added = {};
    for (int i = 0; i < VECTORS; i++) {
        if (op.cap) scores[i] = tanh_of_doubled(scores[i]) * (op.cap * LOG2_E);
        scores[i] = fused(load_halves(mask + i * LANES), splat(LOG2_E), scores[i]);
        most = larger(most, scores[i]);
    }
    const float new_top = largest(most);
    for (int i = 0; i < VECTORS; i++) {
        scores[i] = power_of_two(scores[i] - new_top);
        added += scores[i];
    }
    const Floats keep = power_of_two(splat(top - new_top));
    top = new_top;
    sum = fused(sum, keep, added);
    return keep[0];
}

inline void clear(Softmax &softmax, const Op &op, const Tile &t) {
    softmax.top.assign(t.queries(op), LOWEST);
    softmax.sum.assign(t.queries(op), Floats{});
    softmax.out.assign(t.queries(op) * op.dv / LANES, Floats{});
}

// Never inlined, so that no two copies of it can round differently.
__attribute__((noinline)) inline void join(Softmax &whole, const Softmax &part, int vectors) {
    for (size_t i = 0; i < whole.top.size(); i++) {
        const float top = std::max(whole.top[i], part.top[i]);
        const Floats keep = power_of_two(splat(whole.top[i] - top));
        const Floats share = power_of_two(splat(part.top[i] - top));
        whole.top[i] = top;
        whole.sum[i] = fused(part.sum[i], share, whole.sum[i] * keep);
        for (size_t d = i * vectors; d < (i + 1) * vectors; d++) whole.out[d] = fused(part.out[d], share, whole.out[d] * keep);
    }
}

inline void write_result(const Op &op, const Tile &t, const Softmax &softmax) {
    const int vectors = op.dv / LANES;
    for (int i = 0; i < t.queries(op); i++) {
        const int head = t.head_of(op, i);
        // A sink takes its share of the weight, and has no value.
        const float sink = op.sinks ? ((float *)op.sinks->data)[head] * LOG2_E : -INFINITY;
        const float top = std::max(sink, softmax.top[i]);
        const float weight = power_of_two(splat(softmax.top[i] - top))[0];
        const float sum = total(softmax.sum[i]) * weight + power_of_two(splat(sink - top))[0];
        const float share = sum == 0 ? 0 : weight / sum;
        char *to = op.result->at(head, t.row_of(op, i), t.slice);
        for (int d = 0; d < vectors; d++) store(to + d * sizeof(Floats), softmax.out[i * vectors + d] * share);
    }
}

// One thread's work, and its scratch space.
class Worker {
public:
    __attribute__((noinline)) void run(const Op &op, Plan &plan, Plan::Task task) {
        const Tile &t = plan.tiles[task.tile];
        const Plan::Segment *segments = plan.segments.data() + t.first_segment;
        const bool shared = t.tasks > 1;
        read_queries(op, t);
        clear(whole, op, t);
        for (int s = task.first_segment; s < task.end_segment; s++) {
            Softmax &part = shared ? plan.partials[t.first_partial + s] : own_part;
            const int last_block = segments[task.end_segment - 1].end_block - 1;
            clear(part, op, t);
            for (int block = segments[s].first_block; block < segments[s].end_block; block++) {
                list_lines(op, t, plan.blocks[std::min(block + 1, last_block)]);
                attend(op, t, plan.blocks[block], part);
            }
            if (!shared) join(whole, part, op.dv / LANES);
        }
        if (__atomic_sub_fetch(&plan.unfinished[task.tile], 1, __ATOMIC_ACQ_REL) > 0) return;
        for (int s = 0; shared && s < t.segments; s++) join(whole, plan.partials[t.first_partial + s], op.dv / LANES);
        write_result(op, t, whole);
    }

private:
    Softmax whole, own_part;
    std::vector<Floats> queries, scores;
    std::vector<float> keep;
    std::vector<const uint16_t *> masks;  // For each row, its mask for the block.
    std::vector<uint16_t> gathered_masks;
    std::vector<const char *> lines;  // Of the next block, which is fetched a few lines at a time, in the order of memory.

    // A cap needs cap * tanh(score / cap), and `tanh_of_doubled` takes twice its argument.
    void read_queries(const Op &op, const Tile &t) {
        const int vectors = op.dk / LANES;
        const float scale = op.cap ? 2 * LOG2_E * op.scale / op.cap : LOG2_E * op.scale;
        queries.resize(t.queries(op) * vectors);
        for (int i = 0; i < t.queries(op); i++) {
            const float *query = (float *)op.q->at(t.row_of(op, i), t.head_of(op, i), t.slice);
            for (int d = 0; d < vectors; d++) queries[i * vectors + d] = load<Floats>(query + d * LANES) * scale;
        }
    }

    // Each chunk of each head prefetches two BLOCKs of lines, which is its own size in F16.
    void list_lines(const Op &op, const Tile &t, const Block &block) {
        const int chunks = (op.dk + CHUNK - 1) / CHUNK + (op.dv + CHUNK - 1) / CHUNK;
        lines.resize(2 * BLOCK * chunks * t.heads);
        const char **line = lines.data();
        for (const Tensor *kv : {op.k, op.v}) {
            Addresses rows;
            locate(op, kv, t, block, rows);
            const int head_bytes = kv->type == Tensor::F16 ? 2 * kv->ne[0] : kv->ne[0] / 32 * 34;
            const int count = (t.heads * head_bytes + LINE - 1) / LINE;
            for (const char *row : rows)
                for (int i = 0; i < count; i++) *line++ = row + i * LINE;
        }
        std::fill(line, lines.data() + lines.size(), lines[0]);
    }

    // Returns how many of the first rows see nothing of the block.
    int read_masks(const Op &op, const Tile &t, const Block &block) {
        masks.resize(t.rows);
        gathered_masks.resize(t.rows * BLOCK);
        for (int row = 0; row < t.rows; row++) {
            const uint16_t *mask = op.mask_of(t.slice, t.row + row);
            uint16_t *gathered = &gathered_masks[row * BLOCK];
            masks[row] = block.consecutive ? mask + block.keys[0] : gathered;
            if (block.consecutive) continue;
            for (int j = 0; j < BLOCK; j++) gathered[j] = block.keys[j] == NO_KEY ? MASKED : mask[block.keys[j]];
        }
        int blind = 0;
        while (std::count(masks[blind], masks[blind] + BLOCK, MASKED) == BLOCK) blind++;
        return blind;
    }

    void attend(const Op &op, const Tile &t, const Block &block, Softmax &softmax) {
        Addresses keys, values;
        Decoded decoded;
        locate(op, op.k, t, block, keys);
        locate(op, op.v, t, block, values);
        const int blind = read_masks(op, t, block);
        const int count = (t.rows - blind) * op.group;
        const char **line = lines.data();
        keep.resize(count);
        for (int head = 0; head < t.heads; head++) {
            const int first = (head * t.rows + blind) * op.group;
            scores.assign(count * VECTORS, Floats{});
            for (int d = 0; d < op.dk; d += CHUNK, line += 2 * BLOCK) {
                const int size = std::min(CHUNK, op.dk - d);
                const float *query = (float *)queries.data() + first * op.dk + d;
                with_format(op.k, [&](auto f) { decode_keys<decltype(f)>(keys, head * op.k->nb[2], d, size, decoded, line); });
                Product{scores.data(), VECTORS, VECTORS, nullptr, query, op.dk, size, decoded, line + BLOCK}.run(count);
            }
            for (int row = blind, i = 0; row < t.rows; row++)
                for (int end = i + op.group; i < end; i++)
                    keep[i] = weigh(op, &scores[i * VECTORS], masks[row], softmax.top[first + i], softmax.sum[first + i]);
            for (int d = 0; d < op.dv; d += CHUNK, line += 2 * BLOCK) {
                const int size = std::min(CHUNK, op.dv - d);
                Floats *out = &softmax.out[(first * op.dv + d) / LANES];
                const float *weights = (float *)scores.data();
                with_format(op.v, [&](auto f) { decode_values<decltype(f)>(values, head * op.v->nb[2], d, size, decoded, line); });
                Product{out, op.dv / LANES, size / LANES, keep.data(), weights, BLOCK, BLOCK, decoded, line + BLOCK}.run(count);
            }
        }
    }
};

inline bool supports(const Tensor *op) { return op->op == Tensor::FLASH_ATTN_EXT && Op(op).supported(); }
inline size_t shared_bytes(const Tensor *) { return sizeof(Plan *); }

inline void compute(const Tensor *result, const Thread &thread) {
    static thread_local Plan own_plan;
    static thread_local Worker worker;
    const Op op(result);
    // The first thread's plan stays valid, because llama.cpp has all threads meet again after the operation.
    if (thread.index == 0) {
        own_plan.make(op, thread.count);
        *(Plan **)thread.shared = &own_plan;
    }
    thread.barrier(thread.pool);
    Plan &plan = **(Plan **)thread.shared;
    for (size_t task = plan.next++; task < plan.tasks.size(); task = plan.next++) worker.run(op, plan, plan.tasks[task]);
}

}  // namespace attention
