// Flash attention on the CPU: ggml's FLASH_ATTN_EXT, with F16 or Q8_0 keys and values.
//
// llama.cpp walks the history once for every query head and every row. Here all the queries that share a KV
// head share one walk, a block of keys at a time. Scores are kept in base 2, where softmax is cheaper.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "simd.h"
#include "tensor.h"

namespace attention {

constexpr int BLOCK = 64;             // Keys that share one softmax update.
constexpr int NARROW = 8;             // Up to this many queries for a KV head, reading the keys is the cost.
constexpr int TILE = 192;             // The most queries that share one walk, with heads of up to 128.
constexpr float LOWEST = -1e30f;      // Finite, so that a query which sees no key gives zeros and not NaN.
constexpr uint16_t MASKED = 0xFC00;   // Minus infinity in F16.

struct F16 {
    static constexpr int BYTES = 2 * LANES;  // Of one vector.
    static INLINE Floats read(const char *row, unsigned at) { return load_halves(row + 2 * at); }
};
struct Q8 {  // Blocks of a scale and 32 bytes.
    static constexpr int BYTES = LANES + 1;
    static INLINE Floats read(const char *row, unsigned at) {
        const char *block = row + at / 32 * 34;
        return to_floats(load_bytes(block + 2 + at % 32)) * load_half(block);
    }
};
template <class F> INLINE void with_format(const Tensor *kv, F f) { kv->type == Tensor::F16 ? f(F16{}) : f(Q8{}); }

// Rows of one slice that see much the same keys, for a range of KV heads.
struct Tile {
    int slice, row, rows, head, heads;
    int first_block, blocks;  // Its part of Plan::visible.
    int first_partial = 0, splits = 1;
};

struct Visible {
    int number;     // Of a block.
    uint64_t keys;  // A bit for each of its keys that some row of the tile sees.
};

// A softmax in progress: for each query, the top score, the sum of weights and the weighted sum of values.
struct Partial {
    std::vector<float> top, sum;
    std::vector<Floats> out;
};

// The operation's inputs. A slice is one sequence, or a whole batch whose mask keeps the sequences apart.
struct Op {
    const Tensor *result, *q, *k, *v, *mask, *sinks, *cells;
    int dk, dv, group, keys;
    float scale, alibi, cap;

    explicit Op(const Tensor *op)
        : result(op), q(op->src[0]), k(op->src[1]), v(op->src[2]), mask(op->src[3]), sinks(op->src[4]), cells(op->src[5]),
          dk(k->ne[0]), dv(v->ne[0]), group(q->ne[2] / k->ne[2]), keys(cells ? cells->ne[0] : k->ne[1]),
          scale(load<float>(op->op_params)), alibi(load<float>(op->op_params + 1)), cap(load<float>(op->op_params + 2)) {}

    bool supported() const {
        auto readable = [](const Tensor *kv) {
            return (kv->type == Tensor::F16 || kv->type == Tensor::Q8_0) && kv->ne[0] % 16 == 0;
        };
        return q->type == Tensor::F32 && readable(k) && readable(v) && k->ne[2] == v->ne[2] && mask &&
               mask->ne[2] == 1 && mask->ne[0] == keys && alibi == 0;
    }

    // A tile's queries are numbered by KV head, then by row, then by head within the group.
    int queries(const Tile &t) const { return t.heads * t.rows * group; }
    int row_of(const Tile &t, int query) const { return t.row + query / group % t.rows; }
    int head_of(const Tile &t, int query) const { return (t.head + query / group / t.rows) * group + query % group; }
    const float *query(const Tile &t, int i) const { return (float *)q->at(row_of(t, i), head_of(t, i), t.slice); }
    float query_scale() const { return cap ? 2 * LOG2_E * scale / cap : LOG2_E * scale; }

    // cap * tanh(score / cap), given 2 * score / cap in base 2.
    INLINE Floats capped(Floats x) const { return tanh_of_doubled(x) * (cap * LOG2_E); }

    // A row's mask for one block. A last block that is short is padded in `spare`.
    const uint16_t *mask_at(int slice, int row, int block, uint16_t (&spare)[BLOCK]) const {
        auto *at = (const uint16_t *)mask->at(row, 0, slice % mask->ne[3]) + block * BLOCK;
        if (keys - block * BLOCK >= BLOCK) return at;
        std::fill(std::copy_n(at, keys - block * BLOCK, spare), spare + BLOCK, MASKED);
        return spare;
    }

    // Where a block's keys or values are, for the tile's first head. A masked cell may hold anything, and even
    // zero times infinity is NaN. So a key that no row sees is replaced by one that is seen.
    void locate(const Tensor *kv, const Tile &t, Visible block, const char **rows) const {
        const char *base = kv->at(0, t.head, t.slice / (q->ne[3] / kv->ne[3]));
        auto *cell = cells ? (const int32_t *)cells->data + t.slice * keys : nullptr;
        for (int j = 0; j < BLOCK; j++) {
            const int key = block.number * BLOCK + (block.keys >> j & 1 ? j : __builtin_ctzll(block.keys));
            rows[j] = base + (cell ? cell[key] : key) * kv->nb[1];
        }
    }
};

// Which blocks each row sees, and how the work is cut into tasks.
struct Plan {
    enum Sight : uint8_t { HIDDEN, PARTLY, WHOLLY };
    struct Task { int tile, split; };

    int rows, blocks;
    std::vector<Sight> sights;
    std::vector<Visible> visible;
    std::vector<int> unfinished;  // For each tile, how many of its tasks.
    std::vector<Tile> tiles;
    std::vector<Task> tasks;
    std::vector<Partial> partials;  // Of the tiles that are split by keys.
    std::atomic<size_t> next;

    Sight *sight(int slice, int row) { return &sights[size_t(slice * rows + row) * blocks]; }

    void make(const Op &op, int threads) {
        rows = op.q->ne[1], blocks = (op.keys + BLOCK - 1) / BLOCK, next = 0;
        sights.resize(op.q->ne[3] * rows * blocks);
        visible.clear(), tiles.clear(), tasks.clear();
        for (int slice = 0; slice < op.q->ne[3]; slice++) {
            for (int row = 0; row < rows; row++) read_mask(op, slice, row);
            for (int start = 0, end = 1; start < rows; end++) {
                if (end < rows && alike(sight(slice, end - 1), sight(slice, end))) continue;
                add_run(op, slice, start, end);
                start = end;
            }
        }
        // A tile that is more than a fair task is split by keys. That is how one KV head fills many threads.
        // There are more tasks than threads, so that a thread which is held up does not hold up the rest.
        auto work = [&](const Tile &t) { return int64_t(t.blocks) * t.heads * (t.rows * op.group + NARROW); };
        int64_t all = 1, split_tasks = 0, wanted_tasks = threads > 1 ? 2 * threads + 4 : 0;
        for (const Tile &t : tiles) all += work(t);
        unfinished.resize(tiles.size());
        for (int i = tiles.size() - 1; i >= 0; i--) {  // Later rows see more, and long tasks should start first.
            Tile &t = tiles[i];
            const int fair = 1 + work(t) * wanted_tasks / all, worth_joining = std::max(threads, t.blocks / 8);
            unfinished[i] = t.splits = std::max(1, std::min({fair, worth_joining, t.blocks}));
            t.first_partial = split_tasks;
            if (t.splits > 1) split_tasks += t.splits;
            for (int split = 0; split < t.splits; split++) tasks.push_back({i, split});
        }
        partials.resize(std::max<size_t>(partials.size(), split_tasks));
    }

    void read_mask(const Op &op, int slice, int row) {
        for (int block = 0; block < blocks; block++) {
            uint16_t spare[BLOCK], seen = 0, biased = 0;
            const uint16_t *mask = op.mask_at(slice, row, block, spare);
            for (int j = 0; j < BLOCK; j++) seen |= mask[j] ^ MASKED, biased |= mask[j];
            sight(slice, row)[block] = !seen ? HIDDEN : biased ? PARTLY : WHOLLY;
        }
    }

    uint64_t keys_seen(const Op &op, int slice, int row, int block) {
        if (sight(slice, row)[block] != PARTLY) return sight(slice, row)[block] == WHOLLY ? ~0ull : 0;
        uint16_t spare[BLOCK];
        uint64_t keys = 0;
        const uint16_t *mask = op.mask_at(slice, row, block, spare);
        for (int j = 0; j < BLOCK; j++) keys |= uint64_t(mask[j] != MASKED) << j;
        return keys;
    }

    // Neighbouring rows of one sequence differ by a block at each end at most.
    bool alike(const Sight *a, const Sight *b) const {
        int differing = 0;
        for (int block = 0; block < blocks; block++) differing += (a[block] == HIDDEN) != (b[block] == HIDDEN);
        return differing <= 2;
    }

    void add_run(const Op &op, int slice, int start, int end) {
        const int most = std::max(1, TILE * 256 / std::max(256, op.dk + op.dv) / op.group), heads = op.k->ne[2];
        for (int row = start; row < end; row += most) {
            const int count = std::min(most, end - row), first = visible.size();
            for (int block = 0; block < blocks; block++) {
                uint64_t keys = 0;
                for (int r = row; r < row + count && ~keys; r++) keys |= keys_seen(op, slice, r, block);
                if (keys) visible.push_back({block, keys});
            }
            // A cell holds all its heads side by side, so a narrow tile takes them all and reads memory in order.
            const int together = count * op.group <= NARROW ? heads : 1;
            for (int head = 0; head < heads; head += together)
                tiles.push_back({slice, row, count, head, together, first, int(visible.size()) - first});
        }
    }
};

// One head's keys or values for a block. Arithmetic on them is spread with prefetches of the next block.
struct Block {
    const char *rows[BLOCK], *coming[BLOCK], *ahead = nullptr;
    size_t offset = 0;

    Block(const Op &op, const Tensor *kv, const Tile &t, const Visible *block, const Visible *end) {
        op.locate(kv, t, *block, rows), op.locate(kv, t, block[block + 1 < end], coming);
    }
    // While the heads take their turns, the next block is fetched in the order of memory, a share for each.
    // The kernels prefetch as many bytes from `ahead` on as they have read themselves.
    void choose(int head, int heads, size_t bytes) {
        offset = head * bytes, ahead = coming[head * BLOCK / heads] + head * BLOCK % heads * bytes;
    }
    INLINE const char *row(int j) const { return rows[j] + offset; }
};

// ---- Narrow tiles: a vector holds part of one key, which is used straight from the cache for R queries.

// Each query's products with N keys, folded until N == LANES leaves one score in each lane.
template <class Format, int R, int N> INLINE void dots(const Floats *q, int vectors, const Block &k, int j, Floats (&out)[R]) {
    Floats a[R] = {}, b[R] = {};
    if constexpr (N > 2) {
        dots<Format, R, N / 2>(q, vectors, k, j, a), dots<Format, R, N / 2>(q, vectors, k, j + N / 2, b);
    } else {
        for (int d = 0; d < vectors; d++) {
            prefetch(k.ahead + (j * vectors + 2 * d) * Format::BYTES);
            const Floats x = Format::read(k.row(j), d * LANES), y = Format::read(k.row(j + 1), d * LANES);
            for (int r = 0; r < R; r++) {
                const Floats query = held(q[r * vectors + d]);
                a[r] += query * x, b[r] += query * y;
            }
        }
    }
    for (int r = 0; r < R; r++) out[r] = fold(a[r], b[r]);
}

template <class Format, int R, int W>
INLINE void add_values(Floats *out, int vectors, int d, const Block &v, const float *weights, const float *keep) {
    Floats sums[R][W];
    for (int r = 0; r < R; r++) for (int w = 0; w < W; w++) sums[r][w] = out[r * vectors + d + w] * keep[r];
    for (int j = 0; j < BLOCK; j++) {
        for (int w = 0; w < W; w++) {
            if (w * Format::BYTES % 64 < Format::BYTES) prefetch(v.ahead + (d * BLOCK + j * W + w) * Format::BYTES);
            const Floats x = Format::read(v.row(j), (d + w) * LANES);
            for (int r = 0; r < R; r++) sums[r][w] += x * weights[r * BLOCK + j];
        }
    }
    for (int r = 0; r < R; r++) for (int w = 0; w < W; w++) out[r * vectors + d + w] = sums[r][w];
}

template <int R>
void attend_narrow(const Op &op, const Floats *q, const uint16_t **masks, const Block &k, const Block &v, Partial &p, int first) {
    constexpr int VECTORS = BLOCK / LANES, W = R * 4 + 4 < REGISTERS ? 4 : 2;
    Floats scores[R][VECTORS];
    with_format(op.k, [&](auto format) {
        for (int i = 0; i < VECTORS; i++) {
            Floats some[R];
            dots<decltype(format), R, LANES>(q, op.dk / LANES, k, i * LANES, some);
            for (int r = 0; r < R; r++) scores[r][i] = some[r];
        }
    });
    float keep[R];
    for (int r = 0; r < R; r++) {
        Floats most = splat(p.top[first + r]), sum = {}, *s = scores[r];
        for (int i = 0; i < VECTORS; i++)
            most = larger(most, s[i] = (op.cap ? op.capped(s[i]) : s[i]) + load_halves(masks[r] + i * LANES) * LOG2_E);
        const float top = largest(most);
        for (int i = 0; i < VECTORS; i++) sum += s[i] = power_of_two(s[i] - top);
        keep[r] = power_of_two(splat(p.top[first + r] - top))[0];
        p.top[first + r] = top, p.sum[first + r] = p.sum[first + r] * keep[r] + total(sum);
    }
    with_format(op.v, [&](auto format) {
        const int vectors = op.dv / LANES;
        Floats *out = &p.out[first * vectors];
        int d = 0;
        for (; d + W <= vectors; d += W) add_values<decltype(format), R, W>(out, vectors, d, v, (float *)scores, keep);
        for (; d < vectors; d++) add_values<decltype(format), R, 1>(out, vectors, d, v, (float *)scores, keep);
    });
}

inline void run_narrow(const Op &op, const Tile &t, const Visible *block, const Visible *end, Partial &p) {
    static thread_local std::vector<Floats> q;
    const int count = t.rows * op.group, vectors = op.dk / LANES;
    q.resize(op.queries(t) * vectors);
    for (int i = 0; i < op.queries(t); i++)
        for (int d = 0; d < vectors; d++) q[i * vectors + d] = load<Floats>(op.query(t, i) + d * LANES) * op.query_scale();
    for (; block < end; block++) {
        Block k(op, op.k, t, block, end), v(op, op.v, t, block, end);
        uint16_t spare[NARROW][BLOCK];
        const uint16_t *masks[NARROW];
        for (int i = 0; i < count; i++) masks[i] = op.mask_at(t.slice, op.row_of(t, i), block->number, spare[i]);
        for (int head = 0; head < t.heads; head++) {
            k.choose(head, t.heads, op.k->nb[2]), v.choose(head, t.heads, op.v->nb[2]);
            for (int i = 0; i < count; i += 4)
                with_constant<4>(count - i, [&](auto R) {
                    attend_narrow<R>(op, &q[(head * count + i) * vectors], masks + i, k, v, p, head * count + i);
                });
        }
    }
}

// ---- Wide tiles: a vector holds one number for each of LANES queries. Both halves of attention are then plain
// matrix products, and softmax needs no sums across lanes. A panel is N such vectors side by side.

constexpr int PANEL = REGISTERS == 16 ? 3 : 4;

// out[i] = out[i] * keep + the sum over steps of a[i, step] * b[step], where each item of b and out is a panel.
// Meanwhile it prefetches the next block, which the first panel does for them all.
template <int N> INLINE void product(Floats *out, const Floats *keep, int count, const float *a, int a_item, int a_step,
                                     const Floats *b, int steps, const Block &block, int prefetch_bytes) {
    constexpr int M = N * 8 < REGISTERS - 8 || N == 1 ? 8 : 4;
    for (int i = 0; i < count; i += M) {
        Floats sums[M][N];
        for (int m = 0; m < M; m++) {
            for (int at = 0; at < prefetch_bytes && i < BLOCK; at += 64) prefetch(block.coming[i + m] + at);
            for (int n = 0; n < N; n++) sums[m][n] = keep ? out[(i + m) * N + n] * keep[n] : Floats{};
        }
        for (int step = 0; step < steps; step++)
            for (int n = 0; n < N; n++) {
                const Floats x = held(b[step * N + n]);
                for (int m = 0; m < M; m++) sums[m][n] += a[(i + m) * a_item + step * a_step] * x;
            }
        for (int m = 0; m < M; m++) for (int n = 0; n < N; n++) out[(i + m) * N + n] = sums[m][n];
    }
}

struct Wide {
    std::vector<Floats> q, out, top, sum, keys, values;
    Floats bias[BLOCK * PANEL];

    template <int N> void attend(const Op &op, int first, bool biased, const Block &k, const Block &v) {
        Floats scores[BLOCK * N], most[N], keep[N], added[N] = {};
        product<N>(scores, nullptr, BLOCK, (float *)keys.data(), op.dk, 1, &q[first * op.dk], op.dk, k, first ? 0 : 2 * op.dk);
        if (op.cap) for (Floats &score : scores) score = op.capped(score);
        if (biased) for (int i = 0; i < BLOCK * N; i++) scores[i] += bias[i];
        for (int n = 0; n < N; n++) most[n] = top[first + n];
        for (int j = 0; j < BLOCK; j++) for (int n = 0; n < N; n++) most[n] = larger(most[n], scores[j * N + n]);
        for (int j = 0; j < BLOCK; j++)
            for (int n = 0; n < N; n++) added[n] += scores[j * N + n] = power_of_two(scores[j * N + n] - most[n]);
        for (int n = 0; n < N; n++) {
            keep[n] = power_of_two(top[first + n] - most[n]);
            top[first + n] = most[n], sum[first + n] = sum[first + n] * keep[n] + added[n];
        }
        product<N>(&out[first * op.dv], keep, op.dv, (float *)values.data(), 1, op.dv, scores, BLOCK, v, first ? 0 : 2 * op.dv);
    }

    static void decode(const Tensor *kv, const Block &from, std::vector<Floats> &to) {
        const int vectors = kv->ne[0] / LANES;
        to.resize(BLOCK * vectors);
        with_format(kv, [&](auto format) {
            for (int j = 0; j < BLOCK; j++)
                for (int d = 0; d < vectors; d++) to[j * vectors + d] = format.read(from.row(j), d * LANES);
        });
    }

    void run(const Op &op, Plan &plan, const Tile &t, const Visible *block, const Visible *end, Partial &p) {
        const int count = op.queries(t), vectors = (count + LANES - 1) / LANES;
        // Calls f(d, number) with the `size` numbers that query i has in `panels`.
        auto each = [&](std::vector<Floats> &panels, int size, int i, auto f) {
            const int first = i / LANES / PANEL * PANEL, width = std::min(PANEL, vectors - first) * LANES;
            float *numbers = (float *)&panels[first * size] + i - first * LANES;
            for (int d = 0; d < size; d++) f(d, numbers[d * width]);
        };
        q.assign(vectors * op.dk, Floats{}), out.assign(vectors * op.dv, Floats{});
        top.assign(vectors, splat(LOWEST)), sum.assign(vectors, Floats{});
        for (int i = 0; i < count; i++)
            each(q, op.dk, i, [from = op.query(t, i), scale = op.query_scale()](int d, float &x) { x = from[d] * scale; });
        for (; block < end; block++) {
            const Block k(op, op.k, t, block, end), v(op, op.v, t, block, end);
            decode(op.k, k, keys), decode(op.v, v, values);
            for (int first = 0; first < vectors; first += PANEL) {
                const int n = std::min(PANEL, vectors - first), from = first * LANES, to = std::min(count, from + n * LANES);
                bool seen = false, biased = false;
                for (int row = op.row_of(t, from), last = op.row_of(t, to - 1); row <= last; row++) {
                    const Plan::Sight sight = plan.sight(t.slice, row)[block->number];
                    seen |= sight != Plan::HIDDEN, biased |= sight != Plan::WHOLLY;
                }
                if (!seen) continue;
                for (int i = 0; biased && i < n * LANES; i++) {
                    uint16_t spare[BLOCK];
                    const uint16_t *mask = op.mask_at(t.slice, op.row_of(t, std::min(from + i, to - 1)), block->number, spare);
                    for (int j = 0; j < BLOCK; j++) ((float *)bias)[j * n * LANES + i] = load_half(mask + j) * LOG2_E;
                }
                with_constant<PANEL>(n, [&](auto N) { attend<N>(op, first, biased, k, v); });
            }
        }
        for (int i = 0; i < count; i++) {
            p.top[i] = top[i / LANES][i % LANES], p.sum[i] = sum[i / LANES][i % LANES];
            each(out, op.dv, i, [to = (float *)p.out.data() + i * op.dv](int d, float &x) { to[d] = x; });
        }
    }
};

// Joins a tile's partials in a fixed order, so the result does not depend on which thread ran which.
inline void finish(const Op &op, const Tile &t, const Partial *parts) {
    const int vectors = op.dv / LANES;
    for (int i = 0; i < op.queries(t); i++) {
        const int head = op.head_of(t, i);
        // A sink takes its share of the weight, and has no value.
        const float sink = op.sinks ? ((float *)op.sinks->data)[head] * LOG2_E : -INFINITY;
        float top = sink, sum = 0;
        for (int s = 0; s < t.splits; s++) top = std::max(top, parts[s].top[i]);
        auto weight = [&](float score) { return power_of_two(splat(score - top))[0]; };
        for (int s = 0; s < t.splits; s++) sum += parts[s].sum[i] * weight(parts[s].top[i]);
        sum += weight(sink);
        char *to = op.result->at(head, op.row_of(t, i), t.slice);
        for (int s = 0; s < t.splits; s++) {
            const float share = sum == 0 ? 0 : weight(parts[s].top[i]) / sum;
            for (int d = 0; d < vectors; d++) {
                const Floats x = parts[s].out[i * vectors + d] * share + (s ? load<Floats>(to + d * sizeof x) : Floats{});
                memcpy(to + d * sizeof x, &x, sizeof x);
            }
        }
    }
}

inline bool supports(const Tensor *op) { return op->op == Tensor::FLASH_ATTN_EXT && Op(op).supported(); }
inline size_t shared_bytes(const Tensor *) { return sizeof(Plan *); }

inline void compute(const Tensor *result, const Thread &thread) {
    static thread_local Plan own_plan;
    static thread_local Partial own_partial;
    static thread_local Wide wide;
    const Op op(result);
    // The first thread's plan stays valid, because llama.cpp has all threads meet again after the operation.
    if (thread.index == 0) own_plan.make(op, thread.count), *(Plan **)thread.shared = &own_plan;
    thread.barrier(thread.pool);
    Plan &plan = **(Plan **)thread.shared;
    for (size_t i; (i = plan.next++) < plan.tasks.size();) {
        const auto [tile, split] = plan.tasks[i];
        const Tile &t = plan.tiles[tile];
        Partial *parts = t.splits > 1 ? &plan.partials[t.first_partial] : &own_partial, &p = parts[split];
        p.top.assign(op.queries(t), LOWEST), p.sum.assign(op.queries(t), 0);
        p.out.assign(op.queries(t) * op.dv / LANES, Floats{});
        const Visible *blocks = plan.visible.data() + t.first_block;
        const Visible *first = blocks + t.blocks * split / t.splits, *end = blocks + t.blocks * (split + 1) / t.splits;
        if (t.rows * op.group <= NARROW) run_narrow(op, t, first, end, p);
        else wide.run(op, plan, t, first, end, p);
        if (__atomic_sub_fetch(&plan.unfinished[tile], 1, __ATOMIC_ACQ_REL) == 0) finish(op, t, parts);
    }
}

}  // namespace attention
