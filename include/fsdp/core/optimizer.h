// What an optimizer does to a parameter: AdamW, SGD, Muon, or a rule of your own. A rule of your own is a plain struct:
//
//     struct Lion {
//       static constexpr const char* kName = "Lion";
//       static constexpr std::array kState{"exp_avg"};
//       double lr = 1e-4, beta1 = 0.9, beta2 = 0.99;
//
//       void update(fsdp::nn::ParameterUpdate& p) const {
//         fsdp::nn::Variable& momentum = p.state("exp_avg");
//         p.weight = p.weight - lr * sign(beta1 * momentum + (1 - beta1) * p.grad);
//         momentum = beta2 * momentum + (1 - beta2) * p.grad;
//       }
//     };
//
// The library shards, offloads, plans and saves the state. docs/extending.md has the details.
#pragma once

#include <any>
#include <concepts>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "fsdp/core/update_rules.h"

namespace fsdp {

namespace nn {
class ParameterUpdate;  // fsdp/nn/update.h defines it.
}

/// Every rule has a name, which checkpoints record, and a learning rate, which set_lr and schedules assign to.
template <class Rule>
concept NamedRule = std::convertible_to<decltype(Rule::kName), std::string> &&
    std::floating_point<decltype(Rule::lr)> && std::copy_constructible<Rule>;

/// An element-wise rule treats each element by itself, as AdamW and Lion do. Its update() gets flat chunks of this
/// rank's shards, and needs no communication.
template <class Rule>
concept ElementwiseRule = NamedRule<Rule> && requires(const Rule& rule, nn::ParameterUpdate& p) {
  rule.update(p);
};

/// A matrix rule combines the elements of a parameter, as LAMB does. Its update_matrix() gets each parameter
/// whole and in its own shape, on one rank of the sharding group.
template <class Rule>
concept MatrixRule = NamedRule<Rule> && requires(const Rule& rule, nn::ParameterUpdate& p) {
  rule.update_matrix(p);
};

namespace detail {

struct RuleArguments;

struct AnyMember {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class Aggregate, class... Members>
consteval int count_members() {
  if constexpr (requires { Aggregate{Members{}..., AnyMember{}}; }) {
    return count_members<Aggregate, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

std::string list_numbers(std::initializer_list<double> numbers);

/// Lists the values of a rule's members, unless the rule lists its settings itself.
template <class Rule>
std::string list_settings(const Rule& rule) {
  const auto list = []<class... T>(const T&... members) {
    static_assert(((std::is_arithmetic_v<T> || std::is_enum_v<T>)&&...),
                  "a rule whose members are not all numbers needs `std::string settings() const`");
    return list_numbers({static_cast<double>(members)...});
  };
  // clang-format off
  if constexpr (requires { rule.settings(); }) { return rule.settings(); }
  else if constexpr (count_members<Rule>() == 1) { const auto& [a] = rule; return list(a); }
  else if constexpr (count_members<Rule>() == 2) { const auto& [a, b] = rule; return list(a, b); }
  else if constexpr (count_members<Rule>() == 3) { const auto& [a, b, c] = rule; return list(a, b, c); }
  else if constexpr (count_members<Rule>() == 4) { const auto& [a, b, c, d] = rule; return list(a, b, c, d); }
  else if constexpr (count_members<Rule>() == 5) { const auto& [a, b, c, d, e] = rule; return list(a, b, c, d, e); }
  else if constexpr (count_members<Rule>() == 6) {
    const auto& [a, b, c, d, e, f] = rule; return list(a, b, c, d, e, f);
  } else if constexpr (count_members<Rule>() == 7) {
    const auto& [a, b, c, d, e, f, g] = rule; return list(a, b, c, d, e, f, g);
  } else {
    static_assert(count_members<Rule>() == 8,
                  "a rule that is not an aggregate of at most 8 members needs `std::string settings() const`");
    const auto& [a, b, c, d, e, f, g, h] = rule; return list(a, b, c, d, e, f, g, h);
  }
  // clang-format on
}

}  // namespace detail

namespace nn::detail {

/// Shows the arguments to `update` as variables, and takes back those that it assigns to.
void update_with_variables(fsdp::detail::RuleArguments& arguments, const std::function<void(ParameterUpdate&)>& update);

}  // namespace nn::detail

/// A copy of any rule, with its settings. It holds no state: that belongs to the job.
class UpdateRule {
 public:
  UpdateRule() : UpdateRule(AdamW{}) {}
  UpdateRule(const AdamW& rule);  // NOLINT(google-explicit-constructor)
  UpdateRule(const Muon& rule);   // NOLINT(google-explicit-constructor)
  UpdateRule(const Sgd& rule);    // NOLINT(google-explicit-constructor)

  template <class Rule>
  requires(ElementwiseRule<Rule> != MatrixRule<Rule>) UpdateRule(Rule rule)  // NOLINT(google-explicit-constructor)
      : UpdateRule(std::move(rule), Rule::kName, MatrixRule<Rule> ? Kind::kMatrix : Kind::kElementwise,
                   apply_to_variables<Rule>) {
    if constexpr (requires { Rule::kState; }) state_names_.assign(std::begin(Rule::kState), std::end(Rule::kState));
  }

  /// "AdamW", "SGD", "Muon", or the rule's kName.
  const std::string& name() const { return name_; }
  /// The name with every setting, as in "SGD(0.1, 0.9, 0)". Ranks compare this text.
  std::string describe() const { return name_ + "(" + list_settings_(rule_) + ")"; }
  /// The arrays that the rule keeps for each parameter. They are fp32, have its shape, and start as zeros.
  const std::vector<std::string>& state_names() const { return state_names_; }

  double lr() const { return read_(rule_).lr; }
  void set_lr(double lr) { write_(rule_, {lr, weight_decay()}); }
  /// The rule's `weight_decay` member, or nothing if it has none.
  std::optional<double> weight_decay() const { return read_(rule_).weight_decay; }
  /// Returns the same rule with a weight decay of 0, as is usual for biases and norms.
  UpdateRule without_weight_decay() const;

  /// The rule itself if it is a `Rule`, and otherwise null.
  template <class Rule>
  const Rule* target() const {
    return std::any_cast<Rule>(&rule_);
  }

 private:
  friend struct RuleAccess;

  /// A fused rule is one kernel that also unscales the gradient and writes the half-precision copy.
  enum class Kind : unsigned char { kFused, kElementwise, kMatrix, kMuon };
  using Apply = void (*)(const std::any& rule, detail::RuleArguments& arguments);

  struct Rates {
    double lr;
    std::optional<double> weight_decay;
  };

  template <class Rule>
  UpdateRule(Rule rule, std::string name, Kind kind, Apply apply)
      : rule_(std::move(rule)),
        name_(std::move(name)),
        kind_(kind),
        apply_(apply),
        read_(read_rates<Rule>),
        write_(write_rates<Rule>),
        list_settings_([](const std::any& any) { return detail::list_settings(std::any_cast<const Rule&>(any)); }) {}

  template <class Rule>
  static Rates read_rates(const std::any& any) {
    const auto& rule = std::any_cast<const Rule&>(any);
    Rates rates{rule.lr, std::nullopt};
    if constexpr (requires { rule.weight_decay; }) rates.weight_decay = rule.weight_decay;
    return rates;
  }

  template <class Rule>
  static void write_rates(std::any& any, const Rates& rates) {
    auto& rule = std::any_cast<Rule&>(any);
    rule.lr = static_cast<decltype(rule.lr)>(rates.lr);
    if constexpr (requires { rule.weight_decay; }) {
      rule.weight_decay = static_cast<decltype(rule.weight_decay)>(rates.weight_decay.value_or(0));
    }
  }

  template <class Rule>
  static void apply_to_variables(const std::any& any, detail::RuleArguments& arguments) {
    nn::detail::update_with_variables(arguments, [&rule = std::any_cast<const Rule&>(any)](nn::ParameterUpdate& p) {
      if constexpr (MatrixRule<Rule>) {
        rule.update_matrix(p);
      } else {
        rule.update(p);
      }
    });
  }

  std::any rule_;
  std::string name_;
  std::vector<std::string> state_names_;
  Kind kind_;
  Apply apply_;
  Rates (*read_)(const std::any& rule);
  void (*write_)(std::any& rule, const Rates& rates);
  std::string (*list_settings_)(const std::any& rule);
};

}  // namespace fsdp
