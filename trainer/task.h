#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/batch.h"
#include "fsdp/core/error.h"
#include "fsdp/models/model.h"
#include "nn/fully_shard.h"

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
  virtual nn::Variable loss(nn::Context& context, const data::Batch& batch) const = 0;

  struct Score {
    nn::Variable loss;
    std::optional<int64_t> correct;  // How many targets were the likeliest, if the task has an accuracy.
  };
  /// The same for evaluation.
  virtual Score score(nn::Context& context, const data::Batch& batch) const { return {loss(context, batch)}; }
  /// Says which batch follows the next one, so that its data can be made ready meanwhile. It may never be asked for.
  virtual void expect(const data::Batch& /*batch*/) const {}

  /// Whether samples are first read as they are needed, so that training may meet one that is damaged.
  virtual bool may_meet_bad_data() const { return false; }
  /// If so, this waits until the batch has been read, and throws BadData if it cannot be.
  virtual void fetch(const data::Batch& /*batch*/) const {}

  /// For the log: what targets are, in the plural, and "47 samples of up to 17 tokens".
  virtual std::string_view target_noun() const { return "tokens"; }
  virtual std::string describe_samples() const;
  /// As many samples as keep matrix products efficient and activations small.
  virtual int64_t usual_micro_batch() const;
  /// The micro-batch at which to validate on this task. It is lower than training's if the samples here are longer, so
  /// that they never make training's own shrink.
  int64_t micro_batch_like(const Task& training, int64_t micro_batch) const;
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
  /// The mean length of the longest among so many samples, which is what a batch of them is padded to.
  virtual int64_t mean_longest(int64_t /*samples*/) const { return length(); }
};

/// A matrix with a row for each sample, which `read(sample, row)` fills.
template <class T, class Read>
nn::Variable collate(nn::Context& context, const data::Batch& batch, int64_t columns, const Read& read) {
  const Span span(context.device().timeline(), context.device().compute(), "batch", {Activity::kData});
  std::vector<T> values(batch.size() * columns);
  for (int64_t row = 0; row < batch.size(); ++row) {
    read(batch.samples[row], std::span(values).subspan(row * columns, columns));
  }
  return {context, values, {batch.size(), columns}};
}

}  // namespace fsdp::trainer
