#include "data/records/content.h"

#include <algorithm>

#include "data/records/cell.h"
#include "data/records/marks.h"
#include "data/records/tools.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

bool is_text_part(std::string_view type) { return type == "text" || type == "input_text" || type == "output_text"; }

bool is_media_part(std::string_view type) {
  return std::ranges::any_of(Keys{"image", "audio", "video"},
                             [&](const char* medium) { return type.find(medium) != std::string_view::npos; });
}

/// A tool's data may have a "type" too, so only the types that parts have make it one.
bool is_part(const OrderedJson& value) {
  const Fields fields(value, "a tool's result");
  const std::string type = fields.has("type") ? text_of(fields["type"]).value_or("") : "";
  return is_text_part(type) ? fields.has("text") : is_media_part(type);
}

/// With an indent of 0, the library puts a space after each colon, and a line break wherever Python has one or none.
std::string dump_like_python(const OrderedJson& value) {
  std::string text;
  for (const char letter : value.dump(0)) {
    if (letter != '\n') {
      text += letter;
    } else if (text.ends_with(',')) {
      text += ' ';
    }
  }
  return text;
}

void add_words(Content& content, const std::string& words, const std::string& name) {
  require(content.tool_calls.empty() || strip_both(words).empty(),
          "{} has text after a tool call, and templates write calls last. Move the text, or make it a message", name);
  content.text += words;
}

void add_part(Content& content, const OrderedJson& value, const std::string& name, bool keep_nulls) {
  if (value.is_string()) return add_words(content, value.get_ref<const std::string&>(), name);
  Fields part(value, "a part of " + name);
  refuse_masks(part);
  require(take_trained(part).value_or(true),
          "{} is marked as not to be learnt, and only whole turns can be. Mark the message, or remove the key",
          part.name());
  const std::string type = part.has("text") && !part.has("type") ? "text" : part.take_text("type");
  if (is_text_part(type)) {
    add_words(content, part.take_text(part.has("text") || !part.has("content") ? "text" : "content"), name);
  } else if (type == "thinking" || type == "reasoning") {
    require(strip_both(content.text).empty() && content.tool_calls.empty(),
            "{} has reasoning after its answer has begun, and templates write it first. Move it", name);
    content.reasoning += part.take_text(part.has(type) ? type : "text");
  } else if (type == "tool_use") {
    add_tool_calls(content.tool_calls, value, name, keep_nulls);
  } else if (type == "tool_result") {
    content.tool_results.push_back({part.has("tool_use_id") ? part.take_text("tool_use_id") : "",
                                    part.has("content") ? read_tool_result(part.take("content"), name) : ""});
  } else if (is_media_part(type)) {
    fail("{} has a part of type {}, which a language model cannot see. Remove such records", name, quote(type));
  } else {
    fail("{} has a part of type {}. Make it text, thinking, tool_use or tool_result, or remove it", name, quote(type));
  }
}

}  // namespace

Content read_content(const OrderedJson& value, const std::string& name, bool keep_nulls) {
  Content content;
  if (value.is_array()) {
    for (const OrderedJson& part : value) add_part(content, part, name, keep_nulls);
  } else if (value.is_object()) {
    add_part(content, value, name, keep_nulls);
  } else {
    std::optional<std::string> text = text_of(value);
    require(text.has_value(), "{} has a JSON {} as its content. Make that a string", name, value.type_name());
    content.text = std::move(*text);
  }
  return content;
}

std::string read_text_content(const OrderedJson& value, const std::string& name) {
  Content content = read_content(value, name);
  require(content.reasoning.empty() && content.tool_calls.empty() && content.tool_results.empty(),
          "{} has parts that are not text. Move them into messages of their own", name);
  return std::move(content.text);
}

std::string read_tool_result(const OrderedJson& value, const std::string& name) {
  const bool has_parts = value.is_array() ? std::any_of(value.begin(), value.end(), is_part) : is_part(value);
  return value.is_string() || has_parts ? read_text_content(value, name) : dump_like_python(value);
}

}  // namespace fsdp::data
