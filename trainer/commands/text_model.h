#pragma once

#include "trainer/commands/declared_model.h"
#include "trainer/data/data.h"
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

  /// Tokenizes a file if need be. Collective.
  Data open_data(const std::string& path, const Rank& rank);

  nn::Handle<models::LanguageModel> model;
  ModelTokenizer text;

 private:
  /// Its context, but no more than most machines can train on: some models have room for 131,072 tokens.
  int64_t default_length() const { return std::min<int64_t>(model->context(), 1024); }
  /// For samples of `length`, with a warning if that cuts records short.
  Data open_data(const std::string& path, const Rank& rank, int64_t length);
  /// Checks the data against the model, and between the ranks.
  std::unique_ptr<PlannableTask> make_task(const Data& data, const Rank& rank, int64_t length) const;

  std::optional<std::tm> today_;  // What chat templates print. The first open_data() sets it, unless a saved run has.
};

/// Throws if any is given, since `model` takes no images.
void refuse_image_options(const ImageOptions& options, std::string_view model);

}  // namespace fsdp::trainer
