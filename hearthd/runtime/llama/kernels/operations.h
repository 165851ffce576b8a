// Every operation that hearthd has a kernel for.
#pragma once

#include "attention.h"
#include "float_matmul.h"
#include "matmul.h"
#include "recurrent.h"
#include "rowwise.h"
#include "shortlist.h"

struct Operation {
    bool (*supports)(const Tensor *op);
    void (*compute)(const Tensor *op, const Thread &thread);
    size_t (*shared_bytes)(const Tensor *op) = [](const Tensor *) { return size_t(0); };
};

constexpr Operation OPERATIONS[] = {
#if LANES > 4
    {shortlist::supports, shortlist::compute, shortlist::shared_bytes},
    {matmul::supports, matmul::compute, matmul::shared_bytes},
    {float_matmul::supports, float_matmul::compute},
    {recurrent::supports_concat, recurrent::concat},
    {recurrent::supports_convolution, recurrent::convolution},
#endif
    {attention::supports, attention::compute, attention::shared_bytes},
    {recurrent::supports_delta_net, recurrent::delta_net},
    {rowwise::supports_norm, rowwise::norm},
    {rowwise::supports_scaling, rowwise::scaling},
    {rowwise::supports_gated, rowwise::gated},
    {rowwise::supports_unary, rowwise::unary},
};

inline const Operation *operation_for(const Tensor *op) {
    for (const Operation &operation : OPERATIONS)
        if (operation.supports(op)) return &operation;
    return nullptr;
}
