#include "data/records/chat_reader.h"

#include <algorithm>
#include <array>

#include "data/records/cell.h"
#include "data/records/marks.h"
#include "data/records/tools.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr Keys kRoleKeys{"role", "from", "speaker"};
/// In ShareGPT, this role is an assistant's whose words are the JSON of tool calls.
constexpr std::string_view kCaller = "function_call";

/// Returns the usual name of a role, or "" if it has none.
std::string_view usual_role(std::string_view spelling) {
  using Spellings = std::pair<std::string_view, std::string_view>;
  static constexpr std::array<Spellings, 6> kRoles{
      {{"user", " user human prompter "},
       {"assistant", " assistant gpt chatgpt model bot ai bard bing "},
       {"system", " system "},
       {"developer", " developer "},
       {"tool", " tool observation function function_response tool_response tool_result ipython "},
       {kCaller, " function_call tool_call "}}};
  const std::string word = " " + fold_name(spelling) + " ";
  const auto* found = std::ranges::find_if(
      kRoles, [&](const Spellings& each) { return each.second.find(word) != std::string_view::npos; });
  return found == kRoles.end() ? "" : found->first;
}

std::string_view take_role(Fields& message) {
  const char* key = message.first_of(kRoleKeys);
  const std::string spelling = message.take_text(key != nullptr ? key : "role");
  const std::string_view role = usual_role(spelling);
  if (role.empty()) {
    fail("{} has the role {}. Make it system, developer, user, assistant or tool", message.name(), quote(spelling));
  }
  return role;
}

void take_reasoning(Fields& message, Content& content) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (!message.has(key)) continue;
    if (is_blank(message.take(key))) continue;
    std::string reasoning = message.take_text(key);
    require(content.reasoning.empty() || content.reasoning == reasoning,
            "{} has {}, and other reasoning too. Keep one of them", message.name(), message.spelled(key));
    content.reasoning = std::move(reasoning);
  }
}

Content take_content(Fields& message, std::string_view role, bool keep_nulls) {
  Content content;
  const char* key = message.first_of({"content", "value", "text"});
  if (key != nullptr) {
    const OrderedJson& value = message.take(key);
    if (role == kCaller) {
      if (!is_blank(value)) add_tool_calls(content.tool_calls, value, message.name(), keep_nulls);
    } else if (role == "tool") {
      content.text = read_tool_result(value, message.name());
    } else {
      content = read_content(value, message.name(), keep_nulls);
    }
  }
  for (const char* calls : {"tool_calls", "function_call", "function_calls"}) {
    if (!message.has(calls) || is_blank(message.take(calls))) continue;
    require(content.tool_calls.empty(), "{} has {}, and other tool calls too. Keep one list of them", message.name(),
            message.spelled(calls));
    add_tool_calls(content.tool_calls, message[calls], message.name(), keep_nulls);
  }
  take_reasoning(message, content);
  const bool acts = !content.tool_calls.empty() || !content.reasoning.empty();
  require(key != nullptr || acts, "{} has no 'content'. Add it", message.name());
  require(!acts || role == "assistant" || role == kCaller,
          "{} has tool calls or reasoning, which only an assistant's turn can. Move them there", message.name());
  return content;
}

}  // namespace

ChatReader::ChatReader(Fields& record, std::string_view chat_template, std::set<std::string>& unused)
    : chat_template_(chat_template), unused_(unused) {
  record.refuse({"chat_template"}, "but one template serves all records. Give it with --chat-template");
  record.refuse({"documents"}, "which the model would never see. Write them into a message");
  record.refuse({"tool_calls", "function_call"}, "which the model would never see. Move it into the assistant's turn");
  if (const char* key = record.first_filled({"system", "system_prompt", "system_message"})) {
    add_turn("system", {.text = read_text_content(record.take(key), record.spelled(key))});
    system_column_ = record.spelled(key);
  }
  if (const char* key = record.first_filled({"tools", "functions"})) {
    OrderedJson tools = read_tools(record.take(key), record.spelled(key));
    if (!tools.empty()) chat_.variables["tools"] = std::move(tools);
    if (std::string_view(key) == "tools") record.refuse({"functions"}, "as well as tools. Keep one list of them");
  }
  if (record.filled("chat_template_kwargs")) read_variables(record);
}

void ChatReader::read_variables(Fields& record) {
  const OrderedJson variables = for_template(record.take_unpacked("chat_template_kwargs"));
  require(variables.is_object(), "'chat_template_kwargs' is not an object. Make it one");
  for (const auto& [name, value] : variables.get_ref<const OrderedJson::object_t&>()) {
    const bool reserved = name == "messages" || name == "tools" || name == "documents" || name == "chat_template" ||
                          name == "add_generation_prompt" || name == "continue_final_message";
    require(!reserved,
            "'chat_template_kwargs' has {}, and only a template's own variables can be set there. Remove it. "
            "Tools go beside the messages",
            quote(name));
    note_if_unused("chat_template_kwargs.", name);
    chat_.variables[name] = value;
  }
}

void ChatReader::add_messages(const OrderedJson& messages, const std::string& name, Part part) {
  require(messages.is_array() && !messages.empty(), "{} is not a list of messages. Make it one", name);
  // A table gives all messages the same keys, and all calls the same arguments, with null where one has no value.
  // Messages with different keys have not been through a table, so their nulls are their own.
  const bool keep_nulls = std::any_of(messages.begin(), messages.end(),
                                      [&](const OrderedJson& each) { return each.size() != messages[0].size(); });
  for (size_t i = 0; i < messages.size(); ++i) {
    const OrderedJson& each = messages[i];
    const std::string place = fmt::format("message {} of {}", i + 1, name);
    if (part == Part::kHistory && each.is_array()) {
      require(each.size() == 2, "item {} of {} is not a pair. Give the user's words, then the answer", i + 1, name);
      add_turn("user", {.text = read_text_content(each[0], place)});
      add_turn("assistant", {.text = read_text_content(each[1], place)});
    } else {
      add_message({each, place}, part, keep_nulls);
    }
  }
}

void ChatReader::add_message(Fields message, Part part, bool keep_nulls) {
  const std::string_view given_role = take_role(message);
  const std::string_view role = given_role == kCaller ? "assistant" : given_role;
  refuse_masks(message);
  refuse_beside_answer(message);
  message.refuse({"refusal"}, "which the model would never see. Write it into 'content'");
  message.refuse({"tools", "functions", "documents"}, "which the model would never see. Move it beside the messages");
  Content content = take_content(message, given_role, keep_nulls);

  const std::optional<bool> trained = take_trained(message);
  if (trained.value_or(false)) {
    require(role == "assistant",
            "{} asks for a {} turn to be learnt, and only the assistant's are. Set its weight to 0, or remove that key",
            message.name(), role);
    require(part != Part::kPrompt,
            "{} asks to be learnt, and no turn of a prompt is. Remove that key, or give the whole chat as 'messages'",
            message.name());
  }

  if (role == "system" && system_column_) {
    require(chat_.messages.back()["content"] == content.text,
            "the record has {}, and another system message too. Keep one of them", *system_column_);
    chat_.messages.clear();
  }
  // Anthropic's form has the results of tools at the start of a user's message.
  require(content.tool_results.empty() || role == "user",
          "{} has a tool_result part, which only a user's turn can. Move it there", message.name());
  for (Content::ToolResult& result : content.tool_results) {
    add_turn("tool", {.text = std::move(result.text)});
    if (!result.call_id.empty()) chat_.messages.back()["tool_call_id"] = result.call_id;
  }
  if (content.tool_results.empty() || !content.text.empty()) add_turn(role, std::move(content));
  pass_on_other_keys(message);
  if (role == "assistant" && !trained.value_or(part != Part::kPrompt))
    chat_.untrained.insert(chat_.messages.size() - 1);
}

void ChatReader::add_turn(std::string_view role, Content content) {
  OrderedJson message = OrderedJson::object();
  message["role"] = role;
  message["content"] = std::move(content.text);
  if (!content.reasoning.empty()) message["reasoning_content"] = std::move(content.reasoning);
  if (!content.tool_calls.empty()) message["tool_calls"] = std::move(content.tool_calls);
  chat_.messages.push_back(std::move(message));
  system_column_.reset();
}

void ChatReader::pass_on_other_keys(const Fields& message) {
  OrderedJson& last = chat_.messages.back();
  for (const Fields::Field& field : message.all()) {
    const bool blank = is_blank(*field.value);
    if (field.taken || (blank && !field.value->is_string())) continue;
    require(last.size() < kMaxTemplateKeys, "{} has more than the limit of {} keys. Remove those that are not needed",
            message.name(), kMaxTemplateKeys);
    last.emplace(std::string(field.name), for_template(*field.value));
    if (!blank) note_if_unused("messages.", field.name);
  }
}

void ChatReader::note_if_unused(const std::string& prefix, std::string_view key) {
  if (chat_template_.find(key) == std::string_view::npos) unused_.insert(prefix + std::string(key));
}

bool ChatReader::has_turn_of(std::string_view role) const {
  return std::any_of(chat_.messages.begin(), chat_.messages.end(),
                     [&](const OrderedJson& message) { return message["role"].get_ref<const std::string&>() == role; });
}

bool ChatReader::ends_with_answer() const { return chat_.messages.back()["role"] == "assistant"; }

std::string ChatReader::said() const {
  std::string words;
  for (const OrderedJson& message : chat_.messages) {
    for (const OrderedJson& value : message) {
      if (value.is_string()) words.append(value.get_ref<const std::string&>()).push_back('\n');
    }
  }
  return words;
}

std::optional<OrderedJson> find_messages(const OrderedJson& cell, const std::string& name, bool is_answer) {
  if (cell.is_object()) return OrderedJson::array({cell});
  if (!cell.is_string()) return cell.is_array() ? std::optional<OrderedJson>(std::in_place, cell) : std::nullopt;
  const std::string_view text = strip_both(cell.get_ref<const std::string&>());
  const bool is_list = text.starts_with('[') && text.ends_with(']') && strip_both(text.substr(1)).starts_with('{');
  if (!is_list && !(text.starts_with('{') && text.ends_with('}'))) return {};
  OrderedJson messages;
  try {
    messages = unpack(cell, name);
  } catch (const Error&) {
    // These are messages that NumPy has printed, and to learn them as words would be wrong.
    if (text.starts_with("[{'") && text.find("'role': ") != std::string_view::npos) throw;
    return {};
  }
  if (!is_list) {
    if (Fields(messages, name).first_of({"content", "value"}) == nullptr) return {};
    messages = OrderedJson::array({messages});
  }
  const auto role_of = [&](const OrderedJson& each) {
    const Fields message(each, name);
    const char* key = message.first_filled(kRoleKeys);
    return key == nullptr ? "" : usual_role(text_of(message[key]).value_or(""));
  };
  if (std::any_of(messages.begin(), messages.end(), [&](const auto& each) { return role_of(each).empty(); })) return {};
  const std::string_view role = role_of(is_answer ? messages.front() : messages.back());
  if ((role == "assistant" || role == kCaller) != is_answer) return {};
  return std::optional<OrderedJson>(std::in_place, std::move(messages));
}

}  // namespace fsdp::data
