#include "trainer/metrics_log.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

namespace fsdp::trainer {
namespace {

constexpr std::string_view kLineStart = R"({"step": )";

/// By their numbers and not by their count, since a file that was lost starts again in the middle of the run.
File keep_lines(const Path& path, int64_t last_step) {
  if (last_step == 0 || !std::filesystem::exists(path)) return {path, File::Mode::kCreate};
  File file(path, File::Mode::kUpdate);
  const Mapping old = file.map();
  std::string_view rest = old.text();
  for (size_t end = 0; rest.starts_with(kLineStart) && (end = rest.find('\n')) != std::string_view::npos;) {
    int64_t step = last_step + 1;
    std::from_chars(rest.data() + kLineStart.size(), rest.data() + end, step);
    if (step > last_step) break;
    rest.remove_prefix(end + 1);
  }
  std::filesystem::resize_file(path, old.text().size() - rest.size());
  return file;
}

}  // namespace

MetricsLog::MetricsLog(const Path& folder, int64_t kept_steps)
    : lines_(keep_lines(lines_path(folder), kept_steps)), events_(folder / "tensorboard", kept_steps) {}

void MetricsLog::record(const StepMetrics& metrics) const {
  std::string line = fmt::format("{}{}", kLineStart, metrics.step);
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
  if (metrics.loss_scale) add("loss_scale", *metrics.loss_scale);
  for (const auto& [name, value] : metrics.metrics) add(name, value);
  if (const auto& validation = metrics.validation) {
    add("val_loss", validation->loss);
    for (const auto& [name, value] : validation->metrics) add("val_" + name, value);
  }
  lines_.append(line + "}\n");
  events_.record(metrics.step, scalars);
}

void MetricsLog::sync() const {
  lines_.sync();
  events_.sync();
}

}  // namespace fsdp::trainer
