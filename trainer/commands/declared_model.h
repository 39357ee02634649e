#pragma once

#include "fsdp/models.h"
#include "trainer/commands/setup.h"
#include "trainer/run_state.h"

namespace fsdp::trainer {

struct Tasks {
  /// Throws if the options ask for validation that there is no data for.
  void check(const TrainOptions& options) const;

  std::unique_ptr<PlannableTask> training;
  std::unique_ptr<PlannableTask> validation;  // May be null.
};

/// Warns if `source` is a preset, such as gpt2, whose name is also that of a well-known trained model.
void warn_of_trained_namesake(const models::ModelSource& source, const Logger& log);

/// A model whose files have been checked, but which has no memory until load(). Each kind knows how to read its data,
/// and refuses the options that are for another.
class DeclaredModel {
 public:
  /// Of the kind that the config says.
  static std::unique_ptr<DeclaredModel> find(const std::string& name, const Logger& log,
                                             std::optional<float> dropout = {});
  virtual ~DeclaredModel() = default;

  /// These are collective. One comes before all that follows, since the data may decide the model's shape. `saved` is
  /// the run that this one continues, if any.
  virtual Tasks open_for_training(const TrainOptions& options, const Rank& rank, const RunState* saved) = 0;
  virtual std::unique_ptr<Task> open_for_evaluation(const EvalOptions& options, const Rank& rank) = 0;

  /// For a plan without data: `samples` of the size that the options and the config give.
  virtual std::unique_ptr<PlannableTask> open_blank(const StepOptions& options, int64_t samples) = 0;

  virtual models::Stack& stack() const = 0;
  /// All of an export but the weights, and the data and the options that belong to this kind. It may read all the data.
  virtual RunState describe(const TrainOptions& options, const Task& training) const = 0;

  /// Makes sure that all ranks have the same model, shards it and reads its weights, if it has any.
  void load(Rank& rank, const nn::ShardOptions& options, DType rounded_to = DType::kFloat32) const;
  /// The same for eval and generate, which warn if the weights are random. Without a dtype, it chooses one.
  void load_for_inference(Rank& rank, std::optional<DType> param_dtype, uint64_t seed = 0) const;

  models::ModelSource source;
  std::optional<models::WeightOptions> weights;  // It is absent if the weights are not to be read.

 protected:
  /// Checks the source's weights against stack(), if it has any.
  void open_weights(const models::WeightOptions& options = {});

  explicit DeclaredModel(models::ModelSource from) : source(std::move(from)) {}
};

}  // namespace fsdp::trainer
