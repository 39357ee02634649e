#include "trainer/plan/stand_ins.h"

#include <algorithm>
#include <cmath>

#include "trainer/dealer.h"

namespace fsdp::trainer {
namespace {

/// So many samples of one length, with the shapes that a dataset's would have.
class RowStandIns final : public Dataset {
 public:
  RowStandIns(const Dataset& real, int64_t samples, int64_t length) : real_(real), samples_(samples), length_(length) {}

  int64_t size() const override { return samples_; }
  Batch load(nn::Context& context, const Samples& samples) const override {
    return real_.stand_in(context, samples.size(), length_);
  }
  bool may_fail() const override { return false; }

 private:
  const Dataset& real_;
  int64_t samples_, length_;
};

/// Returns the mean length of the longest among so many samples, which is what a batch of them is padded to.
int64_t mean_longest(const Dataset& data, int64_t samples) {
  if (!data.lengths_vary()) return data.max_length();
  constexpr int64_t kMostLookedAt = 4096;
  const int64_t count = std::min(data.size(), kMostLookedAt);
  std::vector<int64_t> lengths(count);
  for (int64_t i = 0; i < count; ++i) lengths[i] = data.length(i * data.size() / count);
  std::ranges::sort(lengths);
  // This is the chance that all the samples are among the `shortest`.
  const auto chance = [&](int64_t shortest) {
    return std::pow(static_cast<double>(shortest) / static_cast<double>(count), static_cast<double>(samples));
  };
  double mean = 0;
  for (int64_t i = 0; i < count; ++i) mean += static_cast<double>(lengths[i]) * (chance(i + 1) - chance(i));
  return std::clamp<int64_t>(std::llround(mean), 1, data.max_length());
}

/// Every micro-batch that has samples is the same packed one, since packed micro-batches are balanced.
class PackedStandIns final : public Dataset {
 public:
  /// The batch has `tokens` in sequences of `length`, and `target_share` of them are targets.
  PackedStandIns(const Dataset& real, int64_t samples, int64_t tokens, int64_t length, double target_share)
      : real_(real), samples_(samples) {
    const auto* pairs = dynamic_cast<const PreferenceDataset*>(&real);
    for (int64_t left = tokens; left > 0; left -= length) {
      const int64_t size = std::max<int64_t>(std::min(left, length), pairs != nullptr ? 2 : 1);
      const std::vector<int32_t> zeros(size);
      Sequence& sequence = sequences_.emplace_back(Sequence{zeros, zeros});
      if (pairs != nullptr) {
        const int64_t longer = std::min(pairs->max_answer_length(), size - 1);
        sequence.documents = {longer, size - longer};
      }
      std::vector<int32_t>& targets = sequence.targets;
      const double ignored = std::max(1 - target_share, 0.0) * static_cast<double>(targets.size());
      std::fill_n(targets.begin(), std::llround(ignored), kIgnoreTarget);
    }
  }

  int64_t size() const override { return samples_; }
  Batch load(nn::Context& context, const Samples& samples) const override {
    return samples.size() == 0 ? real_.load(context, {}) : pack(context, sequences_);
  }
  bool may_fail() const override { return false; }

 private:
  const Dataset& real_;
  int64_t samples_;
  std::vector<Sequence> sequences_;
};

}  // namespace

std::shared_ptr<const Dataset> make_stand_ins(const detail::BoundObjective& objective, const Dataset& real,
                                              Likeness likeness, const StandInSizes& sizes) {
  const bool largest = likeness == Likeness::kLargest;
  if (!packs(objective, real)) {
    // Ranks wait for each other in every round, so the longest sample on any of them sets the pace.
    const int64_t length =
        largest ? real.max_length() : mean_longest(real, std::min(sizes.round_samples, sizes.samples));
    return std::make_shared<RowStandIns>(real, sizes.samples, length);
  }
  const Lengths lengths(real);
  const int64_t rows = std::min(sizes.micro_batch, sizes.samples);
  if (largest) {
    const int64_t tokens = std::min(lengths.capacity(sizes.micro_batch), rows * lengths.longest);
    return std::make_shared<PackedStandIns>(real, sizes.samples, tokens, lengths.longest, 1);
  }
  const int64_t length = std::max<int64_t>(std::llround(lengths.mean), 1);
  return std::make_shared<PackedStandIns>(real, sizes.samples, rows * length, length, lengths.target_share);
}

}  // namespace fsdp::trainer
