#include "data/json_lines.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "data/text_encoding.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr size_t kMaxLineBytes = size_t{16} << 20;

/// Counts how the records of a piece, or of a whole file, were read.
struct Tally {
  static constexpr size_t kMostKeys = 12;

  /// Keeps the first keys in alphabetical order, and one more to show that there are others.
  void add_unused(const std::set<std::string>& keys) {
    unused.insert(keys.begin(), keys.end());
    while (unused.size() > kMostKeys + 1) unused.erase(std::prev(unused.end()));
  }

  std::array<int64_t, 3> kinds{};  // RecordContents::Kind is the index.
  std::set<std::string> unused;
};

Json parse_record(std::string_view line) {
  require(line.size() <= kMaxLineBytes, "the line is longer than the limit of {}. Divide it into several records",
          format_bytes(kMaxLineBytes));
  require(find_invalid_utf8(line) == std::string_view::npos, "the line is not valid UTF-8. Save the file as that");
  try {
    return parse_json_object(line, "the line");
  } catch (const Error& error) {
    fail("{}. JSON Lines has one whole object on each line. If the file is plain text, add --format text",
         error.what());
  }
}

/// In bytes, no single token ends a turn, and generation stops only at a token. So the last answer is followed by one.
void end_last_answer(Sample& sample, int32_t end_of_text) {
  const auto last = std::ranges::find_if(sample.tokens.rbegin(), sample.tokens.rend(), &MarkedToken::is_target);
  if (last == sample.tokens.rend()) return;
  sample.tokens.erase(last.base(), sample.tokens.end());
  sample.tokens.emplace_back(end_of_text, true);
}

}  // namespace

uint64_t JsonLinesEncoding::key() const {
  const uint64_t key = derive_key(derive_key(tokenizer_.key(), "records"), end_of_text_);
  return derive_key(key, chats_.format ? chats_.format->key() : 0);
}

size_t JsonLinesEncoding::next_cut(const TextFile& file, size_t from) const {
  return std::min(file.text().find('\n', from), file.text().size());
}

std::string JsonLinesEncoding::encode(const TextFile& file, size_t begin, size_t end) const {
  const std::string_view chat_template = chats_.format ? chats_.format->source() : "";
  std::string bytes;
  Tally tally;
  for (size_t at = begin; at < end;) {
    const std::string_view line = file.text().substr(at, next_cut(file, at) - at);
    try {
      if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
        const RecordContents record = read_record(parse_record(line), chat_template);
        Records::append(bytes, encode_record(record));
        ++tally.kinds[static_cast<size_t>(record.kind)];
        tally.add_unused(record.unused);
      }
    } catch (const Error& error) {
      fail("{}: {}", file.place(at), error.what());
    }
    at += line.size() + 1;
  }
  Records::append_note(bytes, Json{{"kinds", tally.kinds}, {"unused", tally.unused}}.dump());
  return bytes;
}

std::string JsonLinesEncoding::describe(const Records& records) {
  constexpr std::array<std::string_view, 3> kNouns{"text", "completion", "chat"};
  Tally all;
  for (const std::string_view note : records.notes()) {
    const Json piece = parse_json_object(note, "a note in the cache");
    for (size_t kind = 0; kind < kNouns.size(); ++kind) all.kinds[kind] += piece["kinds"][kind].get<int64_t>();
    all.add_unused(piece["unused"].get<std::set<std::string>>());
  }
  std::string text;
  for (size_t kind = 0; kind < kNouns.size(); ++kind) {
    if (all.kinds[kind] > 0) text += (text.empty() ? "" : ", ") + counted(all.kinds[kind], kNouns[kind]);
  }
  size_t shown = 0;
  for (const std::string& key : all.unused) {
    text += shown == Tally::kMostKeys ? " and others" : (shown == 0 ? ". Unused keys: " : ", ") + quote(key);
    ++shown;
  }
  return text;
}

Sample JsonLinesEncoding::encode_record(const RecordContents& record) const {
  const bool is_chat = record.kind == RecordContents::Kind::kChat;
  require(!is_chat || chats_.format.has_value(), "{}", chats_.why_not);
  Sample sample =
      is_chat ? chats_.format->encode_chat({record.chat, record.chat_options.variables, record.chat_options.untrained})
              : encode_completion(record.prompt, record.completion);
  if (is_chat && tokenizer_.is_bytes()) end_last_answer(sample, end_of_text_);
  if (!record.trained) {
    for (MarkedToken& token : sample.tokens) token = {token.id(), false};
  }
  return sample;
}

/// A prompt and its completion are tokenized as one text, as in pretraining. A token that reaches into the
/// completion is a target, as " blue" is after the prompt "The sky is ".
Sample JsonLinesEncoding::encode_completion(const std::string& prompt, std::string_view completion) const {
  const std::string_view end = tokenizer_.decode(end_of_text_);
  const bool spells_end =
      !end.empty() && (tokenizer_.is_bytes() || tokenizer_.find_added(end)) && strip_right(completion).ends_with(end);
  if (spells_end) completion = strip_right(completion);
  std::vector<int32_t> tokens = tokenizer_.encode(prompt + std::string(completion));
  if (!spells_end || tokens.back() != end_of_text_) tokens.push_back(end_of_text_);

  // The prompt's length is taken from its tokens, since normalization may have changed it.
  size_t prompt_bytes = 0, context = 0;
  for (const int32_t token : tokenizer_.encode(prompt)) prompt_bytes += tokenizer_.decode(token).size();
  for (size_t bytes = 0; bytes < prompt_bytes && context + 1 < tokens.size(); ++context) {
    bytes += tokenizer_.decode(tokens[context]).size();
    if (bytes > prompt_bytes) break;
  }
  context = std::max(context + add_prefix_once(tokens, tokenizer_), tokenizer_.prefix().size());
  Sample sample;
  sample.add_context(std::span(tokens).first(context));
  sample.add_targets(std::span(tokens).subspan(context));
  return sample;
}

}  // namespace fsdp::data
