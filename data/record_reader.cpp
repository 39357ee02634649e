#include "data/record_reader.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>

#include "fsdp/core/format.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

using Keys = std::initializer_list<const char*>;

constexpr Keys kQuestionKeys{"instruction", "prompt", "question", "input"};

/// A record or a message, which remembers the keys that were taken from it.
class Fields {
 public:
  Fields(const Json& object, std::string name) : object_(object), name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  const Json& operator[](const char* key) const { return object_[key]; }

  /// Tables that are saved as JSON have null in the columns that a row does not use.
  bool has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }
  /// Other tables have an empty list or string in the columns that a row does not use.
  bool filled(const char* key) const {
    if (!has(key)) return false;
    const auto* text = object_[key].get_ptr<const std::string*>();
    return text != nullptr ? !text->empty() && *text != "[]" : !object_[key].empty();
  }
  /// Returns the first of `keys` that is filled, or null.
  const char* first_filled(Keys keys) const {
    const auto* found = std::ranges::find_if(keys, [&](const char* key) { return filled(key); });
    return found == keys.end() ? nullptr : *found;
  }

  const Json& take(const char* key) {
    taken_.insert(key);
    return object_[key];
  }

  const std::string& take_text(const char* key) {
    require(has(key), R"({} has no "{}". Add it)", name_, key);
    require(object_[key].is_string(), R"({} has a JSON {} as its "{}". Make that a string)", name_,
            object_[key].type_name(), key);
    return take(key).get_ref<const std::string&>();
  }

  void refuse(Keys keys, std::string_view reason) const {
    if (const char* key = first_filled(keys)) fail(R"({} has "{}", {})", name_, key, reason);
  }

  std::vector<std::string> untaken() const {
    std::vector<std::string> keys;
    for (const auto& [key, value] : object_.get_ref<const Json::object_t&>()) {
      if (!value.is_null() && !taken_.contains(key)) keys.push_back(key);
    }
    return keys;
  }

 private:
  const Json& object_;
  std::string name_;
  std::set<std::string> taken_;
};

bool mentions(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

/// Returns whether a record or a turn is to be learnt, if it says so in one of the ways that other trainers have.
std::optional<bool> take_trained(Fields& fields) {
  std::optional<bool> trained;
  for (const char* key : {"weight", "loss_weight", "sample_weight", "train", "training", "trainable", "loss",
                          "loss_scale", "step_loss_mask", "masked"}) {
    if (!fields.has(key)) continue;
    const Json& value = fields.take(key);
    const bool on = value == Json(true) || value == 1;
    require(on || value == Json(false) || value == 0,
            R"({} has {} as its "{}", but all targets weigh the same. Make it 0, 1, false or true, or remove the key)",
            fields.name(), quote(value.dump()), key);
    trained = trained.value_or(true) && on != (std::string_view(key) == "masked");
  }
  return trained;
}

void refuse_unsupported(const Fields& fields) {
  fields.refuse({"tools", "functions", "tool_calls", "function_call", "tool_call_id", "documents"},
                "and tools are not supported. Write such chats out as prompts and completions");
  fields.refuse({"loss_mask", "completion_mask", "assistant_masks", "train_detail", "mask"},
                "and masks within a text are not supported. Make the part to learn a completion, or remove the key");
}

/// Keys such as "system" are only a copy if the text has their words already. Otherwise those words would be lost.
void refuse_left_out(const Fields& record, Keys keys, std::string_view text, const char* place) {
  for (const char* key : keys) {
    if (!record.filled(key)) continue;
    require(record[key].is_string() && mentions(text, record[key].get_ref<const std::string&>()),
            R"(the record has "{}", which the model would never see. Write it into "{}", or remove the key)", key,
            place);
  }
}

/// Beside a text, a label is usually its class, and an image its source. Beside an answer, they change its meaning.
void refuse_beside_answer(const Fields& fields) {
  if (fields.has("label")) {
    const Json& label = fields["label"];
    require(label != Json(false) && label != "false" && label != "False" && !(label.is_number() && label <= 0),
            R"(the "label" of {} marks it as a bad example, which would be learnt like a good one. Remove such )"
            "records, or the key",
            fields.name());
  }
  fields.refuse({"image", "images", "image_url", "audio", "audios", "video", "videos"},
                "which a language model cannot see. Remove such records, or the key");
}

void read_message(Fields fields, std::string_view chat_template, RecordContents& contents) {
  const std::string& role = fields.take_text("role");
  require(role == "system" || role == "user" || role == "assistant",
          "{} has the role {}. Make it system, user or assistant", fields.name(), quote(role));
  refuse_unsupported(fields);
  refuse_beside_answer(fields);
  fields.refuse({"refusal"}, R"(which the model would never see. Write it into "content", or remove the key)");
  Message message{{"role", role}, {"content", fields.take_text("content")}};
  const std::optional<bool> trained = take_trained(fields);
  require(role == "assistant" || !trained.value_or(false),
          "{} asks for a {} turn to be learnt, and only the assistant's are. Set its weight to 0, or remove that key",
          fields.name(), role);
  if (!trained.value_or(true)) contents.chat_options.untrained.insert(contents.chat.size());

  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (mentions(chat_template, key)) continue;
    fields.refuse({key}, R"(which the model's chat template leaves out. Write it into "content", or remove the key)");
  }
  for (const std::string& key : fields.untaken()) {
    const Json& value = fields[key.c_str()];
    if (value.is_string()) message.emplace(key, value.get<std::string>());
    if (!value.is_string() || !mentions(chat_template, key)) contents.unused.insert("messages." + key);
  }
  contents.chat.push_back(std::move(message));
}

void read_template_variables(const Json& variables, std::string_view chat_template, RecordContents& contents) {
  require(variables.is_object(), R"("chat_template_kwargs" is not an object. Make it one)");
  for (const auto& [name, value] : variables.get_ref<const Json::object_t&>()) {
    if (value.is_null()) continue;
    const bool reserved = name == "messages" || name == "tools" || name == "documents" || name == "chat_template" ||
                          name == "add_generation_prompt" || name == "continue_final_message";
    require(
        !reserved && (value.is_boolean() || value.is_number_integer() || value.is_string()),
        R"("chat_template_kwargs" has {}, and only a template's own strings, whole numbers and booleans can be set. )"
        "Remove it",
        quote(name));
    if (!mentions(chat_template, name)) contents.unused.insert("chat_template_kwargs." + name);
    contents.chat_options.variables[name] = OrderedJson(value);
  }
}

void read_chat(Fields& record, std::string_view chat_template, RecordContents& contents) {
  const Json& messages = record.take("messages");
  require(messages.is_array() && !messages.empty(), R"("messages" is not a list of messages. Make it one)");
  record.refuse({"chat_template"}, "but the model's own template is used. Put it in the model's folder instead");
  if (const char* key = record.first_filled({"system", "system_prompt", "system_message"})) {
    const std::string& system = record.take_text(key);
    const Fields first(messages[0], "message 1");
    if (first.has("role") && first["role"] == "system") {
      require(first.has("content") && first["content"] == system,
              R"(the record has "{}", and another system message too. Keep one of them)", key);
    } else {
      contents.chat.push_back({{"role", "system"}, {"content", system}});
    }
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    read_message({messages[i], fmt::format("message {}", i + 1)}, chat_template, contents);
  }
  std::string said;
  for (const Message& message : contents.chat) {
    for (const auto& [key, text] : message) said += text + '\n';
  }
  refuse_left_out(record, {"system_prompt", "system_message", "context", "history", "reasoning", "reasoning_content"},
                  said, "messages");
  // Many datasets repeat the user's turn under such a key, and not always to the letter.
  if (std::ranges::none_of(contents.chat, [](const Message& message) { return message.at("role") == "user"; })) {
    refuse_left_out(record, kQuestionKeys, said, "messages");
  }
  if (contents.chat.back().at("role") != "assistant") {
    record.refuse({"completion", "response", "output", "answer"},
                  R"(which the model would never see. Add it to "messages" as the assistant's turn)");
  }
  if (record.has("chat_template_kwargs")) {
    read_template_variables(record.take("chat_template_kwargs"), chat_template, contents);
  }
}

void read_completion(Fields& record, RecordContents& contents) {
  contents.prompt = record.take_text("prompt");
  contents.completion = record.take_text("completion");
  refuse_left_out(record, {"system", "system_prompt", "system_message", "instruction", "input", "context", "history"},
                  contents.prompt, "prompt");
  refuse_left_out(record, {"reasoning", "reasoning_content"}, contents.completion, "completion");
}

void read_text_record(Fields& record, RecordContents& contents) {
  contents.completion = record.take_text("text");
  const bool asks = record.first_filled(kQuestionKeys) != nullptr;
  constexpr std::string_view kAmbiguous =
      R"(as well as "text", so it is unclear what to learn. To learn answers alone, give "prompt" and "completion", )"
      R"(or "messages". To learn whole texts, keep only "text")";
  if (asks) record.refuse({"output", "response", "answer"}, kAmbiguous);
  record.refuse({"conversations"}, kAmbiguous);
  refuse_left_out(record, kQuestionKeys, contents.completion, "text");
  refuse_left_out(record, {"system", "system_prompt", "system_message", "output", "response", "answer", "summary"},
                  contents.completion, "text");
  if (record.has("target") && record["target"].is_string())
    refuse_left_out(record, {"target"}, contents.completion, "text");
}

}  // namespace

RecordContents read_record(const Json& record, std::string_view chat_template) {
  using enum RecordContents::Kind;
  Fields fields(record, "the record");
  RecordContents contents;
  refuse_unsupported(fields);
  fields.refuse({"chosen", "rejected"},
                R"(and preferences are not supported. To learn the chosen answer, keep only that, as "completion")");
  // A table that mixes kinds has empty columns in each row.
  const bool only_text = fields.filled("text") && fields.first_filled({"messages", "prompt", "completion"}) == nullptr;
  if (fields.has("messages") && !only_text && (fields.filled("messages") || !fields.filled("completion"))) {
    contents.kind = kChat;
    read_chat(fields, chat_template, contents);
  } else if (!only_text && (fields.has("completion") || (fields.has("prompt") && !fields.has("text")))) {
    contents.kind = kCompletion;
    read_completion(fields, contents);
  } else {
    require(fields.has("text"),
            R"(the record has no "text", "prompt" and "completion", or "messages": it is {}. Rename its keys, or add )"
            "--format text to train on the file as it is",
            quote(record.dump()));
    read_text_record(fields, contents);
  }

  const bool answers = contents.kind != kText;
  if (answers || (fields.has("label") && fields["label"] == Json(false))) refuse_beside_answer(fields);
  if (answers || fields.has("input_ids")) {
    fields.refuse({"labels"}, "but the targets are found from the text. Remove the key");
  }
  contents.trained = take_trained(fields).value_or(true);
  for (std::string& key : fields.untaken()) contents.unused.insert(std::move(key));
  return contents;
}

}  // namespace fsdp::data
