// JSON in which a record is not a line: an array, objects printed over several lines, or an array under a single key.
#pragma once

#include <string>

#include "data/containers/output.h"

namespace fsdp::data {

/// Returns true if the start of a file, which begins with a bracket or a brace, is not that of JSON Lines.
bool is_json_document(std::string_view head);

/// Writes record N of the document as line N. A list of messages is one record, and any other list holds records.
void json_to_json_lines(std::string_view text, const std::string& name, const Writer& write);

}  // namespace fsdp::data
