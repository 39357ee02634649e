// The library's side of UpdateRule: the one call through which every rule updates tensors.
#pragma once

#include <span>

#include "fsdp/core/optimizer.h"
#include "kernels/backend.h"
#include "runtime/tensor.h"
#include "sharding/spec.h"

namespace fsdp {

/// The fp32 tensors of one call of a rule, which all have one shape. A fused rule updates them in place. Any other gets
/// copies on the compute stream, and may replace the weight and the state with new tensors.
struct detail::RuleArguments {
  Executor on;
  Tensor weight;
  Tensor grad;
  std::vector<Tensor> state;
  int64_t step = 1;
  /// Only a fused rule gets these two, which are those of kernels::Update.
  Tensor grad_factor, copy;
  std::span<const std::string> state_names;
  /// An element-wise rule hears which parameter this is a range of. Made-up values belong to none.
  std::optional<ParameterId> parameter;
  int64_t first = 0;
};

using detail::RuleArguments;

struct RuleAccess {
  using Kind = UpdateRule::Kind;

  static Kind kind(const UpdateRule& rule) { return rule.kind_; }

  /// Makes an element-wise rule that works on tensors, in its member `void update(RuleArguments&) const`.
  template <class Rule>
  static UpdateRule on_tensors(Rule rule, std::string name, std::vector<std::string> state_names) {
    const auto apply = [](const std::any& any, RuleArguments& arguments) {
      std::any_cast<const Rule&>(any).update(arguments);
    };
    UpdateRule made(std::move(rule), std::move(name), Kind::kElementwise, apply);
    made.state_names_ = std::move(state_names);
    return made;
  }

  static void apply(const UpdateRule& rule, RuleArguments& arguments) {
    arguments.state_names = rule.state_names();
    rule.apply_(rule.rule_, arguments);
  }
};

using RuleKind = RuleAccess::Kind;

/// Throws if a setting is out of range, or a name cannot be saved.
void check_rule(const UpdateRule& rule);

/// What a state dict appends to a parameter's name for `array`, which is "step" or one of the rule's state names. AdamW
/// and SGD have PyTorch's names, as in "/exp_avg". Other rules put their own name first, as in "/Lion/exp_avg", so that
/// no rule can take another's state for its own.
std::string state_suffix(const UpdateRule& rule, std::string_view array);

}  // namespace fsdp
