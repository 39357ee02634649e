#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct SumRows {
  static constexpr const char* kName = "sum_rows";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out y;
  In x;
  int64_t rows, columns;
};

using SumRowsCalls = List<SumRows>;

}  // namespace fsdp::kernels::call
