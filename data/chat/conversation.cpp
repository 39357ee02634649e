#include "data/chat/conversation.h"

#include <algorithm>

#include "data/chat/jinja/print.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

std::string_view without_endings(std::string_view words, std::span<const std::string> endings) {
  for (const std::string& ending : endings) {
    if (const std::string_view bare = strip_right(words); bare.ends_with(ending)) {
      words = bare.substr(0, bare.size() - ending.size());
    }
  }
  return words;
}

jinja::Value content_part(std::string_view type, jinja::Value words) {
  jinja::Dict part;
  part.set("type", jinja::Value(type));
  part.set(type, std::move(words));
  return jinja::Value(std::move(part));
}

/// Returns nothing unless the JSON is a string.
std::string_view string_in(const OrderedJson& json) {
  return json.is_string() ? std::string_view(json.get_ref<const std::string&>()) : "";
}

}  // namespace

Transcript::Transcript(jinja::Text rendered, std::span<const Field> fields, size_t message_count)
    : text(std::move(rendered)), messages(message_count) {
  std::vector<bool> seen(fields.size());
  size_t done = 0, latest_message = 0, block_begin = 0;
  for (const jinja::Span& span : text.spans()) {
    skeleton += text.view().substr(done, span.begin - done);
    done = span.end;
    if (span.origin == jinja::kGenerationBegin) block_begin = skeleton.size();
    if (span.origin == jinja::kGenerationEnd && block_begin < skeleton.size()) {
      // Blocks that touch are one.
      if (generation_blocks.empty() || generation_blocks.back().end < block_begin)
        generation_blocks.push_back({block_begin, 0});
      generation_blocks.back().end = skeleton.size();
      block_begin = std::string::npos;
    }
    if (span.origin < jinja::kFirstDataOrigin) continue;

    const size_t number = span.origin - jinja::kFirstDataOrigin;
    const Field& field = fields[number];
    // An empty content that is written after the results of its message's calls does not stretch that message.
    const bool strays = span.begin == span.end && field.in_message() && field.index < latest_message;
    const bool repeats = field.part == Field::Part::kCallName && seen[number];
    const bool is_anchor = field.part != Field::Part::kOther && !strays && !repeats;
    seen[number] = true;
    pieces.push_back({skeleton.size(), {span.begin, span.end}, number, is_anchor});
    skeleton += '\0';
    if (!is_anchor || !field.in_message()) continue;
    std::optional<Extent>& extent = messages[field.index];
    extent = {extent ? extent->begin : pieces.back().place, skeleton.size()};
    latest_message = std::max(latest_message, field.index);
  }
  skeleton += text.view().substr(done);
}

std::string_view Transcript::text_of(const Piece& piece) const {
  return text.view().substr(piece.text.begin, piece.text.end - piece.text.begin);
}

size_t Transcript::text_offset(size_t place) const {
  const auto next = std::ranges::lower_bound(pieces, place, {}, &Piece::place);
  if (next == pieces.begin()) return place;
  const Piece& before = *std::prev(next);
  return before.text.end + (place - before.place - 1);
}

Conversation::Conversation(const ChatRenderer& renderer, const Chat& chat, const Dialect& dialect,
                           jinja::Budget& budget)
    : renderer_(renderer), dialect_(dialect), budget_(budget) {
  for (const OrderedJson& message : chat.messages) {
    require(message.contains("role") && message["role"].is_string(), R"(message {} has no "role". Add it)", size() + 1);
    const std::string_view role = message["role"].get_ref<const std::string&>();
    roles_.push_back(role == "developer" && !dialect.knows_developer ? "system" : role);
    messages_.push_back(mark_message(message, messages_.size()));
  }
  for (const auto& [name, value] : chat.variables.get_ref<const OrderedJson::object_t&>()) {
    if (!value.is_array() || (name != "tools" && name != "documents")) {
      variables_.set(name, to_value(value));
      continue;
    }
    jinja::List list;
    const Field::Part part = name == "tools" ? Field::Part::kTool : Field::Part::kDocument;
    for (const OrderedJson& item : value) list.items.push_back(mark(item, part, list.items.size()));
    variables_.set(name, jinja::Value(std::move(list)));
  }
}

Transcript Conversation::render(size_t count, Ending ending) {
  jinja::List messages{{messages_.begin(), messages_.begin() + static_cast<ptrdiff_t>(count)}};
  if (ending == Ending::kPlainAnswer) {
    messages.items.push_back(stand_in("assistant", count++));
    messages.items.push_back(stand_in("user", count++));
  }
  budget_.spend(fields_.size() / 32);
  return {renderer_.render(std::move(messages), variables_, ending == Ending::kPrompt, budget_), fields_, count};
}

std::optional<Transcript> Conversation::try_render(size_t count, Ending ending) {
  try {
    return render(count, ending);
  } catch (const Error&) {
    if (budget_.is_exhausted()) throw;
    return {};
  }
}

jinja::Origin Conversation::add_field(Field field) {
  fields_.push_back(field);
  return static_cast<jinja::Origin>(jinja::kFirstDataOrigin + fields_.size() - 1);
}

jinja::Value Conversation::mark(const OrderedJson& json, Field::Part part, size_t index) {
  return to_value(json, add_field({part, index, part == Field::Part::kOther || json.empty(), {}}));
}

jinja::Value Conversation::mark_words(std::string_view words, Field::Part part, size_t index) {
  return jinja::Value(jinja::Text(words, add_field({part, index, strip_left(words).empty(), words})));
}

jinja::Value Conversation::mark_content(std::string_view words, size_t index, std::string_view reasoning) {
  jinja::List parts;
  if (!reasoning.empty())
    parts.items.push_back(content_part("thinking", mark_words(reasoning, Field::Part::kReasoning, index)));
  jinja::Value text = mark_words(words, Field::Part::kContent, index);
  if (reasoning.empty() && !dialect_.content_as_parts) return text;
  parts.items.push_back(content_part("text", std::move(text)));
  return jinja::Value(std::move(parts));
}

/// A call has its name and its arguments either itself or under "function".
jinja::Value Conversation::mark_call(const OrderedJson& call, size_t index) {
  using enum Field::Part;
  if (!call.is_object()) return mark(call, kCallArguments, index);
  jinja::Dict marked;
  for (const auto& [key, value] : call.get_ref<const OrderedJson::object_t&>()) {
    const Field::Part part = key == "name" ? kCallName : key == "arguments" ? kCallArguments : kOther;
    jinja::Value item = key == "function" ? mark_call(value, index) : mark(value, part, index);
    if (part == kCallArguments && dialect_.arguments_as_text && !value.is_string()) {
      item = jinja::Value(to_json(item, {}, budget_));
    }
    marked.set(key, std::move(item));
  }
  return jinja::Value(std::move(marked));
}

jinja::Value Conversation::mark_message(const OrderedJson& message, size_t index) {
  using enum Field::Part;
  jinja::Dict marked;
  const bool reasons_in_content = dialect_.reasoning_as_part && message.contains("reasoning_content") &&
                                  message.contains("content") && message["content"].is_string();
  const std::string_view inner_reasoning = reasons_in_content ? string_in(message["reasoning_content"]) : "";
  for (const auto& [key, value] : message.get_ref<const OrderedJson::object_t&>()) {
    const std::string_view words = string_in(value);
    if (key == "reasoning_content" && reasons_in_content) continue;
    if (key == "role") {
      marked.set(key, jinja::Value(roles_[index]));
    } else if (key == "content" && value.is_string()) {
      const bool as_null =
          dialect_.null_beside_calls && words.empty() && inner_reasoning.empty() && message.contains("tool_calls");
      const std::string_view kept = is_answer(index) ? without_endings(words, dialect_.answer_endings) : words;
      marked.set(key, as_null ? jinja::Value(jinja::None()) : mark_content(kept, index, inner_reasoning));
    } else if (key == "reasoning_content" && value.is_string()) {
      // Empty reasoning is no anchor, since a generation prompt may supply the markers on both sides of it.
      marked.set(dialect_.reasoning_key, words.empty() ? to_value(value) : mark_words(words, kReasoning, index));
    } else if (key == "tool_calls" && value.is_array()) {
      jinja::List calls;
      for (const OrderedJson& call : value) calls.items.push_back(mark_call(call, index));
      marked.set(key, jinja::Value(std::move(calls)));
    } else {
      marked.set(key, mark(value, key == "content" ? kContent : kOther, index));
    }
  }
  return jinja::Value(std::move(marked));
}

jinja::Value Conversation::stand_in(std::string_view role, size_t index) {
  jinja::Dict message;
  message.set("role", jinja::Value(role));
  message.set("content", mark_content("Words", index));
  fields_.back().may_vanish = true;
  return jinja::Value(std::move(message));
}

}  // namespace fsdp::data
