#pragma once

#include "fsdp/core/export.h"
#include "sharding/expert_tensors.h"
#include "trainer/gguf/plan.h"

namespace fsdp::gguf {

/// A model's parameters, wherever they are stored.
struct Parameters {
  std::vector<TensorInfo> arrays;
  /// It fills a flat fp32 host tensor with a parameter's elements from `first` on.
  std::function<void(const std::string& name, int64_t first, const Tensor& to)> read;
};

/// Returns the type that the tensor has in a file whose matrices are of the type `matrices`.
Type stored_type(const Conversion& tensor, Type matrices);

/// Appends the tensors to the file, a few MiB at a time. `rounding` is for fp16 and bf16. Refuses NaN, infinity and
/// whatever is too large for its type.
void write_tensors(std::span<const Conversion> tensors, const Parameters& parameters, Type matrices, Rounding rounding,
                   Writer& file);

}  // namespace fsdp::gguf
