#pragma once

#include <map>

#include "collectives/communicator.h"
#include "data/records.h"
#include "data/token_stream.h"
#include "fsdp/models/model.h"
#include "trainer/task.h"

namespace fsdp::trainer {

/// Cross-entropy between a language model's logits and the tokens that came next.
class TextTask : public PlannableTask {
 public:
  models::Stack& model() const final { return *model_; }
  StandIns stand_ins() const final;

 protected:
  /// Throws if `length` is past the model's context.
  TextTask(nn::Handle<models::LanguageModel> model, int64_t length);

  /// Fills a sample's row, which starts as zeros.
  using Read = std::function<void(int64_t sample, std::span<int32_t> row)>;
  nn::Variable loss_on(nn::Context& context, const data::Batch& batch, int64_t columns, const Read& inputs,
                       const Read& targets) const;
  nn::Variable loss_of(const nn::Variable& tokens, const nn::Variable& targets) const;

  nn::Handle<models::LanguageModel> model_;
};

/// Its tokens are never written, so it is for a dry run alone.
class BlankTextTask final : public TextTask {
 public:
  BlankTextTask(nn::Handle<models::LanguageModel> model, int64_t samples, int64_t length)
      : TextTask(std::move(model), length), samples_(samples), length_(length) {}

  int64_t samples() const override { return samples_; }
  int64_t targets(int64_t /*sample*/) const override { return length_; }
  int64_t length() const override { return length_; }
  nn::Variable loss(nn::Context& context, const data::Batch& batch) const override;

 private:
  int64_t samples_, length_;
};

/// With length T, sample i is tokens iT to iT + T: the first T are inputs and the last T targets. A stream that is
/// shorter than that is one sample.
class NextTokenTask final : public TextTask {
 public:
  /// What becomes of the tokens after the last whole sample. Padding them makes every token but the first a target.
  enum class Tail : uint8_t { kDropped, kPadded };

  NextTokenTask(nn::Handle<models::LanguageModel> model, data::TokenStream tokens, int64_t length,
                Tail tail = Tail::kDropped);

  int64_t samples() const override { return samples_; }
  int64_t targets(int64_t sample) const override;
  int64_t length() const override { return length_; }
  nn::Variable loss(nn::Context& context, const data::Batch& batch) const override;
  bool may_meet_bad_data() const override { return tokens_.may_change(); }
  void fetch(const data::Batch& batch) const override;

  /// Makes sure that all ranks have the same data, and looks for tokens outside the vocabulary, each rank in its own
  /// part. In a file too long for that to be quick, the rest are checked as they are used.
  void check_tokens(Communicator& ranks) const;

 private:
  data::TokenStream tokens_;
  int64_t length_;
  int64_t samples_;
  // The tokens of each sample of the latest batch. What fetch() has read cannot fail when loss() needs it.
  mutable std::map<int64_t, std::vector<int32_t>> fetched_;
};

/// Each record that has a target within `length` inputs is a sample, cut to that length. A micro-batch is padded to a
/// little over its own longest.
class RecordTask final : public TextTask {
 public:
  /// Throws if a token is outside the vocabulary, or if there are no targets at all.
  RecordTask(nn::Handle<models::LanguageModel> model, const data::Records& records, int64_t length);

  int64_t samples() const override { return records_.size(); }
  int64_t targets(int64_t sample) const override;
  bool shapes_vary() const override { return true; }
  int64_t mean_longest(int64_t samples) const override;
  int64_t length() const override { return length_; }
  nn::Variable loss(nn::Context& context, const data::Batch& batch) const override;

 private:
  data::Records records_;
  int64_t length_ = 0;
};

}  // namespace fsdp::trainer
