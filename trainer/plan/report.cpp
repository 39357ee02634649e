#include "trainer/plan/report.h"

#include <nlohmann/json.hpp>

#include "runtime/arithmetic.h"
#include "runtime/check.h"
#include "runtime/format.h"

namespace fsdp::trainer {
namespace {

using Json = nlohmann::ordered_json;
using Place = MemoryUse::Place;

struct Part {
  const char* key;
  const char* words;
  int64_t Place::*bytes;
};

constexpr std::array<Part, 6> kParts{{{"parameters", "parameters", &Place::parameters},
                                      {"gradients", "gradients", &Place::gradients},
                                      {"optimizer", "optimizer state", &Place::optimizer},
                                      {"gathered", "gathered units", &Place::gathered},
                                      {"activations", "activations", &Place::activations},
                                      {"workspaces", "workspaces", &Place::workspaces}}};

std::string table(const MemoryUse& memory, bool on_gpu) {
  const auto row = [&](const char* title, const auto& cell) {
    return fmt::format("  {:<16}{:>12}{}{:>12}\n", title, cell(memory.device, on_gpu ? "GPU" : "memory"),
                       on_gpu ? fmt::format("{:>12}", cell(memory.host, "host")) : "", cell(memory.disk, "disk"));
  };
  const auto size = [](int64_t bytes) { return bytes > 0 ? format_bytes(bytes) : "-"; };
  std::string text = row("For each rank", [](const Place& /*place*/, const char* name) { return name; });
  for (const Part& part : kParts) {
    text += row(part.words, [&](const Place& place, const char* /*name*/) { return size(place.*part.bytes); });
  }
  return text + row("peak", [&](const Place& place, const char* /*name*/) { return size(place.total()); });
}

Json to_json(const Place& place) {
  Json json;
  for (const Part& part : kParts) json[part.key] = place.*part.bytes;
  json["total"] = place.total();
  return json;
}

/// The options that would make the same run without the planner.
std::string describe_settings(const Run& run, const Strategy& strategy) {
  return fmt::format("{} --param-dtype {}", strategy.describe(), run.options.compute_dtype());
}

/// The parts are exclusive, so they add up to the step.
std::string list_times(const Breakdown& step) {
  constexpr double kLeastShare = 0.001;
  std::vector<std::string> parts{format_seconds(step.compute()) + " is compute",
                                 format_seconds(step[Activity::kCommunication]) + " is exposed communication",
                                 format_seconds(step[Activity::kOptimizer]) + " is the optimizer"};
  if (step.offload() > 0) parts.push_back(format_seconds(step.offload()) + " is exposed offload");
  if (step.other() > kLeastShare * step.total_seconds) parts.push_back(format_seconds(step.other()) + " is idle");
  std::string text = parts.front();
  for (size_t i = 1; i < parts.size(); ++i) text += (i + 1 < parts.size() ? ", " : " and ") + parts[i];
  return text;
}

}  // namespace

std::string list_parts(const Place& place) {
  std::string text;
  for (const Part& part : kParts) {
    if (place.*part.bytes > 0) text += fmt::format(", {} of {}", format_bytes(place.*part.bytes), part.words);
  }
  if (const size_t last = text.rfind(','); last > 0 && last != std::string::npos) text.replace(last, 1, " and");
  return text.erase(0, 2);
}

std::string as_size_option(int64_t bytes) {
  const bool large = bytes >= int64_t{100} << 20;
  return fmt::format("{}{}", ceil_div(bytes, large ? 1 << 20 : 1 << 10), large ? "MiB" : "KiB");
}

std::string describe_limit(const Run& run) {
  if (run.has_budget()) return "a budget of " + format_bytes(run.memory_limit());
  return fmt::format("{} of a rank's {} of {} memory", format_bytes(run.memory_limit()),
                     format_bytes(run.device_bytes()), run.on_gpu() ? "GPU" : "host");
}

std::string describe_choice(const Run& run, const Plan& plan) {
  const Strategy& strategy = plan.strategy;
  std::string text = fmt::format("for {}, the choice is {}: each rank holds {}", describe_limit(run),
                                 describe_settings(run, strategy), format_bytes(plan.peak_bytes()));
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

std::string plan_as_text(const Run& run, const Plan& plan, const StepCost& cost, std::string_view model, bool timed) {
  const bool one_host = run.job.ranks.one_host();
  const Breakdown& step = cost.parts;
  std::string text = fmt::format(
      "{} ({} parameters) on {}, in steps of {}{}\n{} {}\n\n{}\nEach rank sends {} in a step{}.\n", model,
      format_count(static_cast<double>(run.parameters())),
      counted(run.job.ranks.size, run.on_gpu() ? "GPU rank" : "CPU rank"), counted(run.settings.global_batch, "sample"),
      run.training.mixes_samples() ? "" : fmt::format(" of {} tokens", run.training.length()),
      plan.peak_bytes() > run.memory_limit() ? fmt::format("Too large for {}, even with", describe_limit(run))
      : run.was_chosen(plan.strategy)        ? fmt::format("For {}:", describe_limit(run))
                                             : "With",
      describe_settings(run, plan.strategy), table(plan.memory, run.on_gpu()),
      format_bytes(std::llround(step.sent_bytes)),
      one_host ? "" : fmt::format(", and {} of that to other hosts", format_bytes(std::llround(cost.network_bytes))));
  if (!timed) return text + "For an estimate of its time, give --compute-rate and --link-rate.\n";
  return text + fmt::format("An estimate, at {:g} TFLOP/s and {:g} GB/s: {} a step.\nOf that, {}.\n",
                            run.rates.flops / 1e12, (one_host ? run.rates.link_bytes : run.rates.network_bytes) / 1e9,
                            format_seconds(step.total_seconds), list_times(step));
}

std::string plan_as_json(const Run& run, const Plan& plan, const StepCost& cost, bool timed) {
  const auto& [strategy, memory, kernel_workspace_bytes] = plan;
  const auto& [step, network_bytes] = cost;
  Json json{{"ranks", run.job.ranks.size},
            {"parameters", run.parameters()},
            {"peak_bytes", plan.peak_bytes()},
            {"limit_bytes", run.memory_limit()},
            {"fits", plan.peak_bytes() <= run.memory_limit()},
            {"device", to_json(memory.device)},
            {"host", to_json(memory.host)},
            {"disk", to_json(memory.disk)},
            {"sent_bytes", std::llround(step.sent_bytes)},
            {"network_bytes", std::llround(run.job.ranks.one_host() ? step.sent_bytes : network_bytes)},
            {"settings",
             {{"device", run.on_gpu() ? "cuda" : "cpu"},
              {"param_dtype", to_string(run.options.compute_dtype())},
              {"global_batch", run.settings.global_batch},
              {"micro_batch", strategy.micro_batch},
              {"reshard", strategy.reshard},
              {"prefetch", strategy.prefetch},
              {"recompute", strategy.recompute},
              {"offload", to_option(strategy.offload)}}}};
  if (timed) {
    json["estimate"] = {{"step_ms", 1e3 * step.total_seconds},
                        {"compute_ms", 1e3 * step.compute()},
                        {"exposed_communication_ms", 1e3 * step[Activity::kCommunication]},
                        {"optimizer_ms", 1e3 * step[Activity::kOptimizer]},
                        {"exposed_offload_ms", 1e3 * step.offload()},
                        {"idle_ms", 1e3 * step.other()}};
  }
  return json.dump() + "\n";
}

}  // namespace fsdp::trainer
