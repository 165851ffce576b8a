// What the kernels know of ggml. llama-cpp-python installs no headers, so this mirrors the layout of its pinned
// version. A test compares the two.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

struct Tensor {
    enum Type : int32_t {
        F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13,
        Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30, MXFP4 = 39
    } type;
    void *buffer;
    int64_t ne[4];  // The length of each dimension,
    size_t nb[4];   // and its stride in bytes.
    enum Operation : int32_t {
        MUL = 6, CONCAT = 21, RMS_NORM = 24, MUL_MAT = 28, MUL_MAT_ID = 29, FLASH_ATTN_EXT = 71, SSM_CONV = 73,
        GATED_DELTA_NET = 83, UNARY = 89, GLU = 98
    } op;
    int32_t op_params[16], flags;
    Tensor *src[10], *view_src;
    size_t view_offs;
    char *data, name[64];
    void *extra;
    void *attachment;  // ggml's padding, which it sets to zero. hearthd keeps a pointer to its own data here.

    char *at(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const { return data + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]; }
    int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
    char *row(unsigned i) const { return at(i % unsigned(ne[1]), i / unsigned(ne[1]) % unsigned(ne[2]), i / unsigned(ne[1] * ne[2])); }
    bool has_float_rows() const { return type == F32 && nb[0] == sizeof(float); }
};

// One of the threads that compute an operation together. `shared` is memory that they all see.
struct Thread {
    int index, count;
    void *shared, *pool;
    void (*barrier)(void *pool);

    // Calls f(row, first, end) for this thread's share of `rows` rows that each have `pieces` pieces. So a single
    // long row is shared too.
    template <class F> void share(int64_t rows, int64_t pieces, F f) const {
        const int64_t start = rows * pieces * index / count, stop = rows * pieces * (index + 1) / count;
        for (int64_t at = start, row = start < stop ? start / pieces : 0; at < stop; at = ++row * pieces)
            f(row, at - row * pieces, std::min(pieces, stop - row * pieces));
    }
};
