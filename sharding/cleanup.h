#pragma once

#include <exception>

namespace fsdp {

/// Runs a destructor's clean-up, and swallows its error. A stream keeps its failure, and throws it at the next wait.
template <class Action>
void ignoring_failure(const Action& action) noexcept {
  try {
    action();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace fsdp
