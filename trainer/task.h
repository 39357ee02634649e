#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/core/error.h"
#include "models/language_model.h"
#include "models/mlp.h"
#include "trainer/data/batch.h"
#include "trainer/data/records.h"
#include "trainer/data/token_stream.h"

namespace fsdp::trainer {

/// A sample cannot be read. A task throws it before it has begun the batch's forward pass.
class BadData : public Error {
 public:
  using Error::Error;
};

/// A model, data and a loss: all that the training loop knows of them.
class Task {
 public:
  virtual ~Task() = default;

  virtual nn::Module& model() const = 0;
  virtual int64_t samples() const = 0;
  /// How many terms a sample adds to the loss. Any rank can tell for any sample, and it may be none.
  virtual int64_t targets(int64_t sample) const = 0;
  /// The rows that the longest sample takes in a forward pass.
  virtual int64_t length() const = 0;

  /// Runs forward on these samples, of which there may be none, and returns the sum of their targets' losses.
  /// Shapes depend on `batch` alone, so that its result is the same on whichever rank it lands.
  virtual nn::Variable loss(nn::Context& context, const Batch& batch) const = 0;

  struct Score {
    nn::Variable loss;
    std::optional<int64_t> correct;  // How many targets were the likeliest, if the task has an accuracy.
  };
  /// The same for evaluation.
  virtual Score score(nn::Context& context, const Batch& batch) const { return {loss(context, batch)}; }
  /// Says which batch follows the next one, so that its data can be made ready meanwhile. It may never be asked for.
  virtual void expect(const Batch& /*batch*/) const {}

  /// For the log: what targets are, in the plural, and "47 samples of up to 17 tokens".
  virtual std::string_view target_noun() const { return "tokens"; }
  virtual std::string describe_samples() const;
  /// As many samples as keep matrix products efficient and activations small.
  virtual int64_t usual_micro_batch() const;
  /// Whether a sample's result depends on the others in its forward pass, over all ranks, as with batch norm.
  virtual bool mixes_samples() const { return false; }
  /// Throws if the model cannot train on that many samples in a forward pass, over all ranks.
  virtual void check_training_round(int64_t /*samples*/) const {}
};

/// A task whose model a dry run can make again, to find out what training it would take.
class PlannableTask : public Task {
 public:
  /// Makes tasks that read no data, on so many samples of one length. They share one model, which is not yet sharded.
  using StandIns = std::function<std::unique_ptr<PlannableTask>(int64_t samples, int64_t length)>;

  models::Stack& model() const override = 0;
  virtual StandIns stand_ins() const = 0;
  /// Whether batches of as many samples may differ in shape. None is larger than a stand-in's.
  virtual bool shapes_vary() const { return false; }
};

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
  nn::Variable loss_on(nn::Context& context, const Batch& batch, int64_t columns, const Read& inputs,
                       const Read& targets) const;

  nn::Handle<models::LanguageModel> model_;
};

/// Every token is 0.
class BlankTextTask final : public TextTask {
 public:
  BlankTextTask(nn::Handle<models::LanguageModel> model, int64_t samples, int64_t length)
      : TextTask(std::move(model), length), samples_(samples), length_(length) {}

  int64_t samples() const override { return samples_; }
  int64_t targets(int64_t /*sample*/) const override { return length_; }
  int64_t length() const override { return length_; }
  nn::Variable loss(nn::Context& context, const Batch& batch) const override;

 private:
  int64_t samples_, length_;
};

/// With length T, sample i is tokens iT to iT + T: the first T are inputs and the last T targets.
class NextTokenTask final : public TextTask {
 public:
  NextTokenTask(nn::Handle<models::LanguageModel> model, TokenStream tokens, int64_t length);

  int64_t samples() const override { return (tokens_.size() - 1) / length_; }
  int64_t targets(int64_t /*sample*/) const override { return length_; }
  int64_t length() const override { return length_; }
  nn::Variable loss(nn::Context& context, const Batch& batch) const override;

  /// Makes sure that all ranks have the same data, and looks for tokens outside the vocabulary, each rank in its own
  /// part. In a file too long for that to be quick, the rest are checked as they are used.
  void check_tokens(Communicator& ranks) const;

 private:
  TokenStream tokens_;
  int64_t length_;
};

/// Each record is a sample, cut to `length` inputs. A micro-batch is padded to a little over its own longest.
class RecordTask final : public TextTask {
 public:
  /// Throws if a token is outside the vocabulary, or if there are no targets at all.
  RecordTask(nn::Handle<models::LanguageModel> model, Records records, int64_t length);

  int64_t samples() const override { return records_.size(); }
  int64_t targets(int64_t sample) const override;
  bool shapes_vary() const override { return true; }
  int64_t length() const override { return length_; }
  nn::Variable loss(nn::Context& context, const Batch& batch) const override;

 private:
  Records records_;
  int64_t length_ = 0;
};

/// Squared error between random normal inputs and targets.
class RandomRegressionTask final : public PlannableTask {
 public:
  /// Inputs are cast to `dtype`.
  RandomRegressionTask(nn::Handle<models::Mlp> model, const models::MlpOptions& shape, DType dtype, int64_t samples,
                       uint64_t seed);

  models::Stack& model() const override { return *model_; }
  StandIns stand_ins() const override;
  int64_t samples() const override { return std::ssize(targets_) / shape_.outputs; }
  int64_t targets(int64_t /*sample*/) const override { return shape_.outputs; }
  int64_t length() const override { return 1; }
  nn::Variable loss(nn::Context& context, const Batch& batch) const override;

 private:
  nn::Handle<models::Mlp> model_;
  models::MlpOptions shape_;
  DType dtype_;
  std::vector<float> inputs_, targets_;
};

}  // namespace fsdp::trainer
