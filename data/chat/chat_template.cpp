#include "data/chat/chat_template.h"

#include <nlohmann/json.hpp>

#include <cctype>
#include <limits>

#include "data/chat/jinja/lexer.h"
#include "data/tokenizer/unicode.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

bool looks_like_markup(std::string_view literal) {
  return literal.size() >= 4 && literal.size() <= 32 && std::isalnum(static_cast<unsigned char>(literal[0])) == 0 &&
         literal.find_first_of(" \n") == std::string_view::npos;
}

}  // namespace

bool has_tools(const OrderedJson& variables) { return variables.contains("tools") && !variables["tools"].is_null(); }

jinja::Value to_value(const OrderedJson& json, jinja::Origin origin) {
  using jinja::Value;
  if (json.is_string()) return Value(jinja::Text(json.get_ref<const std::string&>(), origin));
  if (json.is_boolean()) return Value(json.get<bool>()).with_origin(origin);
  if (json.is_number_float()) return Value(json.get<double>()).with_origin(origin);
  if (json.is_number()) {
    if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      fail("the number {} is too large for a chat template. Write it as a string", json.get<uint64_t>());
    }
    return Value(json.get<int64_t>()).with_origin(origin);
  }
  if (json.is_array()) {
    jinja::List list;
    for (const OrderedJson& item : json) list.items.push_back(to_value(item, origin));
    return Value(std::move(list)).with_origin(origin);
  }
  if (!json.is_object()) return Value(jinja::None()).with_origin(origin);
  jinja::Dict dict;
  for (const auto& [key, item] : json.get_ref<const OrderedJson::object_t&>()) {
    dict.set(Value(jinja::Text(key, origin)), to_value(item, origin));
  }
  return Value(std::move(dict)).with_origin(origin);
}

ChatRenderer::ChatRenderer(const ChatTemplate& chat_template, bool for_tools, const std::tm& today)
    : origin_(chat_template.origin + (for_tools ? " (tool_use)" : "")), today_(today) {
  const std::string& source = for_tools ? chat_template.tool_source : chat_template.source;
  try {
    template_.emplace(source);
  } catch (const Error& error) {
    fail("cannot use {}: {}. Give another with --chat-template FILE or --chat-template chatml", origin_, error.what());
  }
  for (jinja::Lexeme& lexeme : jinja::lex(source)) {
    if (lexeme.kind == jinja::Lexeme::Kind::kString) literals_.insert(std::move(lexeme.text));
  }
  for (const std::string& literal : literals_) {
    if (const std::string_view bare = strip_left(strip_right(literal)); looks_like_markup(bare)) markup_.emplace(bare);
  }

  defaults_.set("tools", jinja::Value(jinja::None()));
  defaults_.set("documents", jinja::Value(jinja::None()));
  for (const auto& [name, spelling] : chat_template.variables) defaults_.set(name, jinja::Value(spelling));
}

jinja::Text ChatRenderer::render(jinja::List messages, const jinja::Dict& variables, bool add_generation_prompt,
                                 jinja::Budget& budget) const {
  jinja::Dict all = defaults_;
  for (const auto& [name, value] : variables.entries()) all.set(name, value);
  try {
    budget.spend(messages.items.size() + all.entries().size());
    all.set("messages", jinja::Value(std::move(messages)));
    all.set("add_generation_prompt", jinja::Value(add_generation_prompt));
    return template_->render(all, today_, budget);
  } catch (const Error& error) {
    fail("cannot apply {}: {}. Change the chat to suit it, or give another template with --chat-template", origin_,
         error.what());
  }
}

std::string render_chat(const ChatTemplate& chat_template, const OrderedJson& messages, const OrderedJson& variables,
                        bool add_generation_prompt, const std::tm& today) {
  require(messages.is_array(), "a chat's messages are a JSON {}. Make them an array", messages.type_name());
  const ChatRenderer renderer(chat_template, has_tools(variables) && !chat_template.tool_source.empty(), today);
  jinja::Budget budget;
  const jinja::Value list = to_value(messages), dict = to_value(variables);
  return std::string(
      renderer.render(*list.get<jinja::List>(), *dict.get<jinja::Dict>(), add_generation_prompt, budget).view());
}

}  // namespace fsdp::data
