#include "trainer/task.h"

#include <algorithm>
#include <cmath>

#include "fsdp/nn/batch_norm.h"
#include "trainer/dealer.h"

namespace fsdp::trainer {

bool Task::mixes_samples() const { return !nn::batch_norms(model()).empty(); }

void Task::check_last_pass(int64_t global_batch, int ranks, int64_t micro_batch) const {
  if ((global_batch - 1) % (ranks * micro_batch) == 0 && !lone_sample_error.empty()) throw Error(lone_sample_error);
}

int64_t Task::micro_batch_to_validate(const Dataset& data, int64_t micro_batch) const {
  if (packs(objective, data) && packs(objective, *training)) {
    const double ratio = std::min(Lengths(*training).mean / Lengths(data).mean, 1.0);
    return std::max<int64_t>(std::llround(static_cast<double>(micro_batch) * ratio), 1);
  }
  if (data.max_length() <= training->max_length()) return micro_batch;
  return std::max<int64_t>(micro_batch * training->max_length() / data.max_length(), 1);
}

int64_t count_parameters(const nn::Module& model) {
  int64_t count = 0;
  for (const nn::Parameter& parameter : model.parameters()) count += parameter.shape().numel();
  return count;
}

}  // namespace fsdp::trainer
