// Tools and calls to them, in the one form that chat templates are written for, whichever form the data has.
#pragma once

#include <string>

#include "io/json.h"

namespace fsdp::data {

/// Returns a list of {"type": "function", "function": {"name", "description", "parameters"}}. `given` is one tool or
/// a list of them, in OpenAI's or Anthropic's form or as bare functions. Errors call it `name`.
OrderedJson read_tools(const OrderedJson& given, const std::string& name);

/// Adds {"id", "type": "function", "function": {"name", "arguments": object}} to the list `calls` for each call in
/// `given`, which is one call or a list of them. `keep_nulls` says that a null argument is the call's own, and not a
/// table's filling. Those within a string of JSON always are.
void add_tool_calls(OrderedJson& calls, const OrderedJson& given, const std::string& name, bool keep_nulls);

}  // namespace fsdp::data
