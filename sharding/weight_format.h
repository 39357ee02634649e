// Conversions between fp32 weights and the formats in which frozen ones are stored.
#pragma once

#include <functional>

#include "fsdp/core/parameters.h"
#include "kernels/backend.h"
#include "runtime/tensor.h"

namespace fsdp {

/// Returns the format that is fp32, bf16 or fp16.
WeightFormat format_of(DType dtype);

/// An array in a format has this dtype, and so many elements for `weights` weights.
DType stored_dtype(WeightFormat format);
int64_t stored_numel(WeightFormat format, int64_t weights);
/// An array can be cut only at multiples of this many weights.
int64_t block_weights(WeightFormat format);

/// Enqueues the decoding of whole blocks into any dtype that models compute in.
void decode(Executor on, const Tensor& weights, const Tensor& stored, WeightFormat format);

// The rest work at once, on flat host tensors whose weights are fp32 and start at a block.

void encode_now(const Tensor& stored, const Tensor& weights, WeightFormat format);
void decode_now(const Tensor& weights, const Tensor& stored, WeightFormat format);
/// Returns whether storing the weights would change none of them.
bool holds_exactly(WeightFormat format, const Tensor& weights);

/// Fills a flat fp32 host tensor with an array's weights from `first` on.
using ReadWeights = std::function<void(int64_t first, const Tensor& to)>;

/// Returns a reader of the values that an array of `numel` weights has once it is stored. It takes any range.
ReadWeights as_stored(ReadWeights read, int64_t numel, WeightFormat format);

/// Identifies an array by its values. Its parts may be added in any order and on any ranks, whose sums add up.
class Fingerprint {
 public:
  /// The sums of thousands of ranks fit in an int64.
  static constexpr int64_t kModulus = int64_t{1} << 48;

  void add(int64_t first, const Tensor& weights);
  int64_t sum() const { return static_cast<int64_t>(sum_ % kModulus); }

 private:
  uint64_t sum_ = 0;
};

}  // namespace fsdp
