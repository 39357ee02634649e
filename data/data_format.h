// Tells what a data file holds from its contents. Its name decides only where they cannot.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "io/file.h"

namespace fsdp::data {

enum class DataFormat : uint8_t { kText, kJsonLines, kUInt16, kUInt32, kInt64 };

/// The names that --format takes.
inline constexpr std::array<std::pair<std::string_view, DataFormat>, 5> kDataFormats{{{"text", DataFormat::kText},
                                                                                      {"jsonl", DataFormat::kJsonLines},
                                                                                      {"uint16", DataFormat::kUInt16},
                                                                                      {"uint32", DataFormat::kUInt32},
                                                                                      {"int64", DataFormat::kInt64}}};

/// Returns true if the file has llm.c's header, or is named *.bin and is not text.
bool holds_tokens(std::string_view bytes, const Path& path);

/// Returns kText or kJsonLines for a file's decoded text. Throws for a table or a JSON array, whose punctuation a model
/// must not be trained on by mistake.
DataFormat recognise_text(std::string_view text, const Path& path);

}  // namespace fsdp::data
