// Plugs the kernels into an unpatched llama.cpp. Its CPU backend offers every operation to a list of
// "extra buffer types" first, and runs its own kernel if they all decline.
//
// That interface is private (ggml/src/ggml-cpu/traits.h), so the types below mirror its layout.
// That is why build.py accepts only one version of llama-cpp-python.
#include "operations.h"

struct ggml_backend_buffer_type {
    void *functions[8], *device, *context;
};
struct ComputeParams {
    int thread, threads;
    size_t work_bytes;
    void *work, *pool;
};
struct Kernel {
    virtual ~Kernel() = default;
    virtual bool work_size(int threads, const Tensor *op, size_t &bytes) = 0;
    virtual bool compute_forward(ComputeParams *params, Tensor *op) = 0;
};
struct Extension {
    virtual ~Extension() = default;
    virtual bool holds_weights_for(void *device, const Tensor *op) = 0;
    virtual Kernel *kernel_for(const Tensor *op) = 0;
};
struct llama_kv_cache {
    std::vector<uint32_t> get_layer_ids() const;
    Tensor *get_k_storage(int32_t layer) const;
    char &get_cells(int32_t sequence) const;
};
std::vector<ggml_backend_buffer_type *> &ggml_backend_cpu_get_extra_buffer_types();
extern "C" {
void ggml_barrier(void *pool);
void *ggml_backend_cpu_reg();
void *ggml_backend_reg_get_proc_address(void *registry, const char *name);
}

namespace {

struct Hearthd : Extension, Kernel {
    bool holds_weights_for(void *, const Tensor *) override { return false; }
    Kernel *kernel_for(const Tensor *op) override { return operation_for(op) ? this : nullptr; }
    bool work_size(int, const Tensor *op, size_t &bytes) override { return bytes = operation_for(op)->shared_bytes(op), true; }
    bool compute_forward(ComputeParams *p, Tensor *op) override {
        operation_for(op)->compute(op, Thread{p->thread, p->threads, p->work, p->pool, ggml_barrier});
        return true;
    }
};

}  // namespace

// Not while a graph is running.
extern "C" __attribute__((visibility("default"))) void hearthd_use_kernels(bool wanted) {
    static Hearthd extension;
    static ggml_backend_buffer_type entry = {{}, nullptr, static_cast<Extension *>(&extension)};
    // The model loader keeps a copy of the list, made on this first call. It must not offer our entry for weights.
    void *copy = ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts");
    ((void *(*)(void *device))copy)(nullptr);
    auto &list = ggml_backend_cpu_get_extra_buffer_types();
    list.erase(std::remove(list.begin(), list.end(), &entry), list.end());
    if (wanted) list.insert(list.begin(), &entry);
}

extern "C" __attribute__((visibility("default"))) const char *hearthd_instruction_set() {
    return LANES == 16 ? "AVX-512" : LANES == 8 ? "AVX2" : "NEON";
}

// The ggml types whose products are ours, and then -1.
extern "C" __attribute__((visibility("default"))) int hearthd_format([[maybe_unused]] unsigned number) {
#if LANES > 4
    if (number < std::size(matmul::FORMATS)) return matmul::FORMATS[number].type;
#endif
    return -1;
}

// Lets attention take a pool's keys in the order of their positions. The pool must be unified.
extern "C" __attribute__((visibility("default"))) void hearthd_order_keys(const llama_kv_cache *pool) {
    // llama_kv_cells has a flag and a std::set before its positions. llama.cpp may be built with libc++ or libstdc++.
    for (size_t offset : {32, 56}) {
        auto *positions = (attention::Positions *)(&pool->get_cells(0) + offset);
        bool found = false;
        for (uint32_t layer : pool->get_layer_ids()) {
            Tensor *keys = pool->get_k_storage(layer);
            found = int64_t(positions->size()) == keys->ne[1];
            if (found) keys->attachment = positions;
        }
        if (found) return;
    }
}

#if LANES > 4
extern "C" __attribute__((visibility("default"))) size_t hearthd_coarse_bytes(int rows, int columns) {
    return rows / LANES * shortlist::Tile::bytes(columns);
}

extern "C" __attribute__((visibility("default"))) void hearthd_encode(const shortlist::Shortlist *list, int first, int count, const float *rows) {
    for (int i = 0; i < count; i++) shortlist::encode(*list, first + i, rows + size_t(i) * list->columns);
}

extern "C" __attribute__((visibility("default"))) void hearthd_attach(Tensor *weights, shortlist::Shortlist *list) { weights->attachment = list; }
#endif
