// The models and the random data of fsdp bench. docs/performance.md describes them.
#pragma once

#include "trainer/commands/setup.h"

namespace fsdp::trainer {

struct Workload {
  std::string_view name;  // Of the preset too, if there is one.
  std::unique_ptr<PlannableTask> (*make_task)(const Workload&, const StepOptions&, const Rank&);
  const char* items;
  int64_t batch_per_rank;
  int64_t size;  // Tokens in a sample, or an image's side.
  DType param_dtype = DType::kFloat32;
};

std::vector<std::string_view> workload_names();
/// Throws, listing those, if there is none.
const Workload& find_workload(std::string_view name);

}  // namespace fsdp::trainer
