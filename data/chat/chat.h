#pragma once

#include <nlohmann/json.hpp>

#include <set>

#include "io/json.h"

namespace fsdp::data {

/// A conversation, as transformers' apply_chat_template takes it.
struct Chat {
  /// Each message is an object with a "role". It may have "content", "tool_calls", reasoning and any other keys.
  OrderedJson messages = OrderedJson::array();
  /// The template's other arguments, such as "tools" and "enable_thinking".
  OrderedJson variables = OrderedJson::object();
  /// The indices of messages that are context, even if they are the assistant's.
  std::set<size_t> untrained;
};

}  // namespace fsdp::data
