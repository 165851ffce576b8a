// Runs the kernels without llama.cpp, so that they can be cross-compiled and sanitized. cases.py writes its input.
#include <barrier>
#include <cstdio>
#include <thread>

#include "operations.h"

int main() {
    auto read = [](auto *to, size_t count) { return fread(to, sizeof *to, count, stdin) == count; };
    for (int32_t head[6]; read(head, 6);) {  // The operation, the threads and four parameters.
        Tensor tensors[7] = {}, &op = tensors[6];
        std::vector<char> memory[7];
        for (int i = 0; i < 7; i++) {
            int64_t about[2];  // The type and the bytes.
            if (!read(about, 2) || !read(tensors[i].ne, 4) || !read(tensors[i].nb, 4)) return 1;
            memory[i].resize(about[1]);
            tensors[i].type = Tensor::Type(about[0]), tensors[i].data = memory[i].data();
            if (about[1] && read(tensors[i].data, about[1])) op.src[i] = &tensors[i];
        }
        op.op = Tensor::Operation(head[0]);
        std::copy_n(head + 2, 4, op.op_params);
        if (const Operation *operation = operation_for(&op)) {
            std::vector<char> shared(operation->shared_bytes(&op));
            std::barrier<> barrier(head[1]);
            auto wait = [](void *pool) { ((std::barrier<> *)pool)->arrive_and_wait(); };
            std::vector<std::jthread> threads;
            for (int i = 0; i < head[1]; i++)
                threads.emplace_back([&, i] { operation->compute(&op, {i, head[1], shared.data(), &barrier, wait}), wait(&barrier); });
        }
        fwrite(op.data, 1, memory[6].size(), stdout);
    }
}
