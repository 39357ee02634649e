#include "trainer/commands/default_schedule.h"

#include <algorithm>

#include "fsdp/models/resnet.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"

namespace fsdp::trainer {
namespace {

/// AdamW moves every weight by about the rate in each step. SGD moves it by the rate times its gradient, for which the
/// usual rate is gentle enough already.
double default_rate(const UpdateRule& rule, StartingWeights weights) {
  if (weights == StartingWeights::kRandom || rule.target<Sgd>() != nullptr) return 1e-3;
  return weights == StartingWeights::kLanguageModel ? 5e-5 : 1e-4;
}

/// A warm-up of one step would start at the full rate, so a short run gets two, if they are at most half of it.
int64_t default_warmup(StartingWeights weights, int64_t steps) {
  if (weights == StartingWeights::kRandom || steps < 4) return 0;
  return std::clamp<int64_t>(ceil_div(steps, 10), 2, 100);
}

}  // namespace

StartingWeights starting_weights(const models::ModelSource& source) {
  if (source.weights.empty()) return StartingWeights::kRandom;
  return models::is_image_model(source.config) ? StartingWeights::kImageModel : StartingWeights::kLanguageModel;
}

Schedule choose_schedule(const StepOptions& options, StartingWeights weights, int64_t steps) {
  const ScheduleOptions& given = options.schedule;
  const double lr = given.lr.value_or(default_rate(options.rule, weights));
  require(given.min_lr <= lr, "--min-lr {} is above --lr {}{}. Lower it, or give a higher --lr", given.min_lr, lr,
          given.lr ? "" : ", which is the default for this model");
  return {.kind = given.kind,
          .lr = lr,
          .min_lr = given.min_lr,
          .warmup_steps = given.warmup_steps.value_or(default_warmup(weights, steps))};
}

std::string describe_schedule(const Schedule& schedule, const ScheduleOptions& given, StartingWeights weights) {
  const auto note = [&](bool is_given) {
    if (is_given) return "";
    return weights == StartingWeights::kRandom ? " (the default for random weights)" : " (the default for fine-tuning)";
  };
  const std::string warmup = schedule.warmup_steps == 0
                                 ? "no warm-up"
                                 : fmt::format("a warm-up of {}{}", counted(schedule.warmup_steps, "step"),
                                               note(given.warmup_steps.has_value()));
  return fmt::format(
      "learning rate {}{}, with {}, then {}", schedule.lr, note(given.lr.has_value()), warmup,
      schedule.kind == Schedule::Kind::kCosine ? fmt::format("a cosine to {}", schedule.min_lr) : "constant");
}

}  // namespace fsdp::trainer
