// Divides a step's samples into micro-batches. No choice here depends on the number of ranks.
#pragma once

#include "data/sample_order.h"
#include "fsdp/objective.h"

namespace fsdp::trainer {

/// Whether the objective gets this data in packed batches.
bool packs(const detail::BoundObjective& objective, const Dataset& data);

/// The lengths of a dataset's samples, as estimated from a few thousand that are evenly spread.
struct Lengths {
  explicit Lengths(const Dataset& data);

  /// The most tokens that a packed micro-batch may have, for which the planner sets memory aside. It leaves room for
  /// the longest sample, and for others that are a quarter longer than usual.
  int64_t capacity(int64_t micro_batch) const;

  int64_t longest;
  double mean = 0;
  double target_share = 0;  // Of all the tokens.
};

/// Returns as many samples as keep matmuls efficient and activations small.
int64_t usual_micro_batch(const detail::BoundObjective& objective, const Dataset& data);

/// Divides items into `parts` of nearly equal total length, the longest part first. Each lists its items in order.
std::vector<std::vector<int64_t>> balance(std::span<const int64_t> lengths, int64_t parts);

class Dealer {
 public:
  /// The data must outlive the dealer. If `packed_parts` is given, packed samples are divided into that many
  /// micro-batches, as far as they go. It must be enough for micro-batches of `micro_batch`.
  Dealer(const detail::BoundObjective& objective, const Dataset& data, int64_t micro_batch,
         std::optional<int64_t> packed_parts = {});

  /// Returns the micro-batches of the `count` samples from position `start` on. Those that are not packed take the
  /// samples in turn. Packed ones are as many, but have about equal tokens, so ranks do not wait for each other. If one
  /// would pass the capacity, they are a multiple as many, which still shares out evenly.
  std::vector<Samples> divide(const data::SampleOrder& order, int64_t start, int64_t count) const;

  const Dataset& data() const { return data_; }
  Batch load(nn::Context& context, const Samples& samples) const;

 private:
  const Dataset& data_;
  const SequenceDataset* to_pack_;  // It is null unless batches are packed.
  int64_t micro_batch_;
  std::optional<int64_t> packed_parts_;
  int64_t capacity_;
};

}  // namespace fsdp::trainer
