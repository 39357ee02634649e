#include "trainer/task.h"

#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp::trainer {

std::string Task::describe_samples() const { return fmt::format("{} samples of up to {} tokens", samples(), length()); }

int64_t Task::usual_micro_batch() const { return ceil_div<int64_t>(4096, length()); }

}  // namespace fsdp::trainer
