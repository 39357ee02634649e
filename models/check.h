// Throwing with a formatted message. Models see only the installed headers, which do not bring fmt along.
#pragma once

#include <fmt/core.h>

#include <utility>

#include "fsdp/core/error.h"

namespace fsdp::models {

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace fsdp::models
