#include "data/tokenizer/spec.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "data/tokenizer/stages.h"
#include "fsdp/core/format.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

using stages::field;
using stages::flag;
using stages::list;
using stages::text;

/// A byte-level file spells a printable Latin-1 byte as itself, and the others as the characters from 256 on.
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

/// Returns nothing for a spelling that no bytes have.
std::string bytes_spelled_by(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const char32_t letter = take_character(spelling);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) return {};
    bytes += static_cast<char>(kByteOfLetter[letter]);
  }
  return bytes;
}

int32_t token_id(const Json& id) {
  require(id.is_number_unsigned() && id.get<uint64_t>() < kMaxVocabulary, "it has an id that is not from 0 to {}",
          kMaxVocabulary - 1);
  return id.get<int32_t>();
}

class SpecReader {
 public:
  TokenizerSpec read(const Json& file) {
    stages::read(file, spec_);
    read_model(field(file, "model"));
    for (const Json& token : list(file, "added_tokens")) read_added_token(token);
    stages::for_each_step(field(file, "post_processor"), "processors", [&](const std::string& type, const Json& step) {
      require(type == "ByteLevel" || type == "TemplateProcessing", "it has the post-processor {}", quote(type));
      if (type == "TemplateProcessing") read_template(step);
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
    spec_.ignore_merges = flag(model, "ignore_merges", false);

    const Json& vocabulary = field(model, "vocab");
    require(vocabulary.is_object() && !vocabulary.empty(), "its model has no vocab");
    spec_.vocabulary.reserve(vocabulary.size());
    for (const auto& [spelling, number] : vocabulary.get_ref<const Json::object_t&>()) {
      const int32_t id = token_id(number);
      require(taken_.insert(id).second, "two of its tokens have the id {}", id);
      ids_.emplace(spelling, id);
      spec_.vocabulary.push_back({spelling, spec_.byte_level ? bytes_spelled_by(spelling) : spelling, id});
    }
    next_added_id_ = static_cast<int32_t>(ids_.size());
    read_stand_ins(model);
    for (const Json& merge : list(model, "merges")) read_merge(merge);
  }

  /// Reads what stands in for a byte or a character that has no token.
  void read_stand_ins(const Json& model) {
    const bool has_unknown = !field(model, "unk_token").is_null(), falls_back = flag(model, "byte_fallback", false);
    if (spec_.byte_level) {
      const auto is_byte = [](const Token& token) { return token.bytes.size() == 1; };
      require(std::ranges::count_if(spec_.vocabulary, is_byte) == kByteTokens || (!has_unknown && !falls_back),
              "its model has {} in place of some bytes", has_unknown ? "an unk_token" : "byte_fallback");
      return;
    }
    spec_.byte_fallback = falls_back;
    spec_.fuse_unknown = flag(model, "fuse_unk", false);
    if (!has_unknown) return;
    const auto found = ids_.find(text(model, "unk_token"));
    require(found != ids_.end() && !found->first.empty(), "its unk_token {} is not in its vocab",
            quote(text(model, "unk_token")));
    spec_.unknown = found->second;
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

  void read_added_token(const Json& entry) {
    AddedToken token = parse_added_token(entry);
    // Hugging Face numbers new tokens itself, whatever the file says.
    token.id = token_id(field(entry, "id"));
    const auto [known, is_new] = ids_.try_emplace(text(entry, "content"), next_added_id_);
    require(token.id == known->second && (!is_new || taken_.insert(token.id).second),
            "its added token {} has the id {}, which is out of sequence", quote(token.content), token.id);
    next_added_id_ = std::max(next_added_id_, token.id + 1);
    spec_.added.push_back(std::move(token));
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
    TokenizerSpec spec = SpecReader().read(file);
    spec.key = derive_key(0, text);
    return spec;
  } catch (const Error& error) {
    fail("{} is not a supported BPE tokenizer: {}", origin, error.what());
  }
}

AddedToken parse_added_token(const Json& entry) {
  const std::string& content = text(entry, "content");
  require(!content.empty() && content.size() <= kMaxAddedTokenBytes, "its added token {} is not 1 to {} bytes long",
          quote(content), kMaxAddedTokenBytes);
  const bool special = flag(entry, "special", false);
  return {.content = content,
          .special = special,
          .normalized = flag(entry, "normalized", !special),
          .lstrip = flag(entry, "lstrip", false),
          .rstrip = flag(entry, "rstrip", false),
          .single_word = flag(entry, "single_word", false)};
}

std::optional<unsigned char> fallback_byte(std::string_view spelling) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return {};
  const size_t high = kDigits.find(spelling[3]), low = kDigits.find(spelling[4]);
  if (high == std::string_view::npos || low == std::string_view::npos) return {};
  return 16 * high + low;
}

bool maps_bytes_to_themselves(const TokenizerSpec& spec) {
  const auto is_itself = [](const Token& token) {
    return token.bytes.size() == 1 && static_cast<unsigned char>(token.bytes[0]) == token.id;
  };
  return spec.normalizers.empty() && spec.added.empty() && spec.merges.empty() && spec.prefix.empty() &&
         spec.pre_tokenizers.empty() && spec.vocabulary.size() == kByteTokens &&
         std::ranges::all_of(spec.vocabulary, is_itself);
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
