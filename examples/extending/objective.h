// A dataset and an objective that the library does not have. docs/extending.md explains them.
#pragma once

#include <vector>

#include "fsdp/nn/math.h"
#include "fsdp/objective.h"

namespace example {

/// Measurements of one quantity. Each has two features, and a weight that says how far it is to be trusted.
struct Measurements : fsdp::Dataset {
  struct Row {
    float first, second, value, weight;
  };
  std::vector<Row> rows;

  int64_t size() const override { return std::ssize(rows); }

  fsdp::Batch load(fsdp::nn::Context& context, const fsdp::Samples& samples) const override {
    std::vector<float> features, values, weights;
    for (const int64_t sample : samples.indices) {
      features.insert(features.end(), {rows[sample].first, rows[sample].second});
      values.push_back(rows[sample].value);
      weights.push_back(rows[sample].weight);
    }
    const int64_t count = samples.size();
    return {.inputs = {context, features, {count, 2}},
            .targets = {context, values, {count, 1}},
            .extra = {{"weights", {context, weights, {count, 1}}}}};
  }
};

/// The Huber loss is quadratic up to `delta` and linear beyond, so that an outlier pulls no harder than any other row.
struct WeightedHuber {
  float delta = 1;

  fsdp::Loss operator()(const auto& model, const fsdp::Batch& batch) const {
    const fsdp::nn::Variable error = abs(model(batch.inputs) - batch.targets);
    const fsdp::nn::Variable inner = minimum(error, delta);
    const fsdp::nn::Variable losses = inner * (error - 0.5 * inner);
    return {sum(batch.extra.at("weights") * losses), {{"absolute_error", sum(error)}}};
  }
};

}  // namespace example
