// Datasets for next-token prediction. Inputs and targets are int32 [samples, length].
#pragma once

#include "data/data.h"
#include "fsdp/data.h"

namespace fsdp::data {

class TextDataset : public Dataset {
 public:
  int64_t max_length() const final { return length_; }
  Batch stand_in(nn::Context& context, int64_t rows, int64_t length) const final;
  std::string target_noun() const final { return "tokens"; }
  std::string describe() const final;
  std::string fingerprint() const final;

  /// The OpenedData::identity of the files that the samples come from.
  std::string identity;

 protected:
  explicit TextDataset(int64_t length) : length_(length) {}

  int64_t length_;
};

/// It has sizes but no tokens, and so serves a plan that was given no data.
class BlankText final : public TextDataset {
 public:
  BlankText(int64_t samples, int64_t length) : TextDataset(length), samples_(samples) {}

  int64_t size() const override { return samples_; }
  int64_t count_targets(int64_t /*sample*/) const override { return length_; }
  Batch load(nn::Context& context, const Samples& samples) const override {
    return stand_in(context, samples.size(), length_);
  }

 private:
  int64_t samples_;
};

/// With length T, sample i is tokens iT to iT + T: the first T are inputs and the last T targets. A stream that is
/// shorter than that is one sample.
class StreamDataset final : public TextDataset {
 public:
  /// What becomes of the tokens after the last whole sample. Evaluation pads them, so that it scores every target.
  enum class Tail : uint8_t { kDropped, kPadded };

  StreamDataset(TokenStream tokens, int64_t length, int64_t vocabulary, Tail tail = Tail::kDropped);

  int64_t size() const override { return samples_; }
  int64_t count_targets(int64_t sample) const override;
  Batch load(nn::Context& context, const Samples& samples) const override;
  bool may_fail() const override { return tokens_.may_change(); }

  /// Makes sure that all ranks have the same data, and looks for tokens outside the vocabulary, each rank in its own
  /// part. In a file too long for that to be quick, the rest are checked as they are used.
  void check_tokens(Communicator& ranks) const;

 private:
  TokenStream tokens_;
  int64_t vocabulary_;
  int64_t samples_;
};

/// Each record that has a target within `length` inputs is a sample, cut to that length. A micro-batch is padded to a
/// little over its own longest.
class RecordDataset final : public TextDataset {
 public:
  /// Throws if a token is outside the vocabulary, or if there are no targets at all.
  RecordDataset(const Records& records, int64_t length, int64_t vocabulary);

  int64_t size() const override { return records_.size(); }
  int64_t count_targets(int64_t sample) const override;
  Batch load(nn::Context& context, const Samples& samples) const override;
  bool may_fail() const override { return false; }
  bool lengths_vary() const override { return true; }
  int64_t length(int64_t sample) const override { return std::ssize(records_.cut(sample, length_)) - 1; }

 private:
  Records records_;
};

/// Checks the data against the vocabulary, and between the ranks. Warns if `length` cuts records short. Collective.
std::unique_ptr<TextDataset> make_text_dataset(const Data& data, int64_t length, int64_t vocabulary,
                                               StreamDataset::Tail tail, Communicator& ranks, const Logger& log);

}  // namespace fsdp::data
