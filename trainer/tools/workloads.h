// The models and the random data of fsdp bench. docs/performance.md describes them.
#pragma once

#include "sharding/job_state.h"
#include "trainer/loop.h"

namespace fsdp::trainer {

struct Workload {
  enum class Kind : uint8_t { kRegression, kText, kChats, kImages };

  /// `inputs.model` replaces the preset, unless it is empty.
  Task make_task(const JobState& job, const Inputs& inputs, const TrainOptions& options) const;
  /// Chats are taken in their own order, so that benchmarks/torch_bench.py can make the same batches.
  bool keeps_order() const { return kind == Kind::kChats; }
  /// What the workload's rate counts, in the plural.
  std::string_view item_noun() const;

  std::string_view name;
  Kind kind;
  std::string_view preset;
  int64_t batch_per_rank;
  int64_t micro_batch;
  int64_t size;                      // The most tokens in a sample, or an image's side.
  std::optional<DType> param_dtype;  // Without one, the workload takes the default of fsdp train.
};

/// Throws, listing the names, if there is no such workload.
const Workload& find_workload(std::string_view name);

}  // namespace fsdp::trainer
