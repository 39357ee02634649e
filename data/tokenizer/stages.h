// Reads the stages of a tokenizer.json that come before and after its model. Errors say what "it", the file, has.
#pragma once

#include <nlohmann/json.hpp>

#include "data/tokenizer/spec.h"
#include "runtime/check.h"

namespace fsdp::data::stages {

/// Returns null if the key is absent.
inline const Json& field(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

inline const Json& list(const Json& object, const char* key) {
  const Json& found = field(object, key);
  require(found.is_array() || found.is_null(), "its {} is not a list", key);
  return found;
}

inline const std::string& text(const Json& object, const char* key) {
  const Json& found = field(object, key);
  require(found.is_string(), "a part of it has no {}", key);
  return found.get_ref<const std::string&>();
}

inline bool flag(const Json& object, const char* key, bool fallback) {
  const Json& found = field(object, key);
  require(found.is_boolean() || found.is_null(), "its {} is neither true nor false", key);
  return found.is_null() ? fallback : found.get<bool>();
}

/// Calls `read(type, step)` for each step of a stage, which is null, one step, or a Sequence with a list under `key`.
template <class Read>
void for_each_step(const Json& stage, const char* key, const Read& read) {
  if (stage.is_null()) return;
  const std::string& type = text(stage, "type");
  if (type != "Sequence") return read(type, stage);
  for (const Json& step : list(stage, key)) for_each_step(step, key, read);
}

/// Sets the normalizers, the pre-tokenizers, byte_level and the decoder.
void read(const Json& file, TokenizerSpec& spec);

}  // namespace fsdp::data::stages
