// A message's content: a string, or a list of parts as OpenAI's and Anthropic's interfaces have them.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "io/json.h"

namespace fsdp::data {

struct Content {
  struct ToolResult {
    std::string call_id;  // It may be empty.
    std::string text;
  };

  std::string text, reasoning;
  OrderedJson tool_calls = OrderedJson::array();
  std::vector<ToolResult> tool_results;
};

/// Joins parts of one kind with nothing between them, as templates do. Images, sounds and files are refused. Errors
/// call the message `name`, and `keep_nulls` is as for add_tool_calls().
Content read_content(const OrderedJson& value, const std::string& name, bool keep_nulls = false);

/// Returns the text of content that may have no other parts.
std::string read_text_content(const OrderedJson& value, const std::string& name);

/// Returns the text of what a tool gave back. Data is written as Python's json.dumps writes it.
std::string read_tool_result(const OrderedJson& value, const std::string& name);

}  // namespace fsdp::data
