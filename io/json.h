#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string>
#include <string_view>

#include "io/file.h"

namespace fsdp {

using Json = nlohmann::json;
/// Keeps the keys of objects in the order of the text, as Python does. Chat templates print them in that order.
using OrderedJson = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 64;

/// Parses an object. Bad syntax, a repeated key and nesting past kMaxJsonDepth are errors that start with `origin`.
Json parse_json_object(std::string_view text, std::string_view origin);

/// Parses any value by the same rules, in time that is linear in the text's length.
OrderedJson parse_ordered_json(std::string_view text, std::string_view origin);

/// Reads a file of at most `max_bytes` that holds one object.
Json read_json_object(const Path& path, int64_t max_bytes);

}  // namespace fsdp
