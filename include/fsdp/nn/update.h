#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fsdp/core/optimizer.h"
#include "fsdp/nn/variable.h"

namespace fsdp::nn {

/// What a rule of your own works on: a chunk of one parameter or, for a matrix rule, all of it. The variables are fp32,
/// have one shape, lie on the job's device, and record no gradients. Assign the new values to `weight` and to the
/// state, and keep no variable past the call. fsdp/core/optimizer.h has an example.
class ParameterUpdate {
 public:
  /// The master weights.
  Variable weight;
  /// Their gradient, which is already reduced over the ranks, unscaled and clipped.
  Variable grad;
  /// How often this parameter has been updated, this time included. It starts at 1.
  int64_t step = 1;

  /// One of the arrays that the rule names in kState. Throws if it names no such array.
  Variable& state(std::string_view name);

 private:
  friend void detail::update_with_variables(fsdp::detail::RuleArguments& arguments,
                                            const std::function<void(ParameterUpdate&)>& update);

  std::span<const std::string> state_names_;
  std::vector<Variable> state_;
};

}  // namespace fsdp::nn
