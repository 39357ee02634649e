// Tells what a data file holds from its contents. Its name decides only where they cannot.
#pragma once

#include <optional>
#include <string_view>

#include "fsdp/core/data_format.h"
#include "io/file.h"

namespace fsdp::data {

/// Returns the word that --format has for it.
std::string_view name_of(Format format);

/// Returns kParquet, kArrow or kNumpy if the file starts as those do.
std::optional<Format> recognise_signature(std::string_view head);

/// Returns true if the file has llm.c's header, or is named *.bin and is not text.
bool holds_tokens(std::string_view head, const Path& path);

/// Returns kText, kJsonLines, kJson, kCsv or kTsv for the start of a file's decoded text.
Format recognise_text(std::string_view head, const Path& path, const Columns& columns = {});

}  // namespace fsdp::data
