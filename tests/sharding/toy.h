// A job with something to train, driven by hand.
#pragma once

#include "sharding/optimizer.h"
#include "sharding/state_dict.h"
#include "tests/support/jobs.h"

namespace fsdp::test {

struct ToyOptions {
  EngineOptions engine;
  Precision precision;
  enum class Units : uint8_t { kOne, kEach, kUnflattened } units = Units::kEach;
  UpdateRule rule = AdamW{.lr = 0.01, .weight_decay = 0.1};
};

/// Awkward parameters: tied, frozen, tiny, empty, used on steps 1 and 5 only, and never used. Its steps give the same
/// bits on any number of ranks, and depend on all of its state.
class Toy {
 public:
  explicit Toy(const Rank& rank, const ToyOptions& options = {});

  void backward(int step);
  void step(int number);
  /// Steps `first` to `last`.
  void train(int first, int last);

  /// Weights, buffers, moments and counts, whole, on every rank. Collective.
  State state();

  Job job;
  Engine& engine;
  std::vector<UnitId> units;
  Optimizer& optimizer;
};

}  // namespace fsdp::test
