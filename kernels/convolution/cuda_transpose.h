#pragma once

#include "kernels/cuda/run.h"

namespace fsdp::kernels::cuda {

/// Transposes each of the small matrices that `from` consists of.
struct Transposition {
  call::Out to;
  call::In from;
  uint32_t numel, rows, columns;
};
void run(const Queue& queue, const Transposition& c);

void preload_transpose();

}  // namespace fsdp::kernels::cuda
