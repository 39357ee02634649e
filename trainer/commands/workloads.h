// The models and the random data of fsdp bench. docs/performance.md describes them.
#pragma once

#include "trainer/commands/setup.h"

namespace fsdp::trainer {

struct Workload {
  enum class Kind { kRegression, kText, kChats, kImages };

  /// `other_model` replaces the preset, unless it is empty.
  std::unique_ptr<PlannableTask> make_task(const std::string& other_model, const StepOptions& options,
                                           const Rank& rank) const;
  /// Chats are taken in their own order, so that benchmarks/torch_bench.py can make the same batches.
  bool keeps_order() const { return kind == Kind::kChats; }
  /// What the workload's rate counts, in the plural.
  std::string_view item_noun() const;
  /// Counts the items in `samples` samples of a run, from position `first` on. Padding does not count.
  int64_t count_items(const Task& task, int64_t first, int64_t samples) const;

  std::string_view name;
  Kind kind;
  std::string_view preset;
  int64_t batch_per_rank;
  int64_t micro_batch;
  int64_t size;                      // The most tokens in a sample, or an image's side.
  std::optional<DType> param_dtype;  // Without one, the workload takes the default of fsdp train.
};

std::vector<std::string_view> workload_names();
/// Throws, listing those, if there is none.
const Workload& find_workload(std::string_view name);

}  // namespace fsdp::trainer
