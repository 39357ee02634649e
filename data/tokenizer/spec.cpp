#include "data/tokenizer/spec.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "data/tokenizer/unicode.h"
#include "fsdp/core/format.h"
#include "io/json.h"
#include "runtime/check.h"

namespace fsdp::data {
namespace {

// Only these patterns are accepted. Another might mean something else to PCRE2 than to Hugging Face's engine, or match
// across the places where Tokenizer::next_cut divides a text.
constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::array kWordPatterns{kGpt2Words, kLlama3Words, kQwen2Words};
constexpr size_t kMaxPatterns = 8;

/// The file spells a printable Latin-1 byte as itself, and the others as the characters from 256 on.
constexpr auto kLetterOfByte = [] {
  std::array<char32_t, kByteTokens> letters{};
  char32_t spare = kByteTokens;
  for (char32_t byte = 0; byte < kByteTokens; ++byte) {
    letters[byte] = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173) ? byte : spare++;
  }
  return letters;
}();

constexpr auto kByteOfLetter = [] {
  std::array<int, size_t{2} * kByteTokens> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < kByteTokens; ++byte) bytes[kLetterOfByte[byte]] = byte;
  return bytes;
}();

std::optional<std::string> bytes_spelled_by(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t letter = take_character(spelling);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) return {};
    bytes += static_cast<char>(kByteOfLetter[letter]);
  }
  return bytes;
}

/// Returns null if the key is absent.
const Json& field(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

const Json& list(const Json& object, const char* key) {
  const Json& found = field(object, key);
  require(found.is_array() || found.is_null(), "its {} is not a list", key);
  return found;
}

const std::string& text(const Json& object, const char* key) {
  const Json& found = field(object, key);
  require(found.is_string(), "a part of it has no {}", key);
  return found.get_ref<const std::string&>();
}

bool flag(const Json& object, const char* key, bool fallback) {
  const Json& found = field(object, key);
  require(found.is_boolean() || found.is_null(), "its {} is neither true nor false", key);
  return found.is_null() ? fallback : found.get<bool>();
}

int32_t token_id(const Json& id) {
  require(id.is_number_unsigned() && id.get<uint64_t>() < kMaxVocabulary, "it has an id that is not from 0 to {}",
          kMaxVocabulary - 1);
  return id.get<int32_t>();
}

/// Calls `read(type, step)` for each step of a stage, which is null, one step, or a Sequence with a list under `key`.
template <class Read>
void for_each_step(const Json& stage, const char* key, const Read& read) {
  if (stage.is_null()) return;
  const std::string& type = text(stage, "type");
  if (type != "Sequence") return read(type, stage);
  for (const Json& step : list(stage, key)) for_each_step(step, key, read);
}

class SpecReader {
 public:
  TokenizerSpec read(const Json& file) {
    for_each_step(field(file, "normalizer"), "normalizers", [&](const std::string& type, const Json& /*step*/) {
      require(type == "NFC", "it has the normalizer {}", quote(type));
      spec_.nfc = true;
    });
    read_model(field(file, "model"));
    read_pre_tokenizer(field(file, "pre_tokenizer"));
    for (const Json& token : list(file, "added_tokens")) read_added_token(token);
    for_each_step(field(file, "post_processor"), "processors", [&](const std::string& type, const Json& step) {
      require(type == "ByteLevel" || type == "TemplateProcessing", "it has the post-processor {}", quote(type));
      if (type == "TemplateProcessing") read_template(step);
    });
    for_each_step(field(file, "decoder"), "decoders", [](const std::string& type, const Json& /*step*/) {
      require(type == "ByteLevel", "it has the decoder {}", quote(type));
    });
    return std::move(spec_);
  }

 private:
  void read_model(const Json& model) {
    const std::string type = model.contains("type") ? text(model, "type") : "BPE";
    require(type == "BPE", "its model is {}", quote(type));
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      const Json& value = field(model, key);
      require(value.is_null() || value == 0 || (value.is_string() && text(model, key).empty()), "its model has a {}",
              key);
    }
    require(!flag(model, "byte_fallback", false), "its model has byte_fallback, as SentencePiece's do");
    spec_.ignore_merges = flag(model, "ignore_merges", false);

    const Json& vocabulary = field(model, "vocab");
    require(vocabulary.is_object() && !vocabulary.empty(), "its model has no vocab");
    int single_bytes = 0;
    for (const auto& [spelling, number] : vocabulary.get_ref<const Json::object_t&>()) {
      const int32_t id = token_id(number);
      require(taken_.insert(id).second, "two of its tokens have the id {}", id);
      ids_.emplace(spelling, id);
      if (auto bytes = bytes_spelled_by(spelling)) {
        single_bytes += bytes->size() == 1 ? 1 : 0;
        spec_.vocabulary.push_back({std::move(*bytes), id});
      }
    }
    next_added_id_ = static_cast<int32_t>(ids_.size());
    require(single_bytes == kByteTokens || field(model, "unk_token").is_null(),
            "its model has an unk_token in place of some bytes");
    for (const Json& merge : list(model, "merges")) read_merge(merge);
  }

  /// A merge is either "a b" or ["a", "b"].
  void read_merge(const Json& merge) {
    std::string left, right;
    if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      left = merge[0].get<std::string>();
      right = merge[1].get<std::string>();
    } else {
      const std::string both = merge.is_string() ? merge.get<std::string>() : "";
      if (both.starts_with("#version")) return;
      require(std::ranges::count(both, ' ') == 1, "its merge {} is not a pair", spec_.merges.size() + 1);
      left = both.substr(0, both.find(' '));
      right = both.substr(left.size() + 1);
    }
    const auto id_of = [&](const std::string& spelling) {
      const auto found = ids_.find(spelling);
      if (found == ids_.end()) fail("a merge needs the token {}, which is not in its vocab", quote(spelling));
      return found->second;
    };
    spec_.merges.push_back({id_of(left), id_of(right), id_of(left + right)});
  }

  void read_pre_tokenizer(const Json& stage) {
    bool byte_level = false;
    for_each_step(stage, "pretokenizers", [&](const std::string& type, const Json& step) {
      require(!byte_level, "it has the pre-tokenizer {} after ByteLevel", quote(type));
      if (type == "ByteLevel") {
        byte_level = true;
        require(!flag(step, "add_prefix_space", true), "its pre-tokenizer has add_prefix_space");
        if (flag(step, "use_regex", true)) spec_.patterns.push_back(kGpt2Words);
      } else if (type == "Digits") {
        spec_.patterns.emplace_back(flag(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
      } else {
        require(type == "Split", "it has the pre-tokenizer {}", quote(type));
        read_split(step);
      }
    });
    require(byte_level, "it has no ByteLevel pre-tokenizer");
    require(spec_.patterns.size() <= kMaxPatterns, "it has more than {} pre-tokenizers", kMaxPatterns);
    const bool has_words = std::ranges::find_first_of(spec_.patterns, kWordPatterns) != spec_.patterns.end();
    require(has_words || (spec_.merges.empty() && !spec_.ignore_merges), "it has no pattern that cuts text into words");
  }

  void read_split(const Json& step) {
    require(text(step, "behavior") == "Isolated", "its Split has the behavior {}", quote(text(step, "behavior")));
    require(!flag(step, "invert", false), "its Split has invert");
    const Json& pattern = field(step, "pattern");
    const bool regex = pattern.contains("Regex");
    const std::string_view expression = text(pattern, regex ? "Regex" : "String");
    const auto* known = std::ranges::find(kWordPatterns, expression);
    require(regex && known != kWordPatterns.end(), "its Split has the pattern {}", quote(expression));
    spec_.patterns.push_back(*known);
  }

  void read_added_token(const Json& token) {
    const std::string& content = text(token, "content");
    require(!content.empty() && content.size() <= kMaxAddedTokenBytes, "its added token {} is not 1 to {} bytes long",
            quote(content), kMaxAddedTokenBytes);
    for (const char* key : {"single_word", "lstrip", "rstrip"}) {
      require(!flag(token, key, false), "its added token {} has {}", quote(content), key);
    }
    // Hugging Face numbers new tokens itself, whatever the file says.
    const int32_t id = token_id(field(token, "id"));
    const auto [entry, is_new] = ids_.try_emplace(content, next_added_id_);
    require(id == entry->second && (!is_new || taken_.insert(id).second),
            "its added token {} has the id {}, which is out of sequence", quote(content), id);
    next_added_id_ = std::max(next_added_id_, id + 1);
    if (flag(token, "normalized", !flag(token, "special", false))) {
      spec_.added_normalized.push_back({spec_.nfc ? to_nfc(content) : content, id});
    } else {
      spec_.added.push_back({content, id});
    }
  }

  void read_template(const Json& step) {
    const Json& pieces = list(step, "single");
    require(!pieces.empty() && pieces.back().contains("Sequence"), "its post-processor adds tokens after the text");
    std::vector<int32_t> prefix;
    for (size_t i = 0; i + 1 < pieces.size(); ++i) {
      const std::string& name = text(field(pieces[i], "SpecialToken"), "id");
      const Json& ids = list(field(field(step, "special_tokens"), name.c_str()), "ids");
      require(ids.size() == 1, "its post-processor has no single id for {}", quote(name));
      prefix.push_back(token_id(ids[0]));
    }
    spec_.prefix.insert(spec_.prefix.begin(), prefix.begin(), prefix.end());
  }

  TokenizerSpec spec_;
  std::unordered_map<std::string_view, int32_t> ids_;  // The keys are the file's own strings.
  std::unordered_set<int32_t> taken_;
  int32_t next_added_id_ = 0;
};

}  // namespace

TokenizerSpec parse_tokenizer_json(std::string_view text, std::string_view origin) {
  const Json file = parse_json_object(text, origin);
  try {
    return SpecReader().read(file);
  } catch (const Error& error) {
    fail("{} is not byte-level BPE as GPT-2, SmolLM2, Llama 3 and Qwen2 have it: {}", origin, error.what());
  }
}

std::string byte_tokenizer_json() {
  Json vocabulary = Json::object();
  for (int byte = 0; byte < kByteTokens; ++byte) {
    std::string spelling;
    append_character(spelling, kLetterOfByte[byte]);
    vocabulary[spelling] = byte;
  }
  const Json level{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json file{
      {"version", "1.0"},      {"added_tokens", Json::array()},
      {"normalizer", nullptr}, {"pre_tokenizer", level},
      {"decoder", level},      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
  return file.dump(2) + "\n";
}

}  // namespace fsdp::data
