// Throwing with a formatted message, as the library does.
#pragma once

#include <fmt/core.h>

#include "fsdp/core/error.h"
#include "fsdp/core/format.h"

namespace fsdp::cli {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

}  // namespace fsdp::cli
