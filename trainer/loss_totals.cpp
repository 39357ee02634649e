#include "trainer/loss_totals.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "fsdp/core/format.h"
#include "nn/autograd.h"
#include "runtime/check.h"

namespace fsdp::trainer {
namespace {

/// A metric's name becomes a key in metrics.jsonl, beside the trainer's own.
void check_metric_name(const std::string& name) {
  constexpr std::array<std::string_view, 8> kTaken{"step", "tokens",  "loss",       "grad_norm",
                                                   "lr",   "step_ms", "peak_bytes", "loss_scale"};
  const auto plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_' || letter == '/'; };
  require(!name.empty() && std::ranges::all_of(name, plain),
          "the objective has a metric named {}. Use letters, digits, '_' and '/'", quote(name));
  require(
      std::ranges::find(kTaken, name) == kTaken.end() && !name.starts_with("val_") && !name.starts_with("initial_val_"),
      "the objective has a metric named {}, which the trainer keeps for its own. Give it another name", quote(name));
}

}  // namespace

LossTotals::LossTotals(Engine& engine) : engine_(engine), loss_(kernels::make_exact_total(engine.backend())) {}

void LossTotals::check(const Loss& loss) {
  const auto check_term = [&](const nn::Variable& term, std::string_view name) {
    require(term.defined() && term.shape().numel() == 1 && is_compute_type(term.dtype()),
            "the objective's {} is not a floating scalar. Return its sum over the batch, as nn::sum gives it", name);
  };
  check_term(loss.sum, "loss");
  if (batches_++ == 0) {
    for (const auto& [name, term] : loss.metrics) {
      check_metric_name(name);
      metrics_[name] = kernels::make_exact_total(engine_.backend());
    }
  }
  const auto same_name = [](const auto& total, const auto& term) { return total.first == term.first; };
  require(std::ranges::equal(metrics_, loss.metrics, same_name),
          "the objective's metrics differ between batches. Return the same ones for all, even for an empty batch");
  for (const auto& [name, term] : loss.metrics) check_term(term, name);
}

void LossTotals::add(const Loss& loss, const Samples& samples) {
  const auto add = [&](const Tensor& total, const nn::Variable& term) {
    const nn::Variable wide = nn::cast(nn::detach(term), DType::kFloat32);
    if (samples.size() > 0) kernels::add_exactly(engine_.backend(), total, value_of(wide));
  };
  add(loss_, loss.sum);
  for (const auto& [name, term] : loss.metrics) add(metrics_.at(name), term);
}

void LossTotals::reduce() {
  engine_.all_reduce(loss_, "loss");
  for (const auto& [name, total] : metrics_) engine_.all_reduce(total, "metric " + name);
}

double LossTotals::mean(const Tensor& total, int64_t count) const {
  return kernels::read_exact_total(engine_.backend(), total) / static_cast<double>(count);
}

std::map<std::string, double> LossTotals::mean_metrics(int64_t count) const {
  std::map<std::string, double> means;
  for (const auto& [name, total] : metrics_) means[name] = mean(total, count);
  return means;
}

}  // namespace fsdp::trainer

fsdp::nn::Variable fsdp::count_correct(const nn::Variable& logits, const nn::Variable& targets) {
  const int64_t classes = logits.shape().columns();
  require(targets.dtype() == DType::kInt32 && targets.shape().numel() * classes == logits.shape().numel(),
          "count_correct got logits of {} and {} targets of {}. Give an int32 target for each row", logits.shape(),
          targets.dtype(), targets.shape());
  const std::vector<float> scores = logits.to_vector();
  const std::vector<int32_t> wanted = to_host<int32_t>(targets.context().device(), value_of(targets));
  std::array<float, 1> correct{};
  for (int64_t i = 0; i < std::ssize(wanted); ++i) {
    const std::span row = std::span(scores).subspan(i * classes, classes);
    if (std::ranges::max_element(row) - row.begin() == wanted[i]) ++correct[0];
  }
  return {logits.context(), correct, Shape()};
}
