#include "trainer/metrics_log.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <cmath>

#include "io/json.h"

namespace fsdp::trainer {
namespace {

/// Whether a line is that of a step after `last_step`, or one that a kill has torn.
bool is_undone(std::string_view line, int64_t last_step) {
  const Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (record.is_discarded()) return line.starts_with('{') && !line.ends_with('\n');
  return record.contains("step") && record["step"].is_number() && record["step"] > last_step;
}

/// Lines go by their numbers and not by their count, since a file that was lost starts again in the middle of the run.
/// Whatever else has been written into the file stays.
File keep_lines(const Path& path, int64_t last_step) {
  if (last_step == 0 || !std::filesystem::exists(path)) return {path, File::Mode::kCreate};
  File file(path, File::Mode::kUpdate);
  const Mapping old = file.map();
  std::optional<size_t> cut;
  std::string kept_after_cut;
  for (std::string_view rest = old.text(); !rest.empty();) {
    const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
    const bool undone = is_undone(line, last_step);
    if (undone && !cut) cut = old.text().size() - rest.size();
    if (!undone && cut) kept_after_cut += line;
    if (!undone && !line.ends_with('\n')) kept_after_cut += '\n';
    rest.remove_prefix(line.size());
  }
  if (cut) std::filesystem::resize_file(path, *cut);
  file.append(kept_after_cut);
  return file;
}

}  // namespace

MetricsLog::MetricsLog(const Path& folder, int64_t kept_steps)
    : lines_(keep_lines(lines_path(folder), kept_steps)), events_(folder / "tensorboard", kept_steps) {}

void MetricsLog::record(const StepMetrics& metrics) const {
  std::string line = fmt::format(R"({{"step": {})", metrics.step);
  std::vector<Scalar> scalars;
  const auto add = [&](const std::string& key, auto value) {
    const bool finite = std::isfinite(static_cast<double>(value));  // JSON has no other numbers.
    line += fmt::format(R"(, "{}": {})", key, finite ? fmt::format("{}", value) : "null");
    if (finite) scalars.push_back({key, static_cast<double>(value)});
  };
  add("loss", metrics.loss);
  add("grad_norm", metrics.grad_norm);
  add("lr", metrics.lr);
  add("step_ms", std::round(metrics.step_ms * 1000) / 1000);
  add("peak_bytes", metrics.peak_bytes);
  if (metrics.tokens > 0) add("tokens", metrics.tokens);
  if (metrics.loss_scale) add("loss_scale", *metrics.loss_scale);
  for (const auto& [name, value] : metrics.metrics) add(name, value);
  const auto add_validation = [&](const std::string& prefix, const std::optional<Evaluation>& validation) {
    if (!validation) return;
    add(prefix + "loss", validation->loss);
    for (const auto& [name, value] : validation->metrics) add(prefix + name, value);
  };
  add_validation("initial_val_", metrics.initial_validation);
  add_validation("val_", metrics.validation);
  lines_.append(line + "}\n");
  events_.record(metrics.step, scalars);
}

void MetricsLog::sync() const {
  lines_.sync();
  events_.sync();
}

}  // namespace fsdp::trainer
