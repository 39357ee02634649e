#include "trainer/progress.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fsdp/core/format.h"

namespace fsdp::trainer {
namespace {

std::string describe_validation(const Evaluation& validation) {
  std::string text = fmt::format("  val_loss {:.4f}", validation.loss);
  for (const auto& [name, value] : validation.metrics) text += fmt::format("  val_{} {:.4f}", name, value);
  return text;
}

}  // namespace

Progress::Progress(Logger log, std::string_view target_noun, int64_t first_step, int64_t steps)
    : log_(std::move(log)), target_noun_(target_noun), first_step_(first_step), steps_(steps) {}

double Progress::elapsed_seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count();
}

void Progress::report_start(const Evaluation& validation) const {
  log_.info(fmt::format("step {:>{}}/{}{}", 0, std::to_string(steps_).size(), steps_, describe_validation(validation)));
}

void Progress::report(const StepMetrics& metrics) {
  unlogged_targets_ += metrics.targets;
  unlogged_tokens_ += metrics.tokens;
  unlogged_loss_ += metrics.loss * static_cast<double>(metrics.targets);
  for (const auto& [name, mean] : metrics.metrics)
    unlogged_metrics_[name] += mean * static_cast<double>(metrics.targets);
  unlogged_ms_ += metrics.step_ms;
  if (!std::isfinite(metrics.grad_norm)) ++unlogged_skips_;
  const double now = elapsed_seconds();
  const bool due = now - logged_at_seconds_ >= std::clamp(now / 10, 2.0, 60.0);
  if (!due && !metrics.validation && metrics.step != first_step_ && metrics.step != steps_) return;

  const auto targets = static_cast<double>(unlogged_targets_);
  const double items = unlogged_tokens_ > 0 ? static_cast<double>(unlogged_tokens_) : targets;
  std::string line = fmt::format("step {:>{}}/{}  loss {:.4f}  lr {:.2e}  {:>5} {}/s  {} per rank", metrics.step,
                                 std::to_string(steps_).size(), steps_, unlogged_loss_ / std::max(targets, 1.0),
                                 metrics.lr, format_count(items / unlogged_ms_ * 1000),
                                 unlogged_tokens_ > 0 ? "tokens" : target_noun_, format_bytes(metrics.peak_bytes));
  if (metrics.step == first_step_) {
    first_step_seconds_ = now;  // It touches all memory for the first time, so it says little about the others.
  } else {
    const double pace = (now - first_step_seconds_) / static_cast<double>(metrics.step - first_step_);
    line += fmt::format("  {} left", format_duration(pace * static_cast<double>(steps_ - metrics.step)));
  }
  for (const auto& [name, sum] : unlogged_metrics_)
    line += fmt::format("  {} {:.4f}", name, sum / std::max(targets, 1.0));
  if (metrics.validation) line += describe_validation(*metrics.validation);
  if (unlogged_skips_ > 0) line += fmt::format("  {} skipped as fp16 overflowed", unlogged_skips_);
  log_.info(line);
  logged_at_seconds_ = now;
  unlogged_targets_ = unlogged_tokens_ = unlogged_skips_ = 0;
  unlogged_loss_ = unlogged_ms_ = 0;
  unlogged_metrics_.clear();
}

}  // namespace fsdp::trainer
