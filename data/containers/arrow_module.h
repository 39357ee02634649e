// Parquet and Arrow are read by Apache Arrow, which few machines have. So only libfsdp_arrow.so links it, and that is
// loaded when such a file is first converted.
#pragma once

#include <string>

#include "data/containers/output.h"
#include "fsdp/core/data_format.h"

namespace fsdp::data {

/// Writes row N of a Parquet or Arrow file as line N: an object with a key for each column.
void arrow_to_json_lines(std::string_view bytes, Format format, const std::string& name, const Writer& write);

}  // namespace fsdp::data

/// The module's one function. It throws std::exception if the file is bad, and passes on what `write` throws.
extern "C" void fsdp_arrow_to_json_lines(std::string_view bytes, fsdp::data::Format format,
                                         const fsdp::data::Writer& write);
