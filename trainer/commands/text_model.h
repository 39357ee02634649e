#pragma once

#include "data/data.h"
#include "trainer/commands/declared_model.h"
#include "trainer/text_task.h"

namespace fsdp::trainer {

/// A language model with its tokenizer.
class TextModel final : public DeclaredModel {
 public:
  /// Refuses an image model.
  TextModel(models::ModelSource from, const Logger& log, std::optional<float> dropout = {});

  Tasks open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) override;
  std::unique_ptr<Task> open_for_evaluation(const EvalOptions& options, const Rank& rank) override;
  std::unique_ptr<PlannableTask> open_blank(const StepOptions& options, int64_t samples) override;
  models::Stack& stack() const override { return *model; }
  RunState describe(const TrainOptions& options, const Task& training) const override;

  /// Tokenizes the files if need be. Collective.
  data::OpenedData open_data(const std::vector<std::string>& paths, std::optional<data::DataFormat> format,
                             const Rank& rank);

  nn::Handle<models::LanguageModel> model;
  data::ModelTokenizer text;

 private:
  /// A stream can be cut anywhere, so it gets no more than most machines can train on, whatever the model's context.
  int64_t default_stream_length() const { return std::min<int64_t>(model->context(), 1024); }
  /// Checks the data against the model, and between the ranks. Warns if `length` cuts records short.
  std::unique_ptr<PlannableTask> make_task(const data::Data& data, const Rank& rank, std::optional<int64_t> length,
                                           NextTokenTask::Tail tail) const;

  std::string data_identity_, data_formats_;  // Those of the training data, on rank 0.
  std::optional<int64_t> resumed_length_;
  std::optional<std::tm> today_;  // What chat templates print. The first open_data() sets it, unless a saved run has.
};

/// Throws if any is given, since `model` takes no images.
void refuse_image_options(const ImageOptions& options, std::string_view model);

}  // namespace fsdp::trainer
