#include "data/tokenizer/settings.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_map>

#include "runtime/check.h"
#include "runtime/hash.h"

namespace fsdp::data {
namespace {

constexpr const char* kTokensById = "added_tokens_decoder";

/// A token is a string, or an object with that as its content. Anything else has no spelling.
std::string spelling_of(const Json& token) {
  const Json& content = token.contains("content") ? token["content"] : token;
  return content.is_string() ? content.get<std::string>() : "";
}

/// Settings that list their tokens by id have replaced the two older files. Otherwise those files have the last word.
std::array<const Json*, 2> by_precedence(const Json& settings, const Json& special) {
  if (settings.contains(kTokensById)) return {&settings, &special};
  return {&special, &settings};
}

/// Returns the name of the class that AutoTokenizer takes, without "Fast". It is empty for the one that follows
/// tokenizer.json, which Mistral's and Phi's models get whatever their settings say.
std::string tokenizer_class(const Json& settings, const models::Config& config) {
  const std::string model_type = config.text("model_type", "");
  if (model_type.starts_with("mistral") || model_type.starts_with("ministral") || model_type == "phi3") return "";
  const Json named = settings.value("tokenizer_class", Json());
  const std::string name =
      named.is_string() ? named.get<std::string>()
                        : config.text("tokenizer_class", model_type.starts_with("gemma") ? "GemmaTokenizer" : "");
  return name.substr(0, name.rfind("Fast"));
}

/// These two classes take only the vocabulary, the merges and the post-processor from tokenizer.json.
void rebuild_as_class(TokenizerSpec& spec, bool is_llama, const Json& settings) {
  const std::string mark(kSpaceMark);
  spec.normalizers.clear();
  spec.pre_tokenizers.clear();
  spec.ignore_merges = false;
  spec.byte_fallback = spec.fuse_unknown = true;
  spec.decoder = {.space_mark = mark, .byte_fallback = true};
  if (!is_llama) {
    spec.normalizers.emplace_back(Replace{Pattern::literal(" "), mark});
    return;
  }
  using Prepends = Metaspace::Prepends;
  const bool prepends = settings.value("add_prefix_space", Json()) != false;
  const bool is_legacy = settings.value("legacy", Json()) == true;
  spec.pre_tokenizers.emplace_back(Metaspace{mark, !prepends   ? Prepends::kNever
                                                   : is_legacy ? Prepends::kAlways
                                                               : Prepends::kFirst});
  spec.unknown = kNoToken;
  if (prepends) spec.decoder.strips = DecoderSpec::Strips::kFirstSpace;
  spec.key = derive_key(spec.key, (prepends ? 2U : 0U) + (is_legacy ? 1U : 0U));
}

}  // namespace

std::map<std::string, std::string> named_tokens(const Json& settings, const Json& special) {
  std::map<std::string, std::string> tokens;
  for (const Json* file : by_precedence(settings, special)) {
    for (const auto& [key, value] : file->get_ref<const Json::object_t&>()) {
      const bool spelled = value.is_string() || !spelling_of(value).empty();
      if (key.ends_with("_token") && spelled) tokens.emplace(key, spelling_of(value));
    }
  }
  return tokens;
}

Json declared_tokens(const Json& settings, const Json& special, const Json& added) {
  Json tokens = Json::array();
  const auto declare = [&](const Json& token) {
    const std::string spelling = spelling_of(token);
    if (!spelling.empty()) tokens.push_back(token.is_object() ? token : Json{{"content", spelling}, {"special", true}});
  };

  std::map<int64_t, Json> by_id;
  if (const auto listed = settings.find(kTokensById); listed == settings.end()) {
    for (const auto& [spelling, id] : added.get_ref<const Json::object_t&>()) {
      if (id.is_number_integer()) by_id[id.get<int64_t>()] = {{"content", spelling}};
    }
  } else if (listed->is_object()) {
    for (const auto& [number, token] : listed->get_ref<const Json::object_t&>()) {
      int64_t id = 0;
      std::from_chars(number.data(), number.data() + number.size(), id);
      by_id[id] = token;
      if (token.is_object()) by_id[id]["id"] = id;
    }
  }
  for (const auto& [id, token] : by_id) declare(token);

  std::map<std::string, std::string> named = named_tokens(settings, special);
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (const auto token = named.extract(name)) declare(token.mapped());
  }
  for (const auto& [name, spelling] : named) declare(spelling);
  for (const Json* file : by_precedence(settings, special)) {
    for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
      for (const Json& token : file->value(key, Json())) declare(token);
    }
  }
  return tokens;
}

/// The classes of byte-level tokenizers rebuild them too, but as the files of their own families have them. A file
/// that differs belongs to another family, which was trained with it as it is.
void apply_settings(TokenizerSpec& spec, const Json& settings, const models::Config& config, std::string_view origin) {
  const auto refuse_unless = [&](bool file_agrees, const char* key) {
    require(file_agrees || settings.value(key, Json()) != true, "{} sets {}, which is not supported", origin, key);
  };
  const auto has_step = [&](const PreTokenizer& step) { return std::ranges::count(spec.pre_tokenizers, step) > 0; };
  refuse_unless(false, "split_special_tokens");
  if (spec.byte_level) {
    refuse_unless(has_step(Metaspace{" "}), "add_prefix_space");
    refuse_unless(has_step(Splitter{Pattern(kTekkenWords)}), "fix_mistral_regex");
  } else if (const std::string name = tokenizer_class(settings, config);
             name == "LlamaTokenizer" || name == "GemmaTokenizer") {
    spec.key = derive_key(spec.key, name);
    rebuild_as_class(spec, name == "LlamaTokenizer", settings);
  }
}

void add_declared_tokens(TokenizerSpec& spec, const Json& declared, std::string_view origin) try {
  std::unordered_map<std::string_view, int32_t> ids;
  std::unordered_map<std::string, size_t> places;
  int32_t next_id = 0;
  for (const Token& token : spec.vocabulary) next_id = std::max(next_id, (ids[token.spelling] = token.id) + 1);
  for (size_t i = 0; i < spec.added.size(); ++i) {
    places[spec.added[i].content] = i;
    next_id = std::max(next_id, spec.added[i].id + 1);
  }
  for (const Json& entry : declared) {
    AddedToken token = parse_added_token(entry);
    const auto [place, is_new] = places.try_emplace(token.content, spec.added.size());
    if (is_new) {
      require(next_id < kMaxVocabulary, "it has more than {} tokens", kMaxVocabulary);
      token.id = ids.contains(token.content) ? ids[token.content] : next_id++;
      spec.added.push_back(token);
    } else {
      AddedToken& known = spec.added[place->second];
      token.id = known.id;
      token.special = known.special = known.special || token.special;
      if (!entry.contains("id") || token == known) continue;
      known = token;
    }
    spec.key = derive_key(spec.key, entry.dump());
  }
} catch (const Error& error) {
  fail("{}, with the tokens declared beside it, is not supported: {}", origin, error.what());
}

}  // namespace fsdp::data
