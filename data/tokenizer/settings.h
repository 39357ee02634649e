// What transformers adds to a tokenizer.json from the files beside it: `settings` is tokenizer_config.json, `special`
// is special_tokens_map.json and `added` is added_tokens.json. A file that is absent is an empty object.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "data/tokenizer/tokenizer.h"
#include "io/json.h"

namespace fsdp::data {

/// Returns the spellings of eos_token and the like, by those names.
std::map<std::string, std::string> named_tokens(const Json& settings, const Json& special);

/// Returns the tokens that transformers makes sure of, in the order in which it adds them. Each has the form of an
/// entry of a tokenizer.json's added_tokens, without the id.
Json declared_tokens(const Json& settings, const Json& special, const Json& added);

/// Throws if a setting would make transformers cut text otherwise than tokenizer.json says.
void refuse_other_tokenizing(const Json& settings, std::string_view origin);

/// Returns the tokenizer of a tokenizer.json, with those of the `declared` tokens added that the file lacks.
std::unique_ptr<const Tokenizer> make_tokenizer(std::string_view json, const Json& declared, std::string_view origin);

}  // namespace fsdp::data
