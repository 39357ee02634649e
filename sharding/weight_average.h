#pragma once

#include <string>
#include <vector>

#include "sharding/shard_array.h"

namespace fsdp {

class Engine;
struct Slot;

/// A moving average of an engine's master weights, sharded and offloaded as they are. Its calls need an idle engine.
class WeightAverage {
 public:
  WeightAverage(Engine& engine, std::string name);

  const std::string& name() const { return name_; }
  /// Whether it has traded places with the master weights.
  bool in_use() const { return in_use_; }

  /// Moves the average towards the weights by `rate`. The first update copies them.
  void update(float rate);
  void reset() { updates_ = 0; }
  /// Trades places with the master weights, or trades back. Before the first update, the weights are their own average.
  void swap();

  /// Returns the slots "NAME/updates" and, for each parameter, "NAME/weights/PARAMETER".
  std::vector<Slot> slots();

 private:
  template <class Kernels>
  void for_each_chunk(bool writes_weights, const Kernels& kernels);

  Engine& engine_;
  std::string name_;
  std::vector<ShardArray> arrays_;  // There is one for each flat parameter, undefined if that can never train.
  int64_t updates_ = 0;
  bool in_use_ = false;
};

}  // namespace fsdp
