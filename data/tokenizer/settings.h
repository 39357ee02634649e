// What transformers adds to a tokenizer.json from the files beside it: `settings` is tokenizer_config.json, `special`
// is special_tokens_map.json and `added` is added_tokens.json. A file that is absent is an empty object.
#pragma once

#include <map>
#include <string>

#include "data/tokenizer/spec.h"
#include "fsdp/models/config.h"
#include "io/json.h"

namespace fsdp::data {

/// Returns the spellings of eos_token and the like, by those names.
std::map<std::string, std::string> named_tokens(const Json& settings, const Json& special);

/// Returns the tokens that transformers makes sure of, in the order in which it adds them. Each has the form of an
/// entry of a tokenizer.json's added_tokens. Only those that the settings list by id have an id.
Json declared_tokens(const Json& settings, const Json& special, const Json& added);

/// Changes the spec as the settings make AutoTokenizer do for a model with this config, and throws if that is not
/// supported. `origin` names the settings.
void apply_settings(TokenizerSpec& spec, const Json& settings, const models::Config& config, std::string_view origin);

/// Adds those of the `declared` tokens that the spec lacks. Those that the settings list by id also change its own.
void add_declared_tokens(TokenizerSpec& spec, const Json& declared, std::string_view origin);

}  // namespace fsdp::data
