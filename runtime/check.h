// These functions throw an Error with a formatted message. Only source files include this, so that headers stay free of
// fmt.
#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include "fsdp/core/dtype.h"
#include "fsdp/core/error.h"
#include "fsdp/core/shape.h"

template <>
struct fmt::formatter<fsdp::Shape> : fmt::formatter<fmt::string_view> {
  auto format(const fsdp::Shape& shape, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", to_string(shape));
  }
};

template <>
struct fmt::formatter<fsdp::DType> : fmt::formatter<fmt::string_view> {
  auto format(fsdp::DType dtype, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", to_string(dtype));
  }
};

namespace fsdp {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

}  // namespace fsdp
