#include "trainer/own_model.h"

#include "collectives/agreement.h"
#include "nn/module_access.h"
#include "runtime/check.h"
#include "runtime/hash.h"
#include "trainer/describe_run.h"

namespace fsdp::trainer {
namespace {

std::shared_ptr<const Dataset> borrowed(const Dataset* data) { return {std::shared_ptr<void>(), data}; }

/// Returns a hash of the files that the parameters' first values come from, or nothing if they are all random.
std::optional<uint64_t> hash_of_pretrained(const nn::Module& model) {
  std::optional<uint64_t> hash;
  for (const nn::Parameter& parameter : model.parameters()) {
    if (const auto values = nn::ModuleAccess::spec(parameter).pretrained)
      hash = derive_key(hash.value_or(0), values->files_hash);
  }
  return hash;
}

}  // namespace

OwnModel::OwnModel(const std::function<detail::BoundObjective()>& declare, Datasets data)
    : task_{declare(), declare, borrowed(data.training), borrowed(data.validation)},
      pretrained_(hash_of_pretrained(task_.model())) {
  name = "the model";
  for (const nn::Parameter& parameter : task_.model().parameters()) {
    require(!parameter.sharded(), "the model's '{}' is sharded already. Leave the sharding to the trainer",
            parameter.name());
  }
  require(declare().model != task_.objective.model,
          "the function that makes the model returned the same one twice. Make a new model in each call");
}

Task OwnModel::open_for_training(const JobState& job, const TrainOptions& /*options*/, const RunState* /*saved*/) {
  const auto sizes = [](const auto& data) { return data ? data->describe() : "none"; };
  require_agreement(job.host(), "the data", sizes(task_.training) + ", and to validate on " + sizes(task_.validation));
  return task_;
}

StartingWeights OwnModel::starting_weights() const {
  if (!pretrained_) return StartingWeights::kRandom;
  return task_.mixes_samples() ? StartingWeights::kImageModel : StartingWeights::kLanguageModel;
}

RunState OwnModel::describe(const Task& task) const {
  uint64_t shapes = 0;
  for (const nn::Parameter& parameter : model().parameters()) {
    shapes = derive_key(derive_key(shapes, parameter.name()), to_string(parameter.shape()));
  }
  RunState state{
      .fixed = {{"data", task.training->fingerprint()},
                {"model (its shapes)",
                 fmt::format("{} parameters with hash {:08x}", count_parameters(model()), shapes >> 32)},
                {kStartingWeights, pretrained_ ? fmt::format("hash {:016x}", *pretrained_) : kRandomWeights}}};
  if (const auto* stack = dynamic_cast<const models::Stack*>(&model())) state.files = stack->files;
  return state;
}

}  // namespace fsdp::trainer
