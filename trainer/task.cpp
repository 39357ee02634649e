#include "trainer/task.h"

#include <algorithm>

#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"

namespace fsdp::trainer {

std::string Task::describe_samples() const {
  return fmt::format("{} of up to {} tokens", counted(samples(), "sample"), length());
}

int64_t Task::usual_micro_batch() const { return ceil_div<int64_t>(4096, length()); }

int64_t Task::micro_batch_like(const Task& training, int64_t micro_batch) const {
  return length() <= training.length() ? micro_batch : std::max<int64_t>(micro_batch * training.length() / length(), 1);
}

}  // namespace fsdp::trainer
