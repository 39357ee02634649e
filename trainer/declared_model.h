#pragma once

#include "fsdp/models.h"
#include "trainer/run_state.h"

namespace fsdp::trainer {

/// A model whose files have been checked, but which has no memory until it is sharded. Each kind knows how to open its
/// data, and refuses the inputs that are for another.
class DeclaredModel {
 public:
  /// Returns the kind that the config of `inputs.model` says. The rest is as for find_source. Collective.
  static std::unique_ptr<DeclaredModel> find(const JobState& job, const Inputs& inputs,
                                             models::Needs needs = models::Needs::kWeights,
                                             const std::string& commit = {});
  virtual ~DeclaredModel() = default;

  // One of these three comes before all that follows, since the data may decide the model's shape. They are collective.

  /// `saved` is the run that this one continues, if any.
  virtual Task open_for_training(const JobState& job, const TrainOptions& options, const RunState* saved) = 0;
  /// The task's training data is then the data to score.
  virtual Task open_for_evaluation(const JobState& job) = 0;
  /// A plan can do without data. Its samples then have the size that the inputs and the config give.
  virtual Task open_for_plan(const JobState& job, const TrainOptions& options) = 0;

  virtual nn::Module& model() const = 0;
  virtual StartingWeights starting_weights() const;
  /// Returns all of an export but the weights, and the options that belong to this kind. It may read all of the data.
  virtual RunState describe(const Task& task) const = 0;

  /// Collective.
  void require_same_on_all_ranks(const JobState& job) const;
  /// Throws unless all ranks load the same for `sample`, and notes that for describe(). Collective. Only a program's
  /// own dataset needs this, since files have been compared when they were opened.
  virtual void compare_sample(JobState& /*job*/, int64_t /*sample*/) {}
  /// Makes the source's weights, if it has any, the first values of the model, which is not sharded yet.
  void load_weights(DType rounded_to = DType::kFloat32) const;

  std::string name;            // For the log.
  models::ModelSource source;  // It is empty for a model of the user's own.

 protected:
  /// Enough samples for a plan of any number of steps.
  static constexpr int64_t kBlankSamples = int64_t{1} << 32;

  /// Throws unless the source's weights, if it has any, fit the model.
  void check_weights(const nn::Module& model, models::WeightOptions options = {});

 private:
  models::WeightOptions weight_options_;
};

/// Finds the source of `name`, and warns if it is a preset, such as gpt2, that shares its name with a trained model.
/// What it `needs` of a supported model on the Hub is downloaded, at `commit` if that is given. Collective.
models::ModelSource find_source(const JobState& job, const std::string& name,
                                models::Needs needs = models::Needs::kWeights, const std::string& commit = {});

}  // namespace fsdp::trainer
