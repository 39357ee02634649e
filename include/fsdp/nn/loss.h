#pragma once

#include <map>
#include <string>
#include <tuple>

#include "fsdp/nn/variable.h"

namespace fsdp {

/// What an objective, or a model that knows its own, makes of a batch.
struct Loss {
  using Metrics = std::map<std::string, nn::Variable>;

  Loss(nn::Variable loss_sum, Metrics metric_sums = {})  // NOLINT(google-explicit-constructor)
      : sum(std::move(loss_sum)), metrics(std::move(metric_sums)) {}

  /// This lets a module return a Loss.
  auto members() { return std::tie(sum, metrics); }

  /// A scalar: the sum of the batch's losses.
  nn::Variable sum{};
  /// More scalars, which are summed over a step and divided by its count as the loss is. They get no gradient. Every
  /// batch of a step must have the same names.
  Metrics metrics{};
};

}  // namespace fsdp
