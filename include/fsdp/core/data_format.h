#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace fsdp::data {

/// How a data file is read: as text, as tokens of a given width or in NumPy's format, or as a container of records.
enum class Format : uint8_t {
  kText,
  kJsonLines,
  kUInt16,
  kUInt32,
  kInt64,
  kJson,
  kCsv,
  kTsv,
  kParquet,
  kArrow,
  kNumpy
};

/// The names that --format takes.
inline constexpr std::array<std::pair<std::string_view, Format>, 11> kFormats{{{"text", Format::kText},
                                                                               {"jsonl", Format::kJsonLines},
                                                                               {"json", Format::kJson},
                                                                               {"csv", Format::kCsv},
                                                                               {"tsv", Format::kTsv},
                                                                               {"parquet", Format::kParquet},
                                                                               {"arrow", Format::kArrow},
                                                                               {"npy", Format::kNumpy},
                                                                               {"uint16", Format::kUInt16},
                                                                               {"uint32", Format::kUInt32},
                                                                               {"int64", Format::kInt64}}};

/// Says which of the data's own columns stands for each of the usual ones: {{"prompt", "question"}}.
using Columns = std::map<std::string, std::string>;

}  // namespace fsdp::data
