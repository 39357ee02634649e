// Finds the separator and the header of a CSV or TSV file from its first rows.
#pragma once

#include <optional>
#include <string_view>

#include "fsdp/core/data_format.h"

namespace fsdp::data {

struct TableLayout {
  /// `usual` is the separator unless another fits better, or unless `fixed`. The user's `columns` mark a header, as
  /// the usual names do.
  static TableLayout find(std::string_view head, char usual, bool fixed, const Columns& columns);

  char separator = ',';
  int64_t header_row = 1;  // Rows count from 1, empty ones too, as in a spreadsheet.
  bool padded = false;     // A space follows each separator, and is no part of a cell.
};

/// Returns true if a file whose name says nothing starts as a table does.
bool looks_like_table(std::string_view head, const Columns& columns);

}  // namespace fsdp::data
