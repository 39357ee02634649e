#pragma once

#include "data/text_datasets.h"
#include "trainer/declared_model.h"

namespace fsdp::trainer {

/// A language model with its tokenizer. Its objective is the cross-entropy of each next token, or on preferences DPO.
class TextModel final : public DeclaredModel {
 public:
  /// Refuses an image model.
  TextModel(models::ModelSource from, Inputs inputs, const Logger& log);

  Task open_for_training(const JobState& job, const TrainOptions& options, const RunState* saved) override;
  Task open_for_evaluation(const JobState& job) override;
  Task open_for_plan(const JobState& job, const TrainOptions& options) override;
  nn::Module& model() const override { return *language_model; }
  RunState describe(const Task& task) const override;

  /// Tokenizes the files if need be. Collective.
  data::OpenedData open_data(const JobState& job, const std::vector<Path>& files);
  Task task_on(std::shared_ptr<const Dataset> training, std::shared_ptr<const Dataset> validation = nullptr) const;
  /// Returns `length` if there is one, having checked it against the model's context, and otherwise `usual`.
  int64_t choose_length(std::optional<int64_t> length, int64_t usual) const;

  nn::Handle<models::LanguageModel> language_model;
  data::ModelTokenizer text;

 private:
  using Tail = data::StreamDataset::Tail;

  /// A stream can be cut anywhere, so it gets no more than most machines can train on, whatever the model's context.
  int64_t usual_stream_length() const { return std::min<int64_t>(language_model->context(), 1024); }
  std::shared_ptr<const Dataset> make_dataset(const JobState& job, const data::Data& data,
                                              std::optional<int64_t> length, Tail tail) const;
  std::shared_ptr<const Dataset> make_text_dataset(const JobState& job, const data::Data& data,
                                                   std::optional<int64_t> length, Tail tail = Tail::kPadded) const;
  /// Adds what only training needs: the source's other parts, and its adapter.
  void complete_model() const;
  Dpo dpo() const { return {inputs_.dpo_beta.value_or(Dpo().beta)}; }

  Inputs inputs_;
  std::string data_identity_, data_formats_;  // Those of the training data, on rank 0.
  std::string val_data_identity_;
  std::optional<int64_t> resumed_length_;
  std::optional<std::tm> today_;  // What chat templates print. The first open_data() sets it, unless a saved run has.
};

/// Throws if any is given, since `model` takes no images.
void refuse_image_options(const data::ImageOptions& options, std::string_view model);

}  // namespace fsdp::trainer
