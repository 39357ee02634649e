#pragma once

#include "data/data.h"
#include "fsdp/data.h"

namespace fsdp::data {

/// Each pair whose answers both have a target within `length` inputs is a sample, with both cut to that length.
class PairDataset final : public PreferenceDataset {
 public:
  /// Throws if a token is outside the vocabulary, or if no pair is left. It warns of what `length` costs.
  PairDataset(const Pairs& pairs, int64_t length, int64_t vocabulary, const Logger& log);

  int64_t size() const override { return answers_.size() / 2; }
  Preference read_pair(int64_t sample) const override;
  int64_t max_answer_length() const override { return answer_length_; }
  int64_t max_length() const override { return pair_length_; }
  int64_t length(int64_t sample) const override { return inputs_of(2 * sample) + inputs_of(2 * sample + 1); }
  bool may_fail() const override { return false; }
  std::string fingerprint() const override { return describe() + ", from " + identity; }

  /// The OpenedData::identity of the files that the samples come from.
  std::string identity;

 private:
  int64_t inputs_of(int64_t answer) const { return std::ssize(answers_.cut(answer, cut_length_)) - 1; }

  Records answers_;
  int64_t cut_length_;
  int64_t answer_length_ = 0, pair_length_ = 0;
};

}  // namespace fsdp::data
