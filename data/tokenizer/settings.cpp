#include "data/tokenizer/settings.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>

#include "runtime/check.h"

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

bool takes_neighbours_into_account(const Json& token) {
  return std::ranges::any_of(std::array{"lstrip", "rstrip", "single_word"},
                             [&](const char* key) { return token.value(key, Json()) == true; });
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

void refuse_other_tokenizing(const Json& settings, std::string_view origin) {
  for (const char* key : {"split_special_tokens", "add_prefix_space"}) {
    require(settings.value(key, Json()) != true, "{} sets {}, which is not supported", origin, key);
  }
}

std::unique_ptr<const Tokenizer> make_tokenizer(std::string_view json, const Json& declared, std::string_view origin) {
  auto plain = std::make_unique<const Tokenizer>(json, origin);
  // A token whose flags are not supported counts as missing, so that reading the amended file refuses it by name.
  const auto is_missing = [&](const Json& token) {
    return !plain->find_added(spelling_of(token)) || takes_neighbours_into_account(token);
  };
  if (plain->is_bytes() || std::none_of(declared.begin(), declared.end(), is_missing)) return plain;

  Json file = parse_json_object(json, origin);
  const Json& vocabulary = file.at("model").at("vocab");
  std::map<std::string, int32_t> new_ids;
  for (Json token : declared) {
    const std::string spelling = spelling_of(token);
    if (!is_missing(token) || new_ids.contains(spelling)) continue;
    if (const std::optional<int32_t> id = plain->find_added(spelling)) {
      token["id"] = *id;
    } else if (vocabulary.contains(spelling)) {
      token["id"] = vocabulary[spelling];
    } else {
      const auto next = static_cast<int32_t>(plain->size() + std::ssize(new_ids));
      token["id"] = new_ids[spelling] = next;
    }
    file["added_tokens"].push_back(std::move(token));
  }
  return std::make_unique<const Tokenizer>(file.dump(), fmt::format("{}, with the tokens declared beside it,", origin));
}

}  // namespace fsdp::data
