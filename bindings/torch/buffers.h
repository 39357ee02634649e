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

  /// These bring the job's copies up to date, and the module's.
  void copy_to_job();
  void copy_from_job() const;

  enum class Statistics : uint8_t { kMean, kRankZero };
  /// Gives all ranks the same values for the buffers that any of them has changed. Collective.
  void synchronize(Job& job, Statistics statistics = Statistics::kMean);

 private:
  struct Buffer {
    bool differs() const;

    std::string name;
    Tensor own, stored;
    bool synchronized;
    bool changed = false;  // Since the ranks last agreed.
    bool warned = false;
  };

  static void agree_on(Job& job, const std::vector<Buffer*>& alike, bool mean);

  std::vector<Buffer> buffers_;
};

}  // namespace fsdp::libtorch::detail
