// Tensors that were made inside without_memory, and know only how to compute their values.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// The operations that give a tensor its values: one that fills it, and then any that treat each element by itself.
/// They run on one block of elements at a time, with random numbers that follow from the seed and the block's index.
struct Recipe {
  struct Step {
    c10::OperatorHandle op;
    torch::jit::Stack arguments;  // The block takes the place of the first.
  };

  /// Computes the elements from `first` on into a flat host tensor.
  void fill(int64_t first, const Tensor& values) const;

  c10::ScalarType first_type;
  int64_t numel;
  uint64_t seed = 0;  // It has at most 52 bits.
  std::vector<Step> steps{};
};

/// Returns the recipe of a tensor that is all of a storage without memory, or else null.
const Recipe* recipe_of(const Tensor& tensor);

/// Gives the tensor its memory and its values, if it has none yet.
void materialize(const Tensor& tensor);

}  // namespace fsdp::libtorch::detail
