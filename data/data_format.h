// Tells what a data file holds from its contents. Its name decides only where they cannot.
#pragma once

#include <string_view>

#include "fsdp/core/data_format.h"
#include "io/file.h"

namespace fsdp::data {

/// Returns true if the file has llm.c's header, or is named *.bin and is not text.
bool holds_tokens(std::string_view bytes, const Path& path);

/// Returns kText or kJsonLines for a file's decoded text. Throws for a table or a JSON array, whose punctuation a model
/// must not be trained on by mistake.
Format recognise_text(std::string_view text, const Path& path);

}  // namespace fsdp::data
