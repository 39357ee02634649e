#include "data/chat/chat_format.h"

#include <algorithm>
#include <array>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr std::array<ChatFormat::Markers, 2> kFormats{
    {{"<|im_start|>", "assistant\n", "<|im_end|>"},
     {"<|start_header_id|>", "assistant<|end_header_id|>\n\n", "<|eot_id|>"}}};
constexpr std::string_view kRemedy = "Write the chats out as prompts and completions";

jinja::Template parse(const ChatTemplate& chat_template) {
  try {
    return jinja::Template(chat_template.source);
  } catch (const Error& error) {
    fail("cannot use {}: {}. {}", chat_template.origin, error.what(), kRemedy);
  }
}

/// Returns the same chat, but with no marker in what anyone says.
std::vector<Message> without_markers(std::vector<Message> chat) {
  for (Message& message : chat) {
    for (auto& [key, text] : message) {
      for (size_t at = text.find("<|"); at != std::string::npos; at = text.find("<|", at)) text[at] = '_';
    }
  }
  return chat;
}

/// `variables` override the template's own, and the defaults.
std::string run_template(const ChatTemplate& source, const jinja::Template& parsed, const std::vector<Message>& chat,
                         jinja::Dict variables, const std::tm& today) {
  using jinja::Value;
  const auto to_dict = [](const std::map<std::string, std::string>& texts) {
    jinja::Dict dict;
    for (const auto& [name, text] : texts) dict.emplace(name, text);
    return dict;
  };
  jinja::List messages;
  messages.reserve(chat.size());
  for (const Message& message : chat) messages.emplace_back(to_dict(message));
  variables.merge(to_dict(source.variables));
  variables.insert({{"messages", Value(std::move(messages))},
                    {"add_generation_prompt", Value(false)},
                    {"tools", Value(jinja::None())},
                    {"documents", Value(jinja::None())}});
  try {
    return parsed.render(std::move(variables), today);
  } catch (const Error& error) {
    fail("cannot apply {}: {}. {}", source.origin, error.what(), kRemedy);
  }
}

}  // namespace

std::string render_chat(const ChatTemplate& chat_template, const std::vector<Message>& chat, bool add_generation_prompt,
                        const std::tm& today) {
  return run_template(chat_template, parse(chat_template), chat,
                      {{"add_generation_prompt", jinja::Value(add_generation_prompt)}}, today);
}

ChatFormat::ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer, const std::tm& today)
    : source_(std::move(chat_template)), tokenizer_(tokenizer), today_(today), template_(parse(source_)) {
  const std::string example = render({{{"role", "user"}, {"content", "Q"}}, {{"role", "assistant"}, {"content", "A"}}});
  const auto* format = std::ranges::find_if(kFormats, [&](const Markers& each) {
    return example.find(fmt::format("{}{}A{}", each.start, each.role, each.end)) != std::string::npos;
  });
  require(format != kFormats.end(), "{} is neither ChatML nor Llama 3's: it writes {}. {}", source_.origin,
          quote(example), kRemedy);
  markers_ = *format;
  // Then the text may be cut before and after them, which is how encode() finds the targets.
  for (const std::string_view marker : {markers_.start, markers_.end}) {
    require(tokenizer.is_bytes() || tokenizer.find_added(marker), "{} uses {}, which is not an added token. {}",
            source_.origin, marker, kRemedy);
  }
  key_ = derive_key(derive_key(0, source_.source), example);
  for (const auto& [name, value] : source_.variables) key_ = derive_key(derive_key(key_, name), value);
}

std::string ChatFormat::render(const std::vector<Message>& chat, jinja::Dict variables) const {
  return run_template(source_, template_, chat, std::move(variables), today_);
}

Sample ChatFormat::encode_chat(const Chat& chat) const {
  require(chat.variables.empty(), "the template's arguments are not supported");
  return encode(chat.messages.get<std::vector<Message>>(), {.untrained = chat.untrained});
}

Sample ChatFormat::encode(std::vector<Message> chat, const Options& options) const {
  // The template ends each turn. An answer that was saved with its own end would have two.
  for (Message& message : chat) {
    std::string& words = message.at("content");
    const std::string_view bare = strip_right(words);
    if (message.at("role") == "assistant" && bare.ends_with(markers_.end))
      words.resize(bare.size() - markers_.end.size());
  }

  // Turns are found in a copy whose only markers are the template's, so that nobody's words can pass for one.
  const std::string text = render(chat, options.variables);
  const std::vector<Message> plain_chat = without_markers(chat);
  const std::string plain = plain_chat == chat ? text : render(plain_chat, options.variables);
  const auto require_plain_turns = [&](bool condition) {
    require(condition, "{} does not write each of the assistant's messages as one turn. {}", source_.origin, kRemedy);
  };
  require_plain_turns(plain.size() == text.size());

  const std::string header = fmt::format("{}{}", markers_.start, markers_.role);
  const std::vector<int32_t> header_tokens = tokenizer_.encode(header);
  Sample sample;
  size_t done = 0;
  const auto encode_until = [&](size_t end) {
    const size_t begin = std::exchange(done, end);
    return tokenizer_.encode(std::string_view(text).substr(begin, end - begin));
  };
  for (size_t index = 0; index < chat.size(); ++index) {
    if (chat[index].at("role") != "assistant") continue;
    const size_t start = plain.find(header, done);
    const size_t end = plain.find(markers_.end, start);
    require_plain_turns(end != std::string::npos);
    sample.add_context(encode_until(start));
    // If the words start with white space, a token may hold both that and the header's end. It is a target.
    const std::vector<int32_t> turn = encode_until(end + markers_.end.size());
    const auto words = options.untrained.contains(index) ? turn.end() : std::ranges::mismatch(turn, header_tokens).in1;
    sample.add_context({turn.begin(), words});
    sample.add_targets({words, turn.end()});
  }
  // Some templates always end by prompting for another turn.
  require_plain_turns(plain.find(header, done) >= plain.size() - std::min(header.size(), plain.size()));
  sample.add_context(encode_until(text.size()));
  return sample;
}

}  // namespace fsdp::data
