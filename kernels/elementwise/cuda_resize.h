#pragma once

#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// Copies a dense matrix to one with longer rows, which end in zeros, or with shorter ones.
struct Resize {
  DType dtype;
  int64_t rows, to_columns, from_columns;
};
void run(const Queue& queue, const Resize& c, void* to, const void* from);

}  // namespace fsdp::kernels::cuda
