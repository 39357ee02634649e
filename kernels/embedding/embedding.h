#pragma once

#include "kernels/operation.h"

namespace fsdp::kernels {

/// Row i of y is row ids[i] of the table; ids are int32. An id outside the table never reaches memory: the CPU throws,
/// and a GPU, which cannot, gives a row of NaN.
void embedding(Executor on, const Tensor& y, const Tensor& table, const Tensor& ids);
/// Nothing is added to the row `padding`.
void embedding_backward(Executor on, const Output& dtable, const Tensor& dy, const Tensor& ids, int32_t padding = -1);

}  // namespace fsdp::kernels
