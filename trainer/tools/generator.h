#pragma once

#include "fsdp/tokenizer.h"
#include "trainer/text_model.h"
#include "trainer/tools/sampler.h"

namespace fsdp::trainer {

/// A language model that adds tokens to a sequence. Every rank computes the same ones, since each is needed to gather
/// the weights.
class Generator {
 public:
  /// Loads no weights yet, so that a bad prompt or template is refused at once. `chat` is null for a plain text.
  Generator(Job& job, const std::string& model, const GenerateOptions& options, const ChatSetup* chat);
  void load();

  const Tokenizer& tokenizer() const { return tokenizer_; }
  int64_t context() const { return declared_.language_model->context(); }
  /// Returns the most tokens that the options allow a text or an answer.
  int64_t limit() const { return limit_; }
  /// Throws unless the model can go on from these tokens.
  void check(std::span<const int32_t> prompt) const;

  /// Draws tokens and gives them to `take`, until a stop token comes or `take` says no. Returns false if `most` have
  /// been drawn before that.
  bool extend(std::vector<int32_t> tokens, int64_t most, const std::function<bool(int32_t)>& take);

 private:
  bool stops_at(int32_t token) const;

  const Logger& log_;
  GenerateOptions options_;
  nn::JobContext context_;
  TextModel declared_;
  Tokenizer tokenizer_;
  Sampler sampler_;
  int64_t limit_;
  std::vector<int32_t> stops_;
  std::vector<int32_t> unused_;  // A model's vocabulary is often padded beyond its tokenizer's.
  models::Predictor predictor_;
  uint64_t draws_ = 0;
};

}  // namespace fsdp::trainer
