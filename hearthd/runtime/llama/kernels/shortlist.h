// The output matrix's product, exact only for the tokens that can be among the best. shortlist.py is the other half.
//
// A coarse copy has two bits for each weight. It estimates every logit, and knows how far off each estimate may be.
// The true weights then score each row whose estimate could reach the best ones. The rest keep their estimates.
//
// A few directions carry much of every row, and two bits would lose the rest beside them. So the mean row and the main
// directions are kept exactly. What remains is rotated at random, which makes the errors small, even and normal.
#pragma once

#include <cmath>
#include <functional>

#include "matmul.h"

#if LANES > 4
namespace shortlist {

constexpr int DIRECTIONS = 32;
constexpr int ROUNDS = 3;           // Of shuffling and mixing, in the rotation.
constexpr int MIXED = 64;           // Numbers that one round mixes with each other.
constexpr float DEVIATIONS = 5.5f;  // A normal error is beyond this once in 50 million.
constexpr float ROUNDING = 0.05f;   // Of a logit, for what the coordinates lose in F16.
constexpr int STRIPE = 1024;        // Rows. Threads take stripes in turn, because the likely tokens have low numbers.
constexpr int MOST_TOKENS = 8;      // For more, scoring each one's rows would cost as much as the whole matrix.

// LANES rows of the coarse copy. A vector of codes follows for each 16 columns: byte b of a row's word holds
// columns b, b + 4, b + 8 and b + 12.
struct Tile {
    Floats scale;
    uint16_t coordinates[DIRECTIONS][LANES];  // F16.

    const Words *codes() const { return (const Words *)(this + 1); }
    static size_t bytes(int columns) { return sizeof(Tile) + columns / 16 * sizeof(Words); }
};

// shortlist.py owns this, and attaches it to the output matrix.
struct Shortlist {
    const float *mean, *directions;
    const int32_t *order;  // For each round, a permutation of the columns,
    const float *signs;    // and a sign for each.
    float *errors;         // For each row, its estimate's standard deviation if the activations' rest has length 1.
    char *tiles;
    int32_t columns;
    int32_t exact;  // How many of the best logits must be exact. 0 asks for the whole matrix.
    int32_t audit;  // Score every row, and count those that the estimates would have missed.
    std::atomic<int64_t> missed, scored;

    Tile &tile_of(int row) const { return *(Tile *)(tiles + row / LANES * Tile::bytes(columns)); }
};

inline float dot_product(const float *a, const float *b, int size) {
    Floats sums[4] = {};
    for (int i = 0; i < size; i += 4 * LANES)
        UNROLL for (int j = 0; j < 4; j++) sums[j] += load<Floats>(a + i + j * LANES) * load<Floats>(b + i + j * LANES);
    return total(sums[0] + sums[1] + sums[2] + sums[3]);
}

// A random rotation: each round shuffles the numbers, flips some signs and applies Hadamard's transform.
inline void rotate(const Shortlist &list, std::vector<float> &x) {
    static thread_local std::vector<float> spare;
    const int size = list.columns;
    spare.resize(size);
    for (int round = 0; round < ROUNDS; round++) {
        const int32_t *order = list.order + round * size;
        const float *signs = list.signs + round * size;
        float *mixed = spare.data();
        for (int i = 0; i < size; i++) mixed[i] = x[order[i]] * signs[i] / 8;  // 8 is the root of MIXED.
        for (int half = size / 2; half >= size / MIXED; half /= 2)
            for (float *a = mixed; a < mixed + size; a += 2 * half)
                for (int i = 0; i < half; i++) {
                    const float sum = a[i] + a[i + half];
                    a[i + half] = a[i] - a[i + half];
                    a[i] = sum;
                }
        x.swap(spare);
    }
}

// Takes the main directions out of x, and rotates the rest. Rows and activations both go through this.
inline void split(const Shortlist &list, std::vector<float> &x, float (&coordinates)[DIRECTIONS]) {
    const int size = list.columns;
    for (int k = 0; k < DIRECTIONS; k++) {
        const float *direction = list.directions + k * size;
        const float coordinate = dot_product(direction, x.data(), size);
        for (int i = 0; i < size; i++) x[i] -= coordinate * direction[i];
        coordinates[k] = coordinate;
    }
    rotate(list, x);
}

// A code c stands for (c - 1.5) * scale. The scale leaves the error at right angles to the row, so no estimate is biased.
inline void encode(const Shortlist &list, int row, const float *weights) {
    static thread_local std::vector<float> rest, levels;
    const int size = list.columns, lane = row % LANES;
    Tile &tile = list.tile_of(row);
    float coordinates[DIRECTIONS];
    rest.resize(size);
    levels.resize(size);
    for (int i = 0; i < size; i++) rest[i] = weights[i] - list.mean[i];
    split(list, rest, coordinates);
    for (int k = 0; k < DIRECTIONS; k++) tile.coordinates[k][lane] = _cvtss_sh(coordinates[k], 0);

    const float squares = dot_product(rest.data(), rest.data(), size);
    const float step = std::sqrt(squares / size);  // For normal numbers, the best step is their deviation.
    for (int i = 0; i < size; i++) levels[i] = (rest[i] > -step) + (rest[i] > 0) + (rest[i] > step) - 1.5f;
    const float scale = squares > 0 ? squares / dot_product(levels.data(), rest.data(), size) : 0;
    const float error_squares = scale * scale * dot_product(levels.data(), levels.data(), size) - squares;
    tile.scale[lane] = scale;
    list.errors[row] = std::sqrt(std::max(0.f, error_squares) / size);
    for (int first = 0; first < size; first += 16) {
        uint32_t word = 0;
        for (int i = 0; i < 16; i++) word |= uint32_t(levels[first + i] + 1.5f) << (i % 4 * 8 + i / 4 * 2);
        ((uint32_t *)tile.codes())[first / 16 * LANES + lane] = word;
    }
}

// One token's activations, as the coarse copy takes them.
struct Query {
    float from_mean, coordinates[DIRECTIONS];
    float length;          // Of the rest,
    float scale, offset;   // which is rounded to bytes. The offset cancels the codes' 1.5.
    std::vector<uint32_t> words;

    // From the rounded activations, since those are what the true weights will meet.
    void read(const Shortlist &list, const matmul::Group *groups, int tokens) {
        static thread_local std::vector<float> x;
        const int size = list.columns;
        x.resize(size);
        for (int g = 0; g < size / 32; g++) {
            const matmul::Group &group = groups[g / matmul::GROUPS * tokens * matmul::GROUPS + g % matmul::GROUPS];
            for (int i = 0; i < 32; i++) x[32 * g + i] = ((const int8_t *)group.bytes)[i] * group.scale;
        }
        from_mean = dot_product(list.mean, x.data(), size);
        split(list, x, coordinates);
        length = std::sqrt(dot_product(x.data(), x.data(), size));
        Floats most = splat(1e-30f);
        for (int i = 0; i < size; i += LANES) most = larger(most, magnitude(load<Floats>(&x[i])));
        scale = largest(most) / 127;
        words.resize(size / 4);
        int8_t *bytes = (int8_t *)words.data();
        for (int i = 0; i < size; i += 16) {
            Floats sixteen[16 / LANES];
            memcpy(sixteen, &x[i], sizeof sixteen);
            store(bytes + i, matmul::to_bytes(sixteen, 1 / scale));
        }
        int sum = 0;
        for (int i = 0; i < size; i++) sum += bytes[i];
        offset = -1.5f * sum;
    }
};

template <int N> INLINE void estimate(const Shortlist &list, int row, const Query *queries, const Tensor *op) {
    // Chains of dot products that do not wait for each other. Without VNNI, each must be widened before it overflows.
    constexpr int CHAINS = N <= 2 ? 4 : N * 2 + 4 < REGISTERS ? 2 : 1, STEPS = formats::VNNI ? 1 << 20 : 8;
    constexpr int AHEAD = 8192;  // Bytes.
    const Tile &tile = list.tile_of(row);
    const int vectors = list.columns / 16;
    const uint32_t *words[N];
    Floats sums[N];
    Ints dots[N] = {};
    UNROLL for (int n = 0; n < N; n++) {
        words[n] = queries[n].words.data();
        sums[n] = splat(queries[n].from_mean);
    }
    for (size_t at = 0; at < sizeof tile; at += 64) prefetch_near((const char *)&tile + at + AHEAD);
    for (int k = 0; k < DIRECTIONS; k++) {
        const Floats coordinates = load_halves(tile.coordinates[k]);
        UNROLL for (int n = 0; n < N; n++) sums[n] += coordinates * queries[n].coordinates[k];
    }
    for (int first = 0; first < vectors; first += STEPS) {
        Ints chains[N][CHAINS] = {};
        for (int v = first; v < std::min(vectors, first + STEPS); v++) {
            prefetch_near((const char *)(tile.codes() + v) + AHEAD);
            UNROLL for (int pair = 0; pair < 4; pair++) {
                const Words codes = held(formats::bits(tile.codes()[v], 2 * pair, 2));
                UNROLL for (int n = 0; n < N; n++) {
                    Ints &chain = chains[n][pair % CHAINS];
                    chain = matmul::dot<3>(chain, codes, words[n][4 * v + pair] + Words{});
                }
            }
        }
        UNROLL for (int n = 0; n < N; n++)
            UNROLL for (int c = 0; c < CHAINS; c++) dots[n] += formats::VNNI ? chains[n][c] : matmul::widened(chains[n][c]);
    }
    UNROLL for (int n = 0; n < N; n++) {
        const Floats rest = (to_floats(dots[n]) + queries[n].offset) * tile.scale * queries[n].scale;
        store((float *)op->row(n) + row, sums[n] + rest);
    }
}

// One thread's part of one product.
class Worker {
public:
    Worker(const Tensor *op, const Thread &thread, Shortlist &list) : op(op), w(op->src[0]), thread(thread), list(list) {}

    void run() {
        static thread_local Query queries[MOST_TOKENS];
        const int tokens = op->rows();
        matmul::quantize(op, thread);
        thread.barrier(thread.pool);
        for (int token = 0; token < tokens; token++) queries[token].read(list, matmul::quantized(thread) + token * matmul::GROUPS, tokens);
        with_constant<MOST_TOKENS>(tokens, [&](auto count) {
            each_tile([&](int row) __attribute__((always_inline)) { estimate<count>(list, row, queries, op); });
        });
        for (int token = 0; token < tokens; token++) score_the_favourites(token);
        thread.barrier(thread.pool);
        for (int token = 0; token < tokens; token++) score_all_within_reach(token, queries[token].length);
    }

    // Some more than are asked for, so that the best true scores among them are nearly the best of all.
    static int favourites(int exact, int threads) { return (2 * exact / threads / LANES + 1) * LANES; }

private:
    const Tensor *op, *w;
    const Thread &thread;
    Shortlist &list;
    std::vector<int> chosen;    // Rows,
    std::vector<float> scores;  // and their true scores.

    template <class F> INLINE void each_tile(F f) const {
        const int rows = w->ne[1];
        for (int stripe = thread.index * STRIPE; stripe < rows; stripe += thread.count * STRIPE)
            for (int row = stripe; row < std::min(rows, stripe + STRIPE); row += LANES) f(row);
    }

    // All the threads' true scores of their favourites, for one token.
    float *shared_scores(int token) const {
        float *all = (float *)((char *)thread.shared + matmul::shared_bytes(op));
        return all + token * thread.count * favourites(list.exact, thread.count);
    }

    void score_the_favourites(int token) {
        const float *estimates = (float *)op->row(token);
        const int count = favourites(list.exact, thread.count);
        std::vector<std::pair<float, int>> best(count, {-INFINITY, -1});  // A heap with the worst on top.
        each_tile([&](int row) {
            for (unsigned lanes = lanes_over(load<Floats>(estimates + row), best[0].first); lanes; lanes &= lanes - 1) {
                const int found = row + __builtin_ctz(lanes);
                if (estimates[found] <= best[0].first) continue;
                std::pop_heap(best.begin(), best.end(), std::greater<>());
                best.back() = {estimates[found], found};
                std::push_heap(best.begin(), best.end(), std::greater<>());
            }
        });
        chosen.clear();
        for (auto [_, row] : best)
            if (row >= 0) chosen.push_back(row);
        score_chosen(token);
        float *shared = shared_scores(token) + thread.index * count;
        std::fill_n(shared, count, -INFINITY);
        std::copy_n(scores.begin(), chosen.size(), shared);
    }

    // At least `exact` rows truly reach the bar. So a row that cannot reach it is not among the best.
    void score_all_within_reach(int token, float length) {
        float *logits = (float *)op->row(token);
        scores.assign(shared_scores(token), shared_scores(token + 1));
        std::nth_element(scores.begin(), scores.begin() + list.exact - 1, scores.end(), std::greater<>());
        const float bar = scores[list.exact - 1] - ROUNDING, margin = DEVIATIONS * length;
        chosen.clear();
        each_tile([&](int row) {
            const Floats reach = load<Floats>(logits + row) + load<Floats>(list.errors + row) * margin;
            unsigned lanes = list.audit ? (1u << LANES) - 1 : lanes_over(reach, bar);
            for (; lanes; lanes &= lanes - 1) chosen.push_back(row + __builtin_ctz(lanes));
        });
        score_chosen(token);
        int missed = 0;
        for (size_t i = 0; i < chosen.size(); i++) {
            const int row = chosen[i];
            missed += list.audit && scores[i] >= bar + ROUNDING && logits[row] + list.errors[row] * margin <= bar;
            logits[row] = scores[i];
        }
        list.missed += missed;
        list.scored += chosen.size();
    }

    // The rows are copied together, a tile at a time, and go through the usual kernel. That makes a score the same bits.
    void score_chosen(int token) {
        static thread_local std::vector<char> gathered;
        const size_t bytes = w->nb[1], count = chosen.size();
        gathered.resize(LANES * bytes);
        scores.resize(count + LANES);
        for (size_t first = 0; first < count; first += LANES) {
            for (size_t i = first; i < std::min(count, first + LANES); i++) {
                const char *coming = w->at(chosen[std::min(i + LANES / 2, count - 1)]);
                for (size_t at = 0; at < bytes; at += 64) prefetch_near(coming + at);
                memcpy(&gathered[(i - first) * bytes], w->at(chosen[i]), bytes);
            }
            const matmul::Use use = {token * matmul::GROUPS * sizeof(matmul::Group), &scores[first]};
            matmul::format_of(w)->narrow({gathered.data(), gathered.data(), bytes, 0, list.columns / 32, (char *)matmul::quantized(thread),
                                          op->rows() * matmul::GROUPS * sizeof(matmul::Group), &use, 1});
        }
    }
};

inline Shortlist *attached_to(const Tensor *op) { return (Shortlist *)op->src[0]->attachment; }

inline bool supports(const Tensor *op) {
    return op->op == Tensor::MUL_MAT && attached_to(op) && attached_to(op)->exact && op->rows() <= MOST_TOKENS && matmul::supports(op);
}

inline size_t shared_bytes(const Tensor *op) {
    constexpr int MOST_THREADS = 512;  // GGML_MAX_N_THREADS.
    const size_t most_favourites = 2 * attached_to(op)->exact + MOST_THREADS * LANES;
    return matmul::shared_bytes(op) + op->rows() * most_favourites * sizeof(float);
}

inline void compute(const Tensor *op, const Thread &thread) { Worker(op, thread, *attached_to(op)).run(); }

}  // namespace shortlist
#endif
