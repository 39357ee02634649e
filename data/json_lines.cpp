#include "data/json_lines.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "data/records/fields.h"
#include "data/records/record_reader.h"
#include "data/text_encoding.h"
#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr size_t kMaxLineBytes = size_t{16} << 20;

/// Tells how the records of a piece, or of a whole file, were read. Each piece's is cached as a note.
class Tally {
 public:
  Tally() = default;
  explicit Tally(const Columns& columns) {
    for (const auto& [key, column] : columns) {
      if (column != kNoColumn) lacking_.emplace(key, column);
    }
  }

  static Tally sum(std::span<const std::string_view> notes) {
    Tally all;
    for (const std::string_view& note : notes) {
      const Json piece = parse_json_object(note, "a note in the cache");
      for (const Json& each : piece["counts"]) {
        all.counts_[{each[0].get<size_t>(), each[1].get<std::string>()}] += each[2].get<int64_t>();
      }
      all.shortened_ += piece["shortened"].get<int64_t>();
      all.add_unused(piece["unused"].get<std::set<std::string>>());
      if (&note == notes.data()) all.lacking_ = piece["lacking"].get<Columns>();
      std::erase_if(all.lacking_, [&](const auto& named) { return !piece["lacking"].contains(named.first); });
    }
    return all;
  }

  void add(const RecordContents& record, const Sample& sample) {
    if (sample.lacks_words) ++shortened_;
    ++counts_[{record.rejected ? kPreference : static_cast<size_t>(record.kind), record.source}];
    add_unused(record.unused);
    for (const std::string& key : record.located) lacking_.erase(key);
  }

  std::string note() const {
    Json counts = Json::array();
    for (const auto& [reading, count] : counts_) counts.push_back({reading.first, reading.second, count});
    // The names in --columns need not be UTF-8, and quote() may cut one within a character.
    return Json{{"counts", counts}, {"unused", unused_}, {"lacking", lacking_}, {"shortened", shortened_}}.dump(
        -1, ' ', false, Json::error_handler_t::replace);
  }

  bool has_preferences(std::string_view file) const {
    const auto is_preference = [](const auto& each) { return each.first.first == kPreference; };
    const bool any = std::ranges::any_of(counts_, is_preference);
    if (any && !std::ranges::all_of(counts_, is_preference)) {
      fail("{} has {}. A run learns either from preferences or from the others, so put them in separate files", file,
           describe(file));
    }
    return any;
  }

  std::string describe(std::string_view file) const {
    constexpr std::array<std::string_view, kPreference + 1> kNouns{"text", "completion", "chat", "tokenized record",
                                                                   "preference pair"};
    std::string text;
    for (const auto& [reading, count] : counts_) {
      const auto& [kind, source] = reading;
      text += (text.empty() ? "" : ", ") + counted(count, kNouns.at(kind)) +
              (source.empty() ? "" : (kind == kPreference ? " of " : " from ") + source);
    }
    if (shortened_ > 0)
      text +=
          fmt::format(". In {}, the template drops reasoning or other words of an earlier answer, which are not learnt",
                      counted(shortened_, "chat"));
    size_t shown = 0;
    for (const std::string& key : unused_) {
      text += shown == kMostKeys ? " and others" : (shown == 0 ? ". Unused keys: " : ", ") + quote(key);
      ++shown;
    }
    for (const auto& [key, column] : lacking_) {
      fail("no record in {} has {}, which --columns names as the {}. Correct the name. The file has {}", file,
           quote(column), key, text);
    }
    return text;
  }

 private:
  static constexpr size_t kMostKeys = 12;
  static constexpr size_t kPreference = 4;  // It counts as the kind after those that have tokens.

  /// Keeps the first keys in alphabetical order, and one more to show that there are others.
  void add_unused(const std::set<std::string>& keys) {
    unused_.insert(keys.begin(), keys.end());
    while (unused_.size() > kMostKeys + 1) unused_.erase(std::prev(unused_.end()));
  }

  std::map<std::pair<size_t, std::string>, int64_t> counts_;  // The key is a record's kind and its source.
  std::set<std::string> unused_;
  int64_t shortened_ = 0;
  Columns lacking_;  // --columns names these, and no record has had them.
};

OrderedJson parse_record(std::string_view line) {
  if (line.size() > kMaxLineBytes) {
    fail("the record is longer than the limit of {}. Divide it into several", format_bytes(kMaxLineBytes));
  }
  require(find_invalid_utf8(line) == std::string_view::npos, "the line is not valid UTF-8. Save the file as that");
  try {
    return parse_ordered_json(line, "the line");
  } catch (const Error& error) {
    require(line.find(": NaN") == std::string_view::npos,
            "{}. Python writes a missing value as NaN, which JSON lacks. Make it null, as pandas' to_json does",
            error.what());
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

JsonLinesEncoding::JsonLinesEncoding(const Tokenizer& tokenizer, int32_t end_of_text, Chats chats,
                                     const Columns& columns)
    : tokenizer_(tokenizer), end_of_text_(end_of_text), chats_(std::move(chats)), columns_(check_columns(columns)) {}

uint64_t JsonLinesEncoding::key() const {
  constexpr uint64_t kVersion = 3;  // Raise this when any record comes to be read otherwise.
  uint64_t key = derive_key(derive_key(derive_key(tokenizer_.key(), "records"), kVersion), end_of_text_);
  for (const auto& [usual, column] : columns_) key = derive_key(derive_key(key, usual), column);
  return derive_key(key, chats_.format ? chats_.format->key() : 0);
}

size_t JsonLinesEncoding::next_cut(const TextFile& file, size_t from) const {
  return std::min(file.text().find('\n', from), file.text().size());
}

std::string JsonLinesEncoding::encode(const TextFile& file, size_t begin, size_t end) const {
  const std::string_view chat_template = chats_.format ? chats_.format->source() : "";
  std::string bytes;
  Tally tally(columns_);
  for (size_t at = begin; at < end;) {
    const std::string_view line = file.text().substr(at, next_cut(file, at) - at);
    try {
      if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
        const RecordContents record = read_record(parse_record(line), columns_, chat_template);
        if (record.kind != RecordContents::Kind::kBlank) {
          const Sample sample = encode_record(record);
          Records::append(bytes, sample);
          if (record.rejected) Records::append(bytes, encode_record(*record.rejected));
          tally.add(record, sample);
        }
      }
    } catch (const Error& error) {
      fail("{}: {}", file.place(at), error.what());
    }
    at += line.size() + 1;
  }
  Records::append_note(bytes, tally.note());
  return bytes;
}

std::string JsonLinesEncoding::describe(const Records& records) {
  return Tally::sum(records.notes()).describe(records.name());
}

bool JsonLinesEncoding::has_preferences(const Records& records) {
  return Tally::sum(records.notes()).has_preferences(records.name());
}

Sample JsonLinesEncoding::encode_record(const RecordContents& record) const {
  using enum RecordContents::Kind;
  Sample sample = record.kind == kTokens ? record.tokens
                  : record.kind == kChat ? encode_chat(record)
                                         : encode_completion(record.prompt, record.completion);
  if (!record.trained) {
    for (MarkedToken& token : sample.tokens) token = {token.id(), false};
  }
  return sample;
}

Sample JsonLinesEncoding::encode_chat(const RecordContents& record) const {
  if (!chats_.format) {
    require(record.as_plain_text.empty(),
            "{} are read as a chat, but {}. To learn them as plain text instead, add --columns {}",
            record.rejected ? "the pairs" : record.source, chats_.why_not, record.as_plain_text);
    fail("{}", chats_.why_not);
  }
  Sample sample = chats_.format->encode_chat(record.chat);
  if (tokenizer_.is_bytes()) end_last_answer(sample, end_of_text_);
  return sample;
}

/// A prompt and its completion are tokenized as one text, as in pretraining. A token that reaches into the
/// completion is a target, as " blue" is after the prompt "The sky is ".
Sample JsonLinesEncoding::encode_completion(const std::string& prompt, std::string_view completion) const {
  const std::string_view end =
      tokenizer_.is_bytes() ? tokenizer_.decode(end_of_text_) : tokenizer_.added_spelling(end_of_text_);
  const bool spells_end = !end.empty() && strip_right(completion).ends_with(end);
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
