// Datasets for next-token prediction.
#pragma once

#include "data/data.h"
#include "fsdp/data.h"

namespace fsdp::data {

class TextDataset : public SequenceDataset {
 public:
  int64_t max_length() const final { return length_; }
  Batch stand_in(nn::Context& context, int64_t rows, int64_t length) const final;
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
  Sequence read(int64_t /*sample*/) const override {
    return {std::vector<int32_t>(length_), std::vector<int32_t>(length_)};
  }
  bool lengths_vary() const override { return false; }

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
  Sequence read(int64_t sample) const override;
  int64_t length(int64_t sample) const override { return std::min(length_, tokens_.size() - 1 - sample * length_); }
  int64_t count_targets(int64_t sample) const override { return length(sample); }
  bool lengths_vary() const override { return false; }
  bool may_fail() const override { return tokens_.may_change(); }

  /// Makes sure that all ranks have the same data, and looks for tokens outside the vocabulary, each rank in its own
  /// part. In a file too long for that to be quick, the rest are checked as they are used.
  void check_tokens(Communicator& ranks) const;

 private:
  TokenStream tokens_;
  int64_t vocabulary_;
  int64_t samples_;
};

/// Each record that has a target within `length` inputs is a sample, cut to that length.
class RecordDataset final : public TextDataset {
 public:
  /// Throws if a token is outside the vocabulary, or if there are no targets at all.
  RecordDataset(const Records& records, int64_t length, int64_t vocabulary);

  int64_t size() const override { return records_.size(); }
  int64_t count_targets(int64_t sample) const override;
  Sequence read(int64_t sample) const override;
  bool may_fail() const override { return false; }
  int64_t length(int64_t sample) const override { return std::ssize(records_.cut(sample, length_)) - 1; }

 private:
  Records records_;
};

/// Errors call the record's source `data`.
void require_within_vocabulary(std::span<const MarkedToken> record, int64_t vocabulary, const std::string& data);
/// Returns the inputs and the targets of a record.
Sequence to_sequence(std::span<const MarkedToken> tokens);

/// Checks the data against the vocabulary, and between the ranks. Warns if `length` cuts records short. Collective.
std::unique_ptr<TextDataset> make_text_dataset(const Data& data, int64_t length, int64_t vocabulary,
                                               StreamDataset::Tail tail, Communicator& ranks, const Logger& log);

}  // namespace fsdp::data
