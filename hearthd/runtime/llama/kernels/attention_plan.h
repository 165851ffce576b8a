// Cuts one FLASH_ATTN_EXT into tasks.
//
// Keys are taken in the order of their positions, in blocks and segments whose borders are at fixed positions. So a
// query sums the same numbers in the same order, whatever else is in the batch and wherever its cells lie in the pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <vector>

#include "simd.h"
#include "tensor.h"

namespace attention {

constexpr int BLOCK = 64;            // Positions that share one softmax update.
constexpr int SEGMENT = 4;           // Blocks whose softmax is computed apart, so that threads can share a long history.
constexpr int NARROW = 32;           // Up to this many queries for a KV head, reading the keys is much of the cost.
constexpr int TILE = 192;            // The most queries that share one walk, with heads of up to 128.
constexpr uint16_t MASKED = 0xFC00;  // Minus infinity in F16.
constexpr int NO_KEY = -1;

using Positions = std::vector<int32_t>;  // Of each cell in the pool. plugin.cpp attaches them to the pool's keys.

// The operation's inputs. A slice is one sequence, or a whole batch whose mask keeps the sequences apart.
// A key is a column of the mask.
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

    int cell_of(int slice, int key) const { return cells ? ((const int32_t *)cells->data)[slice * keys + key] : key; }
    const uint16_t *mask_of(int slice, int row) const { return (const uint16_t *)mask->at(row, 0, slice % mask->ne[3]); }
    const Positions *positions() const { return k->view_src ? (const Positions *)k->view_src->attachment : nullptr; }
};

// The keys at BLOCK positions. Where no row of the tile sees one, there is NO_KEY.
struct Block {
    int keys[BLOCK];
    int some_key;
    bool consecutive;
};

// Rows of one sequence, for a range of KV heads. Its queries are numbered by KV head, then by row, then within the group.
struct Tile {
    int slice, row, rows, head, heads;
    int first_segment, segments;
    int first_partial = 0, tasks = 1;

    int queries(const Op &op) const { return heads * rows * op.group; }
    int row_of(const Op &op, int query) const { return row + query / op.group % rows; }
    int head_of(const Op &op, int query) const { return (head + query / op.group / rows) * op.group + query % op.group; }
};

// A softmax in progress: for each query, the top score, the sums of weights and the weighted sum of values.
struct Softmax {
    std::vector<float> top;
    std::vector<Floats> sum, out;
};

class Plan {
public:
    struct Segment { int first_block, end_block; };
    struct Task { int tile, first_segment, end_segment; };

    std::vector<Block> blocks;
    std::vector<Segment> segments;
    std::vector<Tile> tiles;
    std::vector<Task> tasks;
    std::vector<int> unfinished;    // For each tile, how many of its tasks.
    std::vector<Softmax> partials;  // One for each segment of the tiles that have several tasks.
    std::atomic<size_t> next;

    void make(const Op &op, int threads) {
        blocks.clear();
        segments.clear();
        tiles.clear();
        const int rows = op.q->ne[1];
        for (int slice = 0; slice < op.q->ne[3]; slice++) {
            read_positions(op, slice);
            for (int start = 0, end = 1; start < rows; end++) {
                if (end < rows && follows(op.mask_of(slice, end - 1), op.mask_of(slice, end))) continue;
                add_tiles(op, slice, start, end, threads);
                start = end;
            }
        }
        make_tasks(op, threads);
    }

private:
    std::vector<int> positions, slots, key_in_slot, seen_keys;
    std::vector<uint16_t> seen;

    // Without a pool, as in an encoder, the keys are in order already.
    void read_positions(const Op &op, int slice) {
        const Positions *of_cells = op.positions();
        positions.resize(op.keys);
        for (int key = 0; key < op.keys; key++)
            positions[key] = of_cells ? (*of_cells)[std::max(0, op.cell_of(slice, key))] : key;
    }

    // Whether a row is of the same sequence as the one before. Only then does it see that row's latest key.
    bool follows(const uint16_t *before, const uint16_t *mask) const {
        int latest = -1, latest_shared = -1;
        for (size_t key = 0; key < positions.size(); key++) {
            const int position = positions[key] | -(before[key] == MASKED);  // -1 if it is masked.
            latest = std::max(latest, position);
            latest_shared = std::max(latest_shared, position | -(mask[key] == MASKED));
        }
        return latest_shared == latest;
    }

    void add_tiles(const Op &op, int slice, int start, int end, int threads) {
        const int heads = op.k->ne[2];
        const int rows_in_cache = (op.dk + op.dv > 256 ? TILE / 2 : TILE) / op.group;
        const int rows_for_all_threads = std::max(NARROW / op.group, ((end - start) * heads - 1) / (2 * threads) + 1);
        const int most_rows = std::max(1, std::min(rows_in_cache, rows_for_all_threads));
        for (int row = start; row < end; row += most_rows) {
            const int rows = std::min(most_rows, end - row), first_segment = segments.size();
            find_seen_keys(op, slice, row, rows);
            if (!seen_keys.empty()) add_blocks();
            const int count = segments.size() - first_segment;
            // A cell holds its heads side by side, so a narrow tile takes many and reads memory in order.
            int together = 1;
            if (rows * op.group <= NARROW) together = count >= 2 * threads ? heads : std::max(1, heads / threads);
            for (int head = 0; head < heads; head += together)
                tiles.push_back({slice, row, rows, head, std::min(together, heads - head), first_segment, count});
        }
    }

    void find_seen_keys(const Op &op, int slice, int first_row, int rows) {
        const int keys = op.keys;
        seen.assign(keys, 0);
        for (int row = first_row; row < first_row + rows; row++) {
            const uint16_t *mask = op.mask_of(slice, row);
            for (int key = 0; key < keys; key++) seen[key] |= mask[key] ^ MASKED;
        }
        seen_keys.resize(keys);
        int count = 0;
        for (int key = 0; key < keys; key++) {
            seen_keys[count] = key;
            count += seen[key] != 0;
        }
        seen_keys.resize(count);
    }

    // A counting sort. A key's slot is its position, unless keys share a position, as an M-RoPE picture's do.
    // Returns the number of the block with which `key_in_slot` begins.
    int sort_seen_keys() {
        int lowest = INT_MAX, highest = 0;
        for (int key : seen_keys) {
            lowest = std::min(lowest, positions[key]);
            highest = std::max(highest, positions[key]);
        }
        const int origin = lowest / BLOCK * BLOCK;
        slots.assign(highest + 1 - origin, 0);
        for (int key : seen_keys) slots[positions[key] - origin]++;
        int end = 0;
        for (int position = 0; position <= highest - origin; position++) {
            const int sharing = slots[position];
            slots[position] = std::max(end, position);
            end = slots[position] + sharing;
        }
        key_in_slot.assign((end + BLOCK - 1) / BLOCK * BLOCK, NO_KEY);
        for (int key : seen_keys) key_in_slot[slots[positions[key] - origin]++] = key;
        return origin / BLOCK;
    }

    void add_blocks() {
        const int first_number = sort_seen_keys();
        int open_segment = -1;
        for (size_t slot = 0; slot < key_in_slot.size(); slot += BLOCK) {
            Block block;
            block.some_key = NO_KEY;
            int strays = 0;
            for (int j = 0; j < BLOCK; j++) {
                block.keys[j] = key_in_slot[slot + j];
                block.some_key = std::max(block.some_key, block.keys[j]);
                strays += block.keys[j] != key_in_slot[slot] + j;
            }
            if (block.some_key == NO_KEY) continue;
            block.consecutive = strays == 0 && block.keys[0] != NO_KEY;
            const int segment = (first_number + slot / BLOCK) / SEGMENT;
            if (segment != open_segment) segments.push_back({int(blocks.size()), 0});
            open_segment = segment;
            blocks.push_back(block);
            segments.back().end_block = blocks.size();
        }
    }

    // A narrow tile that is more than a fair task is split by segments. That is how one KV head fills many threads.
    // There are more tasks than threads, so that a thread which is held up does not hold up the rest.
    void make_tasks(const Op &op, int threads) {
        auto work = [&](const Tile &t) { return int64_t(t.segments) * t.heads * (t.rows * op.group + 8); };
        const int wanted_tasks = threads > 1 ? 2 * threads + 4 : 0;
        int64_t all_work = 1;
        for (const Tile &t : tiles) all_work += work(t);
        tasks.clear();
        unfinished.resize(tiles.size());
        size_t partials_used = 0;
        for (int i = tiles.size() - 1; i >= 0; i--) {  // Later rows see more, and long tasks should start first.
            Tile &t = tiles[i];
            const int fair = 1 + work(t) * wanted_tasks / all_work;
            if (t.rows * op.group <= NARROW) t.tasks = std::max(1, std::min(fair, t.segments));
            unfinished[i] = t.tasks;
            t.first_partial = partials_used;
            if (t.tasks > 1) partials_used += t.segments;
            for (int task = 0; task < t.tasks; task++)
                tasks.push_back({i, t.segments * task / t.tasks, t.segments * (task + 1) / t.tasks});
        }
        partials.resize(std::max(partials.size(), partials_used));
        next = 0;
    }
};

}  // namespace attention
