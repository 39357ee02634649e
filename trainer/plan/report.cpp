#include "trainer/plan/report.h"

#include <nlohmann/json.hpp>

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

}  // namespace

std::string list_parts(const Place& place) {
  std::string text;
  for (const Part& part : kParts) {
    if (place.*part.bytes > 0) text += fmt::format(", {} of {}", format_bytes(place.*part.bytes), part.words);
  }
  if (const size_t last = text.rfind(','); last > 0 && last != std::string::npos) text.replace(last, 1, " and");
  return text.erase(0, 2);
}

std::string plan_as_text(const Run& run, const Plan& plan, std::string_view model, bool timed) {
  const bool on_gpu = run.job.space != Space::kHost;
  const int ranks = run.job.ranks.size;
  const bool one_host = run.job.ranks.one_host();
  const Breakdown& step = plan.step;
  std::string text = fmt::format(
      "{} ({} parameters) on {}, in steps of {}{}\n{} {}\n\n{}\nEach rank sends {} in a step{}.\n", model,
      format_count(static_cast<double>(run.parameters())), counted(ranks, on_gpu ? "GPU rank" : "CPU rank"),
      counted(run.settings.global_batch, "sample"),
      run.training.mixes_samples() ? "" : fmt::format(" of {} tokens", run.training.length()),
      run.options.memory_budget > 0 ? fmt::format("For a budget of {}:", format_bytes(run.options.memory_budget))
                                    : "With",
      plan.strategy.describe(), table(plan.memory, on_gpu), format_bytes(std::llround(step.sent_bytes)),
      one_host ? "" : fmt::format(", and {} of that to other hosts", format_bytes(std::llround(plan.network_bytes))));
  if (!timed) return text + "For an estimate of its time, give --compute-rate and --link-rate.\n";
  return text +
         fmt::format(
             "An estimate, at {:g} TFLOP/s and {:g} GB/s: {} a step.\nOf that, {} is compute, {} is exposed "
             "communication{}.\n",
             run.rates.flops / 1e12, (one_host ? run.rates.link_bytes : run.rates.network_bytes) / 1e9,
             format_seconds(step.total_seconds), format_seconds(step.compute()),
             format_seconds(step[Activity::kCommunication]),
             fmt::format(" and {} is the optimizer{}", format_seconds(step[Activity::kOptimizer] + step.offload()),
                         step.offload() > 0 ? " and offload" : ""));
}

std::string plan_as_json(const Run& run, const Plan& plan, bool timed) {
  const auto& [strategy, memory, kernel_workspace_bytes, step, network_bytes] = plan;
  Json json{{"ranks", run.job.ranks.size},
            {"parameters", run.parameters()},
            {"peak_bytes", plan.peak_bytes()},
            {"device", to_json(memory.device)},
            {"host", to_json(memory.host)},
            {"disk", to_json(memory.disk)},
            {"sent_bytes", std::llround(step.sent_bytes)},
            {"network_bytes", std::llround(run.job.ranks.one_host() ? step.sent_bytes : network_bytes)},
            {"settings",
             {{"device", run.job.space == Space::kHost ? "cpu" : "cuda"},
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
                        {"exposed_offload_ms", 1e3 * step.offload()}};
  }
  return json.dump() + "\n";
}

}  // namespace fsdp::trainer
