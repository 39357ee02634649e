// The part of ModelTokenizer that finds and replaces a model's chat templates.
#include <nlohmann/json.hpp>

#include "data/chat/chat_format.h"
#include "data/tokenizer/model_tokenizer.h"
#include "hub/tokenizer_files.h"
#include "io/text.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

constexpr const char* kTemplateSetting = "chat_template";

bool is_named_template(const std::string& file) { return Path(file).parent_path() == models::kMoreTemplatesFolder; }

std::string read_template_file(const std::string& file) {
  require(present(file), "there is no chat template {}. Give --chat-template a Jinja file, or chatml", file);
  require(Path(file).extension() != ".json",
          R"({} is JSON and not a chat template. Save its "chat_template" as a file of its own, and give that)", file);
  std::string source = read_text(file, jinja::kMaxTemplateBytes);
  require(source.find("messages") != std::string::npos,
          "{} is not a chat template, since it never reads the messages. Give a Jinja file that does, or chatml", file);
  return source;
}

}  // namespace

std::map<std::string, std::string> ModelTokenizer::named_templates() const {
  std::map<std::string, std::string> templates;
  if (files_.contains(models::kChatTemplateFile)) templates["default"] = text_of(models::kChatTemplateFile);
  for (const auto& [name, bytes] : files_) {
    if (is_named_template(name)) templates[Path(name).stem()] = text_of(name);
  }
  if (!templates.empty()) return templates;

  // The setting is one template, a list of objects with a name and a template, or an object of templates by name.
  const auto add = [&](const Json& name, const Json& source) {
    if (name.is_string() && source.is_string()) templates[name.get<std::string>()] = source.get<std::string>();
  };
  const Json setting = read_object(models::kTokenizerSettingsFile).value(kTemplateSetting, Json());
  for (auto entry = setting.begin(); entry != setting.end(); ++entry) {
    if (entry->is_object()) {
      add(entry->value("name", Json()), entry->value("template", Json()));
    } else {
      add(setting.is_object() ? entry.key() : "default", *entry);
    }
  }
  return templates;
}

ChatTemplate ModelTokenizer::chat_template() {
  std::map<std::string, std::string> templates = named_templates();
  if (templates["default"].empty()) {
    require(tokenizer().is_bytes(),
            "{} has no chat template, which messages need. Give --chat-template chatml, or --chat-template with a "
            "Jinja file",
            folder_.string());
    templates["default"] = files_[models::kChatTemplateFile] = chatml_template();
  }
  const Path file = !template_file_.empty()                      ? template_file_
                    : files_.contains(models::kChatTemplateFile) ? folder_ / models::kChatTemplateFile
                                                                 : folder_ / models::kTokenizerSettingsFile;
  return {.source = templates["default"],
          .origin = fmt::format("the chat template {}{}", file.extension() == ".json" ? "in " : "", file.string()),
          .variables = special_tokens(),
          .tool_source = templates["tool_use"]};
}

/// A model cannot stop at an <|im_end|> that is spelled in several tokens, so its end-of-text token follows each
/// answer. The template itself writes that, so transformers gives the same ids. Records do the like for a model that
/// reads bytes.
std::string ModelTokenizer::chatml_template() {
  const auto printing = [&](std::span<const int32_t> tokens) {
    std::string spelling;
    for (const int32_t token : tokens) {
      const std::string_view added = tokenizer().added_spelling(token);
      spelling += added.empty() ? tokenizer().decode(token) : added;
    }
    return "{{ " + Json(spelling).dump(-1, ' ', false, Json::error_handler_t::replace) + " }}";
  };
  std::string turn = "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}";
  if (!tokenizer().is_bytes() && !tokenizer().find_added("<|im_end|>")) {
    turn =
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>' }}"
        "{% if message.role == 'assistant' %}" +
        printing(std::vector{end_of_text()}) + "{% endif %}{{ '\\n' }}";
  }
  return (tokenizer().prefix().empty() ? "" : printing(tokenizer().prefix())) + "{% for message in messages %}" + turn +
         "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";
}

void ModelTokenizer::replace_chat_template(const std::string& file_or_chatml) {
  std::string source = file_or_chatml == "chatml" ? chatml_template() : read_template_file(file_or_chatml);
  const ChatRenderer parsed({source, "the chat template " + file_or_chatml, {}}, /*for_tools=*/false, {});

  std::erase_if(files_, [](const auto& file) { return is_named_template(file.first); });
  if (Json settings = read_object(models::kTokenizerSettingsFile); settings.erase(kTemplateSetting) > 0) {
    files_[models::kTokenizerSettingsFile] = settings.dump(2) + "\n";
  }
  files_[models::kChatTemplateFile] = std::move(source);
  template_file_ = file_or_chatml;
  stop_where_records_end();
}

std::vector<int32_t> ModelTokenizer::end_of_turn() {
  if (tokenizer().is_bytes()) return {};
  try {
    return ChatFormat(chat_template(), tokenizer(), {.tm_mday = 1}).end_of_turn();
  } catch (const Error&) {
    return {};  // No run has trained this model on chats.
  }
}

}  // namespace fsdp::data
