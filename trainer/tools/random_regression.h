#pragma once

#include <algorithm>
#include <random>

#include "fsdp/data.h"
#include "fsdp/models/mlp.h"

namespace fsdp::trainer {

/// Random normal inputs and targets for an MLP. The inputs are cast to `dtype`.
class RandomRegression final : public Dataset {
 public:
  RandomRegression(const models::MlpOptions& shape, DType dtype, int64_t samples, uint64_t seed)
      : shape_(shape), dtype_(dtype), inputs_(samples * shape.width), targets_(samples * shape.outputs) {
    std::mt19937_64 generator(seed);
    std::normal_distribution<float> normal;
    for (auto* values : {&inputs_, &targets_}) std::ranges::generate(*values, [&] { return normal(generator); });
  }

  int64_t size() const override { return std::ssize(targets_) / shape_.outputs; }
  int64_t count_targets(int64_t /*sample*/) const override { return shape_.outputs; }
  bool may_fail() const override { return false; }

  Batch load(nn::Context& context, const Samples& samples) const override {
    const auto rows_of = [&](const std::vector<float>& table, int64_t columns) {
      std::vector<float> rows;
      rows.reserve(samples.size() * columns);
      for (const int64_t sample : samples.indices) {
        rows.insert(rows.end(), table.begin() + sample * columns, table.begin() + (sample + 1) * columns);
      }
      return nn::Variable(context, rows, {samples.size(), columns});
    };
    const nn::Variable inputs = nn::cast(rows_of(inputs_, shape_.width), dtype_);
    return {inputs, rows_of(targets_, shape_.outputs)};
  }

 private:
  models::MlpOptions shape_;
  DType dtype_;
  std::vector<float> inputs_, targets_;
};

}  // namespace fsdp::trainer
