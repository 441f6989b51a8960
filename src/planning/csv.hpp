#pragma once

#include <string>
#include <vector>

#include "tilewright/core/index.hpp"
#include "tilewright/core/status.hpp"

namespace tilewright::ops::detail {

struct CsvRecord {
  Index line = 0;
  std::vector<std::string> cells;  ///< The cells, without the spaces around them.
};

struct CsvTable {
  std::vector<CsvRecord> titles;  ///< The records above the header.
  CsvRecord header;
  std::vector<CsvRecord> rows;  ///< Blank rows and repeats of the header are left out.

  /// The position of the column called `name` in any case, if there is one.
  std::optional<std::size_t> column(std::string_view name) const;

  /// Adds an empty column at the end, unless there is one of that name.
  void add_column(std::string_view name);

  /// Returns the table as UTF-8, separated by commas.
  std::string text() const;
};

/// Reads a table as spreadsheets save one: in UTF-8 or UTF-16, with any line ending, and with
/// commas, semicolons or tabs. The header is the first record with a cell `known_column`. An error
/// begins with its line.
Result<CsvTable> parse_csv(std::string bytes, std::string_view known_column);

}  // namespace tilewright::ops::detail
