// How files store the weights of a mixture of experts.
//
// A layer stacks them in two arrays: X.experts.gate_up_proj of [E, 2I, H], and X.experts.down_proj of [E, H, I]. The
// Hugging Face Hub, transformers 4 and vLLM have three tensors for each expert N instead: X.experts.N.gate_proj.weight,
// up_proj.weight and down_proj.weight. A stacked array is exactly its tensors end to end, and they are numbered so.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "io/safetensors.h"

namespace fsdp {

/// Returns the name of a stacked array's tensor number `index`, or nothing if `stacked` names no such array.
std::optional<std::string> expert_tensor_name(std::string_view stacked, int64_t index);
/// Returns the name of the stacked array that a tensor would belong to, if it is named like an expert's.
std::optional<std::string> stacked_name_of(std::string_view tensor);
/// Returns the tensors of a stacked array, and none for any other array.
std::vector<TensorInfo> expert_tensors(const TensorInfo& array);

/// `values` holds an array's elements from `first` on. This cuts it where one of the array's tensors of `each` elements
/// ends, and calls `visit` with the number of each piece's tensor, the piece's start in that, and the piece.
using ExpertPieceVisitor = std::function<void(int64_t index, int64_t first, const Tensor& piece)>;
void for_each_expert_piece(int64_t each, int64_t first, const Tensor& values, const ExpertPieceVisitor& visit);

/// The tensors that an export writes for a model's arrays. Both arrays of a layer's experts are split, provided that
/// their shapes fit each other: other families have the same names for transposed weights, and keep those stacked.
class ExportedTensors {
 public:
  explicit ExportedTensors(std::span<const TensorInfo> arrays);

  const std::vector<TensorInfo>& tensors() const { return tensors_; }

  /// Calls `visit` with the pieces of `values`, which holds the elements of `array` from `first` on.
  using Visitor = std::function<void(const std::string& tensor, int64_t first, const Tensor& piece)>;
  void for_each_piece(const std::string& array, int64_t first, const Tensor& values, const Visitor& visit) const;

 private:
  std::vector<TensorInfo> tensors_;
  std::map<std::string, size_t> first_tensor_of_;  // It has the arrays that are split.
};

}  // namespace fsdp
