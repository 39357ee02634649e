#include "trainer/own_model.h"

#include "collectives/agreement.h"
#include "kernels/cpu/backend.h"
#include "nn/context.h"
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

/// Returns the number and the hash of a sample, or nothing if it is damaged, which the first step will report. It is
/// loaded on a CPU back end of its own, so the hash is the same for every device, and the job's pools stay as they were
/// planned.
std::optional<std::string> describe_sample(const Dataset& data, int64_t sample) {
  const std::unique_ptr<Backend> cpu = make_cpu_backend();
  nn::Context context(*cpu);
  uint64_t hash = 0;
  const auto add = [&](const nn::Variable& x) {
    if (!x.defined()) return;
    const std::vector<float> values = x.to_vector();
    hash = derive_key(hash, checksum(std::as_bytes(std::span(values))));
  };
  try {
    const Batch batch = data.load(context, {.indices = {sample}});
    add(batch.inputs);
    add(batch.targets);
    for (const auto& [name, x] : batch.extra) add(x);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return fmt::format("sample {} with hash {:016x}", sample, hash);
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

void OwnModel::compare_sample(JobState& job, int64_t sample) {
  sample_ = describe_sample(*task_.training, sample);
  if (job.engine().any_rank(!sample_ || sample_ != describe_sample(*task_.training, sample))) {
    sample_.reset();
    return;
  }
  const std::string of_rank_0 = broadcast_text(job.host(), *sample_, 0, "the first sample");
  require(!job.engine().any_rank(of_rank_0 != *sample_),
          "the ranks load different data for sample {}. Give every rank the whole dataset, in the same order: the "
          "trainer deals the samples out",
          sample);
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
  const bool only_size_known = state.fixed.at("data") == task.training->Dataset::fingerprint();
  if (only_size_known && sample_) state.fixed["data (the first that it trains on)"] = *sample_;
  if (const auto* stack = dynamic_cast<const models::Stack*>(&model())) state.files = stack->files;
  return state;
}

}  // namespace fsdp::trainer
