#include "trainer/regression_task.h"

#include <algorithm>
#include <random>

#include "fsdp/nn/functional.h"

namespace fsdp::trainer {

RandomRegressionTask::RandomRegressionTask(nn::Handle<models::Mlp> model, const models::MlpOptions& shape, DType dtype,
                                           int64_t samples, uint64_t seed)
    : model_(std::move(model)),
      shape_(shape),
      dtype_(dtype),
      inputs_(samples * shape.width),
      targets_(samples * shape.outputs) {
  std::mt19937_64 generator(seed);
  std::normal_distribution<float> normal;
  for (auto* values : {&inputs_, &targets_}) std::ranges::generate(*values, [&] { return normal(generator); });
}

PlannableTask::StandIns RandomRegressionTask::stand_ins() const {
  return [this, twin = nn::make<models::Mlp>(shape_)](int64_t /*samples*/, int64_t /*length*/) {
    return std::make_unique<RandomRegressionTask>(twin, shape_, dtype_, 1, 0);  // Training goes round its one sample.
  };
}

nn::Variable RandomRegressionTask::loss(nn::Context& context, const data::Batch& batch) const {
  const auto rows_of = [&](const std::vector<float>& table, int64_t columns) {
    return collate<float>(context, batch, columns, [&](int64_t sample, std::span<float> row) {
      std::copy_n(table.begin() + sample * columns, columns, row.begin());
    });
  };
  const nn::Variable inputs = nn::cast(rows_of(inputs_, shape_.width), dtype_);
  const nn::Variable targets = rows_of(targets_, shape_.outputs);
  return nn::squared_error_sum(model_(inputs), targets);
}

}  // namespace fsdp::trainer
