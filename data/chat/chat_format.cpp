#include "data/chat/chat_format.h"

#include <algorithm>
#include <mutex>

#include "data/chat/turns.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

std::string spelled_by(std::span<const int32_t> tokens, const Tokenizer& tokenizer) {
  std::string text;
  for (const int32_t token : tokens) text += tokenizer.decode(token);
  return text;
}

/// A tokenizer may normalize the text, add spaces to it, or drop some of it. This moves the turns to where they stand
/// in what the tokens spell. Each piece of the text is measured by what it adds to the little that comes before it.
void follow_tokenizer(std::vector<Turn>& turns, std::string_view text, std::span<const int32_t> tokens,
                      const Tokenizer& tokenizer) {
  constexpr size_t kContextBytes = 2 * kMaxAddedTokenBytes;
  const std::string whole = spelled_by(tokens, tokenizer);
  if (whole == text) return;
  size_t done = 0, spelled = 0;
  bool is_certain = true;
  const auto advance = [&](size_t offset) {
    const size_t begin = character_start(text, done - std::min(done, kContextBytes));
    const std::string before = spelled_by(tokenizer.encode(text.substr(begin, done - begin)), tokenizer);
    const std::string after = spelled_by(tokenizer.encode(text.substr(begin, offset - begin)), tokenizer);
    // An added token may take in the white space before it.
    is_certain = is_certain && after.starts_with(before.substr(0, before.find_last_not_of(" \t\r\n") + 1));
    done = offset;
    return spelled += after.size() - before.size();
  };
  for (Turn& turn : turns) {
    const bool has_text = turn.text.begin < turn.text.end;
    turn.text = {advance(turn.text.begin), advance(turn.text.end)};
    // That also brings the end of a turn without words forward, perhaps to before its start.
    if (has_text) turn.text.begin = std::min(turn.text.begin, turn.text.end - 1);
  }
  require(advance(text.size()) == whole.size() && is_certain,
          "the tokenizer joins the first character of an answer with its header, so the targets cannot be found for "
          "certain. Remove the combining mark that the answer starts with");
}

/// A token that holds both the end of a header and the start of a turn is a target.
Sample mark_targets(std::span<const int32_t> tokens, std::span<const Turn> turns, const Tokenizer& tokenizer) {
  Sample sample;
  sample.tokens.reserve(tokens.size());
  size_t begin = 0;
  for (const int32_t token : tokens) {
    const size_t end = begin + tokenizer.decode(token).size();
    while (!turns.empty() && turns.front().text.end <= begin) turns = turns.subspan(1);
    if (!turns.empty() && turns.front().text.begin < end) {
      sample.add_targets({&token, 1});
    } else {
      sample.add_context({&token, 1});
    }
    begin = end;
  }
  return sample;
}

uint64_t key_of(const ChatTemplate& chat_template, std::string_view source, const std::tm& today) {
  uint64_t key = derive_key(derive_key(derive_key(0, "turns by origin"), source), chat_template.source.size());
  for (const auto& [name, value] : chat_template.variables) key = derive_key(derive_key(key, name), value);
  if (source.find("strftime_now") == std::string_view::npos) return key;
  for (const int part : {today.tm_year, today.tm_mon, today.tm_mday}) {
    key = derive_key(key, static_cast<uint64_t>(part));
  }
  return key;
}

}  // namespace

/// One template, with the conventions that it follows. A chat's variables can change those, so they are learnt for each
/// set of variables that occurs.
class ChatFormat::Writer {
 public:
  Writer(const ChatTemplate& source, bool for_tools, const Tokenizer& tokenizer, const std::tm& today)
      : source_(source), for_tools_(for_tools), tokenizer_(tokenizer), today_(today) {}

  struct Ready {
    std::shared_ptr<const ChatRenderer> renderer;
    Conventions conventions;
  };

  std::shared_ptr<const Ready> prepare(const OrderedJson& chat_variables) const {
    constexpr size_t kMostRemembered = 256;
    OrderedJson::object_t settings;
    for (const auto& [name, value] : chat_variables.get_ref<const OrderedJson::object_t&>()) {
      if (name != "tools" && name != "documents") settings.emplace_back(name, value);
    }
    const OrderedJson variables(std::move(settings));
    const std::string name = variables.dump();

    const std::scoped_lock lock(mutex_);
    if (const auto known = ready_.find(name); known != ready_.end()) return known->second;
    if (!renderer_) renderer_ = std::make_shared<const ChatRenderer>(source_, for_tools_, today_);
    if (ready_.size() == kMostRemembered) ready_.clear();
    const auto eos = source_.variables.find("eos_token");
    const std::string eos_token = eos != source_.variables.end() ? eos->second : "";
    auto ready = std::make_shared<const Ready>(
        Ready{renderer_, learn_conventions(*renderer_, variables, tokenizer_, eos_token)});
    return ready_[name] = std::move(ready);
  }

 private:
  ChatTemplate source_;
  bool for_tools_;
  const Tokenizer& tokenizer_;
  std::tm today_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const ChatRenderer> renderer_;
  mutable std::map<std::string, std::shared_ptr<const Ready>> ready_;
};

ChatFormat::ChatFormat(const ChatTemplate& chat_template, const Tokenizer& tokenizer, const std::tm& today)
    : tokenizer_(tokenizer),
      source_(chat_template.source + chat_template.tool_source),
      key_(key_of(chat_template, source_, today)),
      usual_(std::make_shared<const Writer>(chat_template, false, tokenizer, today)),
      for_tools_(chat_template.tool_source.empty()
                     ? usual_
                     : std::make_shared<const Writer>(chat_template, true, tokenizer, today)) {
  // The template for tools is left until a chat needs it, so that a fault in it stops no other chats.
  usual_->prepare(OrderedJson::object());
}

Sample ChatFormat::encode_chat(const Chat& chat) const {
  const auto ready = (has_tools(chat.variables) ? for_tools_ : usual_)->prepare(chat.variables);
  jinja::Budget budget;
  Conversation conversation(*ready->renderer, chat, ready->conventions.dialect, budget);
  const Transcript transcript = conversation.render(conversation.size());
  const std::set<size_t> shortened = refuse_omissions(conversation, transcript);
  std::vector<Turn> turns = find_turns(conversation, transcript, ready->conventions);
  std::erase_if(turns, [&](const Turn& turn) { return chat.untrained.contains(turn.message); });

  const std::vector<int32_t> tokens = tokenizer_.encode(transcript.text.view());
  follow_tokenizer(turns, transcript.text.view(), tokens, tokenizer_);
  Sample sample = mark_targets(tokens, turns, tokenizer_);
  sample.lacks_words = !std::ranges::includes(chat.untrained, shortened);
  return sample;
}

std::vector<int32_t> ChatFormat::end_of_turn() const {
  std::vector<int32_t> tokens;
  for (const auto& writer : {usual_, for_tools_}) {
    try {
      for (const auto ready = writer->prepare(OrderedJson::object());
           const std::string& stop : ready->conventions.stops) {
        const std::optional<int32_t> token = tokenizer_.find_added(stop);
        if (token && std::ranges::count(tokens, *token) == 0) tokens.push_back(*token);
      }
    } catch (const Error&) {
      break;  // The template for tools cannot be used, so it has ended no turn.
    }
  }
  return tokens;
}

}  // namespace fsdp::data
