#pragma once

#include "kernels/call.h"

namespace fsdp::kernels::call {

struct Embedding {
  static constexpr const char* kName = "embedding";

  Out y;
  In table;
  const int32_t* ids;
  int64_t count, table_rows, columns;
};

struct EmbeddingBackward {
  static constexpr const char* kName = "embedding_backward";
  int64_t cpu_workspace(const cpu::Context& context) const;
  int64_t cuda_workspace() const;

  Out dtable;  // It is always added to.
  In dy;
  const int32_t* ids;
  int64_t count, table_rows, columns;
  int32_t padding;
};

using EmbeddingCalls = List<Embedding, EmbeddingBackward>;

}  // namespace fsdp::kernels::call
