#include "trainer/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "data/sample_order.h"
#include "fsdp/core/format.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp {

StepCount StepCount::share(double fraction) {
  require(fraction >= 0 && fraction <= 1, "{} is no share of a run. Give one from 0 to 1, such as 0.03", fraction);
  StepCount count = 0;
  count.share_ = fraction;
  return count;
}

int64_t StepCount::of(int64_t run_steps) const { return share_ > 0 ? data::share_of(run_steps, share_) : steps_; }

}  // namespace fsdp

namespace fsdp::trainer {
namespace {

/// AdamW moves every weight by about the rate in each step, as Muon is scaled to. SGD moves it by the rate times its
/// gradient, for which the usual rate is gentle enough already. Adapters start at zero and have few weights, so they
/// need a higher rate. Preferences need a far lower one, since nothing in their loss keeps the chosen answers likely.
double default_rate(const UpdateRule& rule, StartingWeights weights, Method method) {
  const bool sgd = rule.target<Sgd>() != nullptr;
  const auto* muon = rule.target<Muon>();
  require(sgd || rule.target<AdamW>() != nullptr || (muon != nullptr && muon->match_rms_adamw),
          "the trainer knows no usual learning rate for {}. Give it an lr", rule.name());
  if (sgd || weights == StartingWeights::kRandom) return 1e-3;
  if (method.preferences) return method.adapters ? 1e-5 : 1e-6;
  if (method.adapters) return 2e-4;
  return weights == StartingWeights::kLanguageModel ? 5e-5 : 1e-4;
}

/// A warm-up of one step would start at the full rate, so a short run gets two, if they are at most half of it.
int64_t default_warmup(StartingWeights weights, int64_t steps) {
  if (weights == StartingWeights::kRandom || steps < 4) return 0;
  return std::clamp<int64_t>(ceil_div(steps, 10), 2, 100);
}

std::string describe_decay(const LrSchedule& schedule) {
  switch (schedule.kind) {
    case Schedule::kCosine: return fmt::format("a cosine to {}", schedule.min_lr);
    case Schedule::kLinear: return fmt::format("a linear decay to {}", schedule.min_lr);
    case Schedule::kWsd:
      return fmt::format("constant until a linear decay to {} over the last {}", schedule.min_lr,
                         counted(schedule.cooldown_steps, "step"));
    case Schedule::kConstant: break;
  }
  return "constant";
}

}  // namespace

double LrSchedule::rate(int64_t step, int64_t steps) const {
  if (step <= warmup_steps) return lr * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (kind == Schedule::kConstant) return lr;
  const int64_t stable_until = kind == Schedule::kWsd ? std::max(steps - cooldown_steps, warmup_steps) : warmup_steps;
  if (step <= stable_until) return lr;
  const double progress = static_cast<double>(step - 1 - stable_until) / static_cast<double>(steps - stable_until);
  if (kind != Schedule::kCosine) return min_lr + (lr - min_lr) * (1 - progress);
  return min_lr + (lr - min_lr) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

std::string_view LrSchedule::name() const {
  return std::ranges::find(kSchedules, kind, &decltype(kSchedules)::value_type::second)->first;
}

LrSchedule choose_schedule(const TrainOptions& options, StartingWeights weights, Method method, int64_t steps) {
  const bool given = options.optimizer.lr() != kAutoLr;
  const double lr = given ? options.optimizer.lr() : default_rate(options.optimizer, weights, method);
  require(options.min_lr <= lr, "--min-lr {} is above --lr {}{}. Lower it, or give a higher --lr", options.min_lr, lr,
          given ? "" : ", which is the default for this model");
  require(options.schedule == Schedule::kWsd || !options.cooldown,
          "--cooldown has an effect only with --schedule wsd. Give that, or leave it out");
  constexpr double kUsualCooldown = 0.2;
  return {.kind = options.schedule,
          .lr = lr,
          .min_lr = options.min_lr,
          .warmup_steps = options.warmup.value_or(default_warmup(weights, steps)).of(steps),
          .cooldown_steps = options.cooldown.value_or(StepCount::share(kUsualCooldown)).of(steps)};
}

std::string describe_schedule(const LrSchedule& schedule, const TrainOptions& given, StartingWeights weights) {
  const auto note = [&](bool is_given) {
    if (is_given) return "";
    return weights == StartingWeights::kRandom ? " (the default for random weights)" : " (the default for fine-tuning)";
  };
  const std::string warmup =
      schedule.warmup_steps == 0
          ? "no warm-up"
          : fmt::format("a warm-up of {}{}", counted(schedule.warmup_steps, "step"), note(given.warmup.has_value()));
  return fmt::format("learning rate {}{}, with {}, then {}", schedule.lr, note(given.optimizer.lr() != kAutoLr), warmup,
                     describe_decay(schedule));
}

}  // namespace fsdp::trainer
