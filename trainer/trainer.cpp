#include "fsdp/trainer.h"

#include <cstdio>

#include "io/hub_cache.h"
#include "runtime/check.h"
#include "sharding/job_handle.h"
#include "trainer/own_model.h"
#include "trainer/plan/preview.h"
#include "trainer/settings.h"
#include "trainer/training_run.h"

namespace fsdp {
namespace {

/// A job that was given no log shows only warnings, but whoever runs a trainer wants to see its progress.
void write_to_standard_error(const std::string& line) { std::fprintf(stderr, "%s\n", line.c_str()); }

/// Returns the commit that a resumed run began with, if its model was `name` on the Hub. The name may have come to
/// mean a newer one, on this machine or on a new one.
std::string commit_to_resume(const TrainOptions& options, const std::string& name) {
  const auto record = options.resume ? trainer::RunRecord::read(options.out) : std::nullopt;
  if (!record || !record->recipe || !record->recipe->options.contains("--model")) return {};
  for (const Path folder : record->recipe->options.at("--model")) {
    if (name_of_snapshot(folder) == name) return folder.filename();
  }
  return {};
}

std::unique_ptr<trainer::DeclaredModel> find_model(const JobState& job, const Inputs& inputs,
                                                   const TrainOptions& options, bool for_plan) {
  using enum models::Needs;
  if (for_plan) return trainer::DeclaredModel::find(job, inputs, inputs.data.empty() ? kConfig : kTokenizer);
  return trainer::DeclaredModel::find(job, inputs, kWeights, commit_to_resume(options, inputs.model));
}

}  // namespace

struct Trainer::State {
  using Declare = std::function<std::unique_ptr<trainer::DeclaredModel>(bool for_plan)>;

  State(Job& job, Declare declare_model, TrainOptions given)
      : context(job), declare(std::move(declare_model)), options(trainer::accept_options(state(), std::move(given))) {
    if (job.handle()->drops_information) state().set_log(Logger::to(write_to_standard_error, job.rank()));
  }

  JobState& state() const { return JobAccess::state(context.job()); }

  const trainer::Task& trained_task() {
    require(returned, "the trainer has no trained model until run() has returned. Call that first");
    return run->task();
  }

  nn::JobContext context;
  Declare declare;
  TrainOptions options;
  std::unique_ptr<trainer::DeclaredModel> declared;
  std::optional<trainer::TrainingRun> run;
  bool returned = false;
};

Trainer::Trainer(Job& job, std::function<detail::BoundObjective()> declare, Datasets data, TrainOptions options)
    : state_(std::make_unique<State>(
          job,
          [declare = std::move(declare), data](bool /*for_plan*/) {
            return std::make_unique<trainer::OwnModel>(declare, data);
          },
          std::move(options))) {}

Trainer::Trainer(Job& job, Inputs inputs, TrainOptions options)
    : state_(std::make_unique<State>(
          job,
          [this, inputs = std::move(inputs)](bool for_plan) {
            return find_model(state_->state(), inputs, state_->options, for_plan);
          },
          std::move(options))) {}

Trainer::~Trainer() = default;

Plan Trainer::plan(const PlanOptions& options) const {
  return trainer::preview_run(state_->state(), *state_->declare(/*for_plan=*/true), state_->options, options);
}

TrainResult Trainer::run() {
  require(!state_->run, "a trainer runs once. To go on, make another in a new job, with resume set");
  state_->declared = state_->declare(/*for_plan=*/false);
  const TrainResult result = state_->run.emplace(state_->context, *state_->declared, state_->options).run();
  state_->returned = true;
  return result;
}

std::shared_ptr<nn::Module> Trainer::trained_module() { return state_->trained_task().objective.model; }

nn::JobContext& Trainer::context() { return state_->context; }

Evaluation Trainer::evaluate(const Dataset& data) {
  const trainer::Task& task = state_->trained_task();
  return trainer::evaluate(state_->context, task.objective, data,
                           task.micro_batch_to_validate(data, state_->run->micro_batch()));
}

}  // namespace fsdp
