#include "sharding/update_rule.h"

#include <algorithm>
#include <cmath>

#include "kernels/kernels.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

kernels::Update fused_tensors(const RuleArguments& arguments) {
  return {arguments.weight, arguments.grad, arguments.grad_factor, arguments.copy};
}

void apply_adamw(const std::any& rule, RuleArguments& arguments) {
  kernels::adamw_step(arguments.on, fused_tensors(arguments), arguments.state[0], arguments.state[1],
                      std::any_cast<const AdamW&>(rule), arguments.step);
}

void apply_sgd(const std::any& rule, RuleArguments& arguments) {
  kernels::sgd_step(arguments.on, fused_tensors(arguments), arguments.state.empty() ? Tensor() : arguments.state[0],
                    std::any_cast<const Sgd&>(rule));
}

void require_not_negative(std::string_view name, double value) {
  require(std::isfinite(value) && value >= 0, "the optimizer's {} must be 0 or more, not {}", name, value);
}

void require_fraction(std::string_view name, double value) {
  require(value >= 0 && value < 1, "the optimizer's {} must be at least 0 and below 1, not {}", name, value);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](char c) { return c > ' ' && c <= '~' && c != '/'; });
}

}  // namespace

std::string detail::list_numbers(std::initializer_list<double> numbers) {
  std::string text;
  for (const double number : numbers) text += fmt::format("{}{}", text.empty() ? "" : ", ", number);
  return text;
}

UpdateRule::UpdateRule(const AdamW& rule) : UpdateRule(rule, "AdamW", Kind::kFused, apply_adamw) {
  state_names_ = {"exp_avg", "exp_avg_sq"};
}

UpdateRule::UpdateRule(const Sgd& rule) : UpdateRule(rule, "SGD", Kind::kFused, apply_sgd) {
  if (rule.momentum != 0) state_names_ = {"momentum_buffer"};
}

/// MuonUpdate runs this rule, which never sees its weights or its state whole.
UpdateRule::UpdateRule(const Muon& rule) : UpdateRule(rule, "Muon", Kind::kMuon, nullptr) {
  state_names_ = {"momentum_buffer"};
}

UpdateRule UpdateRule::without_weight_decay() const {
  UpdateRule copy = *this;
  write_(copy.rule_, {lr(), 0});
  return copy;
}

void check_rule(const UpdateRule& rule) {
  require_not_negative("learning rate", rule.lr());
  require_not_negative("weight decay", rule.weight_decay().value_or(0));
  if (const auto* sgd = rule.target<Sgd>()) require_not_negative("momentum", sgd->momentum);
  if (const auto* adamw = rule.target<AdamW>()) {
    require_fraction("beta1", adamw->beta1);
    require_fraction("beta2", adamw->beta2);
    require(adamw->epsilon > 0, "the optimizer's epsilon must be positive, not {}", adamw->epsilon);
  }
  if (const auto* muon = rule.target<Muon>()) {
    constexpr int kMostSteps = 99;
    require_fraction("momentum", muon->momentum);
    require(muon->epsilon > 0, "the optimizer's epsilon must be positive, not {}", muon->epsilon);
    require(muon->ns_steps >= 1 && muon->ns_steps <= kMostSteps, "Muon's ns_steps must be from 1 to {}, not {}",
            kMostSteps, muon->ns_steps);
  }
  require(is_plain_name(rule.name()), "an optimizer cannot be named '{}'. Give it an ASCII name with no space or slash",
          rule.name());
  for (const std::string& name : rule.state_names()) {
    require(
        is_plain_name(name) && name != "step" && std::ranges::count(rule.state_names(), name) == 1,
        "{} cannot have state named '{}'. The names of its state must differ from each other and from 'step', and be "
        "ASCII with no space or slash",
        rule.name(), name);
  }
}

std::string state_suffix(const UpdateRule& rule, std::string_view array) {
  if (RuleAccess::kind(rule) == RuleKind::kFused) return fmt::format("/{}", array);
  return fmt::format("/{}/{}", rule.name(), array);
}

}  // namespace fsdp
