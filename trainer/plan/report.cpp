#include "trainer/plan/report.h"

#include <array>

#include "fsdp/core/format.h"
#include "runtime/arithmetic.h"
#include "runtime/check.h"

namespace fsdp::trainer {

std::string list_parts(const MemoryUse::Place& place) {
  const std::array<std::pair<int64_t, const char*>, 6> parts{{{place.parameters, "parameters"},
                                                              {place.gradients, "gradients"},
                                                              {place.optimizer, "optimizer state"},
                                                              {place.gathered, "gathered units"},
                                                              {place.activations, "activations"},
                                                              {place.workspaces, "workspaces"}}};
  std::string text;
  for (const auto& [bytes, words] : parts) {
    if (bytes > 0) text += fmt::format(", {} of {}", format_bytes(bytes), words);
  }
  if (const size_t last = text.rfind(','); last > 0 && last != std::string::npos) text.replace(last, 1, " and");
  return text.erase(0, 2);
}

std::string as_size_option(int64_t bytes) {
  const bool large = bytes >= int64_t{100} << 20;
  return fmt::format("{}{}", ceil_div(bytes, large ? 1 << 20 : 1 << 10), large ? "MiB" : "KiB");
}

std::string describe_limit(const PlannedRun& run) {
  if (run.has_budget()) return "a budget of " + format_bytes(run.memory_limit());
  return fmt::format("{} of a rank's {} of {} memory", format_bytes(run.memory_limit()),
                     format_bytes(run.device_bytes()), run.on_gpu() ? "GPU" : "host");
}

std::string describe_choice(const PlannedRun& run, const MemoryPlan& plan) {
  const Strategy& strategy = plan.strategy;
  std::string text = fmt::format("for {}, the choice is {} --param-dtype {}: each rank holds {}", describe_limit(run),
                                 strategy.describe(), run.param_dtype(), format_bytes(plan.peak_bytes()));
  if (strategy.offload == Offload::kDisk) {
    text += fmt::format(", and {} on disk", format_bytes(plan.memory.disk.total()));
  } else if (strategy.offload == Offload::kHost && run.on_gpu()) {
    text += fmt::format(", and {} on the host", format_bytes(plan.memory.host.total()));
  }
  const bool recomputes = strategy.recompute && !run.options.recompute;
  const bool offloads = strategy.offload != Offload::kNone && !run.options.offload;
  if (!recomputes && !offloads) return text;
  text += fmt::format(". Memory is short, so it pays in time for {}", !offloads    ? "recomputation"
                                                                      : recomputes ? "recomputation and offload"
                                                                                   : "offload");
  if (run.keeps_micro_batch && !run.options.micro_batch && strategy.micro_batch > 1) {
    text += ". It stays as near as it can to the checkpoint's micro-batch, and a lower --micro-batch may be faster";
  }
  return text;
}

}  // namespace fsdp::trainer
