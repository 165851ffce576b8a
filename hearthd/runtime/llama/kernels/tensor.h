// What the kernels know of ggml. llama-cpp-python installs no headers, so this mirrors the layout of its pinned
// version. A test compares the two.
#pragma once

#include <cstddef>
#include <cstdint>

struct Tensor {
    enum Type : int32_t { F32 = 0, F16 = 1, Q8_0 = 8, Q4_K = 12, Q6_K = 14 } type;
    void *buffer;
    int64_t ne[4];  // The length of each dimension,
    size_t nb[4];   // and its stride in bytes.
    enum Operation : int32_t { MUL_MAT = 28, FLASH_ATTN_EXT = 71 } op;
    int32_t op_params[16], flags;
    Tensor *src[10], *view_src;
    size_t view_offs;
    char *data, name[64];
    void *extra;

    char *at(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const { return data + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]; }
};

// One of the threads that compute an operation together. `shared` is memory that they all see.
struct Thread {
    int index, count;
    void *shared, *pool;
    void (*barrier)(void *pool);
};
