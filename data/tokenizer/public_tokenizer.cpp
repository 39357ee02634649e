// The Tokenizer of the installed header, which lets threads share a ModelTokenizer.
#include <nlohmann/json.hpp>

#include <mutex>

#include "data/text_encoding.h"
#include "data/tokenizer/access.h"
#include "hub/tokenizer_files.h"
#include "runtime/check.h"

namespace fsdp {
namespace {

int64_t vocabulary_of(const models::ModelSource& source) {
  return models::text_config(source.config).count({"vocab_size"}, data::kMaxVocabulary);
}

/// A tokenizer needs neither weights nor a config, and is often downloaded or saved without them.
models::ModelSource find_tokenizer(const std::string& name) {
  const Path folder = name;
  if (!present(folder / models::kTokenizerFile)) {
    return models::ModelSource::find(name, {.needs = models::Needs::kTokenizer});
  }
  const bool configured = present(folder / models::kConfigFile);
  return {.config = configured ? models::read_config(folder) : models::Config(), .folder = folder};
}

std::tm local_date() {
  const std::time_t now = std::time(nullptr);
  std::tm day{};
  localtime_r(&now, &day);
  return day;
}

}  // namespace

/// A ModelTokenizer parses its files at their first use, so each call of one takes the lock. What it has parsed then
/// never changes, so encoding and decoding need none.
struct Tokenizer::State {
  State(const models::ModelSource& source, Warn warn) : model(source, vocabulary_of(source), std::move(warn)) {}
  explicit State(data::ModelTokenizer other) : model(std::move(other)) {}

  template <class Call>
  decltype(auto) locked(const Call& call) {
    const std::scoped_lock lock(mutex);
    return std::invoke(call, model);
  }
  const data::Tokenizer& parsed() { return locked(&data::ModelTokenizer::tokenizer); }

  std::string render(const OrderedJson& messages, const ChatOptions& options) {
    OrderedJson variables = OrderedJson::object();
    if (!options.variables.empty()) variables = parse_ordered_json(options.variables, "ChatOptions::variables");
    require(variables.is_object(), "ChatOptions::variables is a JSON {}. Make it an object", variables.type_name());
    if (!options.tools.empty()) {
      const OrderedJson& tools = variables["tools"] = parse_ordered_json(options.tools, "ChatOptions::tools");
      require(tools.is_array(), "ChatOptions::tools is a JSON {}. Make it an array", tools.type_name());
    }
    return data::render_chat(locked(&data::ModelTokenizer::chat_template), messages, variables,
                             options.add_generation_prompt, options.today ? *options.today : local_date());
  }

  std::mutex mutex;
  data::ModelTokenizer model;
};

data::ModelTokenizer& TokenizerAccess::model(const Tokenizer& tokenizer) { return tokenizer.state_->model; }

Tokenizer::Tokenizer(const models::ModelSource& source, Warn warn)
    : state_(std::make_shared<State>(source, std::move(warn))) {}

Tokenizer Tokenizer::load(const std::string& name) {
  const models::ModelSource source = find_tokenizer(name);
  Tokenizer tokenizer(source, {});
  const bool has_file = tokenizer.files().contains(models::kTokenizerFile);
  tokenizer.state_->parsed();
  require(has_file || vocabulary_of(source) <= data::kByteTokens,
          "{} has no {}, and its vocabulary is not the {} bytes. Give a folder or a model that has the tokenizer", name,
          models::kTokenizerFile, data::kByteTokens);
  return tokenizer;
}

Tokenizer Tokenizer::bytes() {
  return {{.config = models::Config::parse(fmt::format(R"({{"vocab_size": {}}})", data::kByteTokens), "bytes")}, {}};
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  const data::Tokenizer& parsed = state_->parsed();
  std::vector<int32_t> tokens = parsed.encode(text);
  if (add_special_tokens) data::add_prefix_once(tokens, parsed);
  return tokens;
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const { return state_->parsed().decode(tokens); }

std::string Tokenizer::decode(int32_t token) const { return std::string(state_->parsed().decode(token)); }

std::string Tokenizer::render_chat(const std::vector<ChatMessage>& chat, const ChatOptions& options) const {
  OrderedJson messages = OrderedJson::array();
  for (const auto& [role, content] : chat) messages.push_back({{"role", role}, {"content", content}});
  return state_->render(messages, options);
}

std::string Tokenizer::render_json_chat(std::string_view messages, const ChatOptions& options) const {
  return state_->render(parse_ordered_json(messages, "the chat"), options);
}

std::vector<int32_t> Tokenizer::apply_chat_template(const std::vector<ChatMessage>& chat,
                                                    const ChatOptions& options) const {
  return encode(render_chat(chat, options), /*add_special_tokens=*/false);  // The template writes those itself.
}

std::vector<int32_t> Tokenizer::apply_chat_template_to_json(std::string_view messages,
                                                            const ChatOptions& options) const {
  return encode(render_json_chat(messages, options), /*add_special_tokens=*/false);
}

Tokenizer Tokenizer::with_chat_template(const std::string& file_or_chatml) const {
  Tokenizer changed = *this;
  changed.state_ = state_->locked([](const data::ModelTokenizer& model) { return std::make_shared<State>(model); });
  changed.state_->model.replace_chat_template(file_or_chatml);
  return changed;
}

int32_t Tokenizer::size() const { return state_->parsed().size(); }

std::optional<int32_t> Tokenizer::token_id(std::string_view spelling) const {
  const data::Tokenizer& parsed = state_->parsed();
  if (const std::optional<int32_t> added = parsed.find_added(spelling)) return added;
  const std::vector<int32_t> tokens = parsed.encode(spelling, data::Place::kContinued);
  return tokens.size() == 1 && decode(tokens.front()) == spelling ? std::optional(tokens.front()) : std::nullopt;
}

std::map<std::string, std::string> Tokenizer::special_tokens() const {
  return state_->locked(&data::ModelTokenizer::special_tokens);
}

int32_t Tokenizer::end_of_text() const { return state_->locked(&data::ModelTokenizer::end_of_text); }

std::vector<int32_t> Tokenizer::stop_tokens() const { return state_->locked(&data::ModelTokenizer::stop_tokens); }

std::map<std::string, std::string> Tokenizer::files() const {
  return state_->locked([](const data::ModelTokenizer& model) { return model.files(); });
}

}  // namespace fsdp
