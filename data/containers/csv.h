// CSV and TSV, in UTF-8 with line feeds.
#pragma once

#include <string>
#include <vector>

#include "data/containers/output.h"
#include "data/containers/table_layout.h"

namespace fsdp::data {

struct TableRow {
  /// Returns how many cells hold more than white space.
  int64_t filled() const;

  int64_t number = 1;
  std::vector<std::string> cells;
};

std::string_view trim_cell(std::string_view cell, std::string_view edges = " \t\n");

/// Returns up to `most` rows that are not empty, however badly they are quoted, to judge a file by.
std::vector<TableRow> first_rows(std::string_view head, char separator, size_t most);

/// Writes row N of the table as line N: an object with a string for each named column. The lines of other rows are
/// blank. Throws, naming the row, where a cell could belong to another column or row than the one that it is in.
void table_to_json_lines(std::string_view text, const TableLayout& layout, const std::string& name,
                         const Writer& write);

}  // namespace fsdp::data
