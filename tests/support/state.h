// Whole copies of an engine's state, to compare.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "sharding/state_dict.h"
#include "tests/support/expect.h"

namespace fsdp::test {

using State = std::map<std::string, std::vector<float>>;
using ExactState = std::map<std::string, std::vector<double>>;

enum class Contents : uint8_t { kWeights, kGradients };

/// Returns the parameters, or those of their gradients that exist, each under its first name. Collective.
inline State full_state(Engine& engine, Contents contents = Contents::kWeights) {
  const StateDict all = contents == Contents::kWeights ? full_state_dict(engine) : full_gradients(engine);
  State state;
  for (const ParameterId id : engine.parameters()) {
    const auto found = all.find(engine.spec(id).name);
    if (found != all.end()) state[found->first].assign(found->second.values().begin(), found->second.values().end());
  }
  return state;
}

inline ExactState widen(const State& state) {
  ExactState wide;
  for (const auto& [name, values] : state) wide[name].assign(values.begin(), values.end());
  return wide;
}

template <class Expected, class Compare>
testing::AssertionResult compare_states(const State& actual, const Expected& expected, Compare compare) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " parameters instead of " << expected.size();
  }
  for (const auto& [name, values] : actual) {
    if (auto result = compare(values, expected.at(name)); !result) return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

inline testing::AssertionResult states_close(const State& actual, const ExactState& expected, double relative,
                                             double absolute) {
  return compare_states(actual, expected,
                        [&](const auto& a, const auto& b) { return all_close(a, b, relative, absolute); });
}

inline testing::AssertionResult states_identical(const State& actual, const State& expected) {
  return compare_states(actual, expected, same_bits);
}

}  // namespace fsdp::test
