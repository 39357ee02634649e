#include "fsdp/generate.h"

#include <algorithm>

#include "data/open_text.h"
#include "data/tokenizer/access.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "trainer/tools/generator.h"

namespace fsdp {
namespace {

bool is_utf8(std::string_view text) { return data::find_invalid_utf8(text) == std::string::npos; }

/// A model can write any bytes, and can be cut off within a character, but a template takes only text.
std::string without_stray_bytes(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t valid = std::min(data::find_invalid_utf8(bytes), bytes.size());
    text += bytes.substr(0, valid);
    bytes.remove_prefix(std::min(valid + 1, bytes.size()));
  }
  return text;
}

/// Passes on an answer as it grows, up to the marker that ends it. A model whose vocabulary has no token for the end of
/// a turn spells one out, such as <|im_end|>.
class AnswerStream {
 public:
  AnswerStream(std::string marker, const TextSink& write) : marker_(std::move(marker)), write_(write) {}

  bool empty() const { return bytes_.empty(); }

  /// Returns false once the marker has come. Bytes that may be its start are held back.
  bool add(std::string_view piece) {
    bytes_ += piece;
    if (const size_t end = bytes_.find(marker_, written_); !marker_.empty() && end != std::string::npos) {
      bytes_.resize(end);
      return false;
    }
    size_t safe = written_;
    while (!marker_.starts_with(std::string_view(bytes_).substr(safe))) ++safe;
    write_up_to(safe);
    return true;
  }

  std::string finish() {
    write_up_to(bytes_.size());
    return without_stray_bytes(bytes_);
  }

 private:
  void write_up_to(size_t end) {
    if (write_ && end > written_) write_(std::string_view(bytes_).substr(written_, end - written_));
    written_ = end;
  }

  std::string marker_;
  const TextSink& write_;
  std::string bytes_;
  size_t written_ = 0;
};

/// Returns the text that the template writes between an answer and the token that stops it, without white space.
std::string find_end_marker(const Tokenizer& tokenizer, ChatOptions format) {
  constexpr std::string_view kAnswer = "Good morning";
  format.add_generation_prompt = false;
  const std::string chat = tokenizer.render_chat({{"user", "Hello"}, {"assistant", std::string(kAnswer)}}, format);
  const size_t answer = chat.rfind(kAnswer);
  if (answer == std::string::npos) return {};
  std::string_view rest = std::string_view(chat).substr(answer + kAnswer.size());
  for (const int32_t stop : tokenizer.stop_tokens()) {
    if (const std::string spelling = tokenizer.decode(stop); !spelling.empty())
      rest = rest.substr(0, rest.find(spelling));
  }
  return std::string(data::strip_both(rest));
}

/// A template ignores the arguments that it does not know, so a misspelt one would silently do nothing.
void check_variables(const Tokenizer& tokenizer, const std::string& variables) {
  if (variables.empty()) return;
  const std::string source = TokenizerAccess::model(tokenizer).chat_template().source;
  for (const std::string& name : models::Config::parse(variables, "--chat-template-kwargs").keys()) {
    require(source.find(name) != std::string::npos,
            "the chat template never reads {}. Correct it in --chat-template-kwargs, or leave it out", quote(name));
  }
}

}  // namespace

void generate(Job& job, const std::string& model, const std::string& prompt, const TextSink& write,
              const GenerateOptions& options) {
  trainer::Generator generator(job, model, options, /*chat=*/nullptr);
  const Tokenizer& tokenizer = generator.tokenizer();
  require(is_utf8(prompt) || TokenizerAccess::model(tokenizer).tokenizer().is_bytes(),
          "--prompt is not valid UTF-8. Set the terminal to that");
  std::vector<int32_t> tokens = tokenizer.encode(prompt);
  generator.check(tokens);
  if (std::ssize(tokens) > generator.context()) {
    JobAccess::state(job).log().warn(fmt::format("the prompt has {} tokens, and the model sees only the last {}",
                                                 tokens.size(), generator.context()));
  }
  generator.load();
  write(prompt);
  generator.extend(std::move(tokens), generator.limit(), [&](int32_t token) {
    write(tokenizer.decode(token));
    return true;
  });
}

struct Chat::State {
  State(Job& job, const std::string& model, const ChatSetup& setup, const GenerateOptions& options)
      : log(JobAccess::state(job).log()),
        generator(job, model, options, &setup),
        format{.add_generation_prompt = true,
               .today = data::agree_on_date(JobAccess::state(job).host()),
               .variables = setup.variables} {
    require(is_utf8(setup.system), "--system is not valid UTF-8. Set the terminal to that");
    if (!setup.system.empty()) opening.push_back({"system", setup.system});
    check_variables(generator.tokenizer(), setup.variables);
    end_marker = find_end_marker(generator.tokenizer(), format);
    generator.load();
  }

  std::vector<int32_t> render(std::span<const ChatMessage> earlier, const std::string& message) const {
    std::vector<ChatMessage> chat = opening;
    chat.insert(chat.end(), earlier.begin(), earlier.end());
    chat.push_back({"user", message});
    return generator.tokenizer().apply_chat_template(chat, format);
  }

  /// Returns the prompt for a message, having forgotten as many turns as it takes to leave the answer some room.
  std::vector<int32_t> make_prompt(const std::string& message) {
    const int64_t context = generator.context();
    const int64_t room = std::min(generator.limit(), context / 4);
    std::span<const ChatMessage> kept = turns;
    std::vector<int32_t> prompt = render(kept, message);
    for (; !kept.empty() && std::ssize(prompt) + room > context; prompt = render(kept, message)) kept = kept.subspan(2);
    if (std::ssize(prompt) >= context) {
      throw BadMessage(fmt::format(
          "the message comes to {} tokens in its template, and the model's context is {}. Give a shorter one",
          prompt.size(), context));
    }
    generator.check(prompt);
    if (const int64_t dropped = std::ssize(turns) - std::ssize(kept); dropped > 0) {
      log.warn(
          fmt::format("the context of {} tokens is full, so the {} oldest messages are forgotten", context, dropped));
      turns.erase(turns.begin(), turns.begin() + dropped);
    }
    return prompt;
  }

  const Logger& log;
  trainer::Generator generator;
  ChatOptions format;
  std::string end_marker;
  std::vector<ChatMessage> opening;
  std::vector<ChatMessage> turns;  // They come in pairs of a message and its answer.
};

Chat::Chat(Job& job, const std::string& model, const ChatSetup& setup, const GenerateOptions& options)
    : state_(std::make_unique<State>(job, model, setup, options)) {}

Chat::~Chat() = default;

std::string Chat::answer(const std::string& message, const TextSink& write) {
  if (!is_utf8(message)) throw BadMessage("the message is not valid UTF-8. Set the terminal to that");
  trainer::Generator& generator = state_->generator;
  std::vector<int32_t> prompt = state_->make_prompt(message);
  // Past its context the model would lose the start of its template, and with that its footing.
  const int64_t limit = std::min(generator.limit(), generator.context() + 1 - std::ssize(prompt));
  AnswerStream stream(state_->end_marker, write);
  const bool ended = generator.extend(std::move(prompt), limit, [&](int32_t token) {
    // SentencePiece starts a text with a space that is no part of it.
    const Tokenizer& tokenizer = generator.tokenizer();
    return stream.add(stream.empty() ? tokenizer.decode(std::span(&token, 1)) : tokenizer.decode(token));
  });
  state_->turns.insert(state_->turns.end(), {{"user", message}, {"assistant", stream.finish()}});
  if (!ended) {
    state_->log.warn(
        fmt::format("the answer was cut off after {} tokens, {}", limit,
                    limit == generator.limit() ? "which --tokens can raise" : "at the end of the model's context"));
  }
  return state_->turns.back().content;
}

void Chat::clear() { state_->turns.clear(); }

}  // namespace fsdp
