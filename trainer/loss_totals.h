#pragma once

#include "fsdp/objective.h"
#include "sharding/engine.h"

namespace fsdp::trainer {

/// Sums an objective's losses and metrics over micro-batches and ranks. The sums are exact, so their order is of no
/// account.
class LossTotals {
 public:
  explicit LossTotals(Engine& engine);

  /// Throws unless the terms are scalars, and the metrics those of earlier batches. It reads no value, so it can come
  /// before a backward pass that computes the loss.
  void check(const Loss& loss);
  /// Adds a loss that has been checked. A batch of no samples adds nothing.
  void add(const Loss& loss, const Samples& samples);
  /// Enqueues the sums over all ranks. Collective.
  void reduce();

  /// These wait for the device, and divide by `count`.
  double mean_loss(int64_t count) const { return mean(loss_, count); }
  std::map<std::string, double> mean_metrics(int64_t count) const;

 private:
  double mean(const Tensor& total, int64_t count) const;

  Engine& engine_;
  Tensor loss_;
  std::map<std::string, Tensor> metrics_;
  int64_t batches_ = 0;
};

}  // namespace fsdp::trainer
