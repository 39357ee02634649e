#pragma once

#include "tensors.h"

namespace fsdp::libtorch::detail {

/// A model's buffers. The module keeps its own tensors, in their own dtypes, and the job has a copy of each to save.
class Buffers {
 public:
  /// Moves a buffer to the job's device, with rank 0's values. It has several handles if they were tied by set_data.
  /// Collective.
  void add(Job& job, c10::Device device, const std::string& name, const std::vector<Tensor>& handles,
           const ShardOptions& options);

  bool holds(const Tensor& tensor) const { return handles_.contains(tensor.unsafeGetTensorImpl()); }

  /// These bring the job's copies up to date, and the module's.
  void copy_to_job();
  void copy_from_job() const;

  enum class Statistics : uint8_t { kMean, kRankZero };
  /// Gives all ranks the same values for the buffers that any of them has changed. Collective.
  void synchronize(Job& job, Statistics statistics = Statistics::kMean);

 private:
  struct Buffer {
    /// Returns the module's values, which may be written without autograd's notice. Complex ones come as pairs.
    Tensor values() const { return handle.is_complex() ? at::view_as_real(handle.data()) : handle.data(); }
    bool differs() const;

    std::string name;
    Tensor handle, stored;
    bool synchronized;
    bool changed = false;  // Since the ranks last agreed.
    bool warned = false;
  };

  static void agree_on(Job& job, const std::vector<Buffer*>& alike, bool mean);

  std::vector<Buffer> buffers_;
  std::map<const c10::TensorImpl*, Tensor> handles_;
};

}  // namespace fsdp::libtorch::detail
