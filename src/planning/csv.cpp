#include "csv.hpp"

#include <iconv.h>

#include <bit>

#include "tilewright/core/named.hpp"

namespace tilewright::ops::detail {
namespace {

constexpr std::size_t most_columns = 256;
constexpr std::size_t most_records = 50000;

Result<std::string> as_utf8(std::string bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.substr(3);
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return bytes;

  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  if (iconv_t converter = iconv_open("UTF-8", "UTF-16"); std::bit_cast<Index>(converter) != -1) {
    iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
  }
  text.resize(text.size() - room);
  if (unread == 0) return text;
  return invalid_value("line ", std::count(text.begin(), text.end(), '\n') + 1,
                       ": it cannot be read as UTF-16; save the file as UTF-8");
}

std::string trimmed(const std::string& cell) {
  const std::size_t first = cell.find_first_not_of(" \t");
  if (first == std::string::npos) return {};
  return cell.substr(first, cell.find_last_not_of(" \t") + 1 - first);
}

/// Splits CSV text into records, and counts its lines.
class Reader {
 public:
  Reader(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  bool done() const { return rest_.empty(); }

  Result<CsvRecord> record() {
    CsvRecord record{line_, {}};
    do {
      std::string cell;
      while (take(' ')) {
      }
      if (take('"') && !read_quoted(cell)) {
        return invalid_value("line ", record.line, ": a quotation mark is never closed");
      }
      const std::size_t plain =
          std::min(rest_.find_first_of(std::string{separator_, '\r', '\n'}), rest_.size());
      cell = trimmed(cell.append(rest_.substr(0, plain)));
      rest_.remove_prefix(plain);
      if (record.cells.size() < most_columns) {
        record.cells.push_back(std::move(cell));
      } else if (!cell.empty()) {
        return invalid_value("line ", record.line, ": there must be at most ", most_columns,
                             " columns");
      }
    } while (take(separator_));
    take_line_end();
    return record;
  }

 private:
  bool take(char expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  bool take_line_end() {
    const bool carriage_return = take('\r');
    const bool ends = take('\n') || carriage_return;
    line_ += ends ? 1 : 0;
    return ends;
  }

  bool read_quoted(std::string& cell) {
    while (!done()) {
      if (take('"')) {
        if (!take('"')) return true;
        cell += '"';
      } else if (take_line_end()) {
        cell += '\n';
      } else {
        cell += rest_.front();
        rest_.remove_prefix(1);
      }
    }
    return false;
  }

  std::string_view rest_;
  char separator_;
  Index line_ = 1;
};

/// Reads the records into `table`. Its header stays empty if no record has `known_column`.
Status read_table(Reader reader, std::string_view known_column, CsvTable& table) {
  while (!reader.done()) {
    Result<CsvRecord> record = reader.record();
    TILEWRIGHT_TRY(record.status());
    const auto& cells = record->cells;
    if (std::all_of(cells.begin(), cells.end(), [](const auto& cell) { return cell.empty(); }) ||
        cells.front().starts_with("sep=") || cells == table.header.cells) {
      continue;
    }
    if (table.titles.size() + table.rows.size() == most_records)
      return invalid_value("line ", record->line, ": there must be at most ", most_records,
                           " rows");
    if (!table.header.cells.empty()) {
      table.rows.push_back(std::move(*record));
      continue;
    }
    table.header = std::move(*record);
    if (!table.column(known_column)) table.titles.push_back(std::exchange(table.header, {}));
  }
  return {};
}

void append_record(std::string& text, const CsvRecord& record) {
  for (const std::string& cell : record.cells) {
    const bool quoted = cell.find_first_of(",\"\n") != std::string::npos;
    text.append(&cell == record.cells.data() ? "" : ",").append(quoted ? "\"" : "");
    for (const char letter : cell) text.append(letter == '"' ? 2 : 1, letter);
    text.append(quoted ? "\"" : "");
  }
  text += '\n';
}

}  // namespace

std::optional<std::size_t> CsvTable::column(std::string_view name) const {
  for (std::size_t i = 0; i < header.cells.size(); ++i) {
    if (tilewright::detail::same_name(header.cells[i], name)) return i;
  }
  return std::nullopt;
}

void CsvTable::add_column(std::string_view name) {
  if (column(name)) return;
  header.cells.emplace_back(name);
  for (CsvRecord& row : rows) row.cells.resize(header.cells.size());
}

std::string CsvTable::text() const {
  std::string text;
  for (const CsvRecord& title : titles) append_record(text, title);
  append_record(text, header);
  for (const CsvRecord& row : rows) append_record(text, row);
  return text;
}

Result<CsvTable> parse_csv(std::string bytes, std::string_view known_column) {
  const Result<std::string> text = as_utf8(std::move(bytes));
  TILEWRIGHT_TRY(text.status());
  for (const char separator : {',', ';', '\t'}) {
    CsvTable table;
    const Status status = read_table({*text, separator}, known_column, table);
    if (table.header.cells.empty()) continue;
    TILEWRIGHT_TRY(status);
    return table;
  }
  return invalid_value("line 1: there is no header with a column '", known_column, "'");
}

}  // namespace tilewright::ops::detail
