// The tuning file. Users keep these, so every version of the format must go on loading.

#include <charconv>
#include <cmath>

#include "csv.hpp"
#include "files.hpp"
#include "planning.hpp"
#include "tilewright/ops/tuning.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/runtime/cpu_name.hpp"

namespace tilewright::ops {
namespace {

namespace fs = std::filesystem;
using detail::CsvRecord;
using detail::CsvTable;
using tilewright::detail::catching_allocation;

/// Version 2 has quantised formats in dtype_b, the modes, and rows for tile programs. A row that
/// needs none of those is written as version 1, which earlier releases read.
constexpr Index format_version = 2;

/// A file gets each of these columns with the first row that needs it.
constexpr std::array<std::string_view, 4> later_columns{"batch_invariant", "fast_math", "operator",
                                                        "batches"};
constexpr Index most_bytes = Index{8} << 20;
constexpr std::size_t most_cell_bytes = 256;  // The limit applies only to columns that are read.

template <class T, std::size_t Size>
using Names = std::array<std::pair<std::string_view, T>, Size>;

constexpr Names<block::Storage, 3> layouts{{{"row", block::Storage::rows},
                                            {"col", block::Storage::columns},
                                            {"packed", block::Storage::panels}}};
constexpr Names<DType, 3> dtypes{{{"f32", DType::f32}, {"f16", DType::f16}, {"bf16", DType::bf16}}};
constexpr Names<bool, 2> switches{{{"off", false}, {"on", true}}};
constexpr Names<Bands, 2> directions{{{"rows", Bands::rows}, {"columns", Bands::columns}}};

template <class T, std::size_t Size>
Result<T> value_named(const Names<T, Size>& names, std::string_view name, std::string_view source) {
  std::string known;
  for (const auto& [own, value] : names) {
    if (own == name) return value;
    known.append(known.empty() ? "" : ", ").append(own);
  }
  return invalid_value(source, " is '", name, "'; it must be one of ", known);
}

template <class T, std::size_t Size>
std::string name_in(const Names<T, Size>& names, T value) {
  for (const auto& [name, own] : names) {
    if (own == value) return std::string(name);
  }
  return {};
}

using Cells = std::vector<std::pair<std::string_view, std::string>>;

/// Returns a row's cells by column, in a new file's order. The times are written but never read.
Cells cells_of(const Tuned& tuned) {
  using std::to_string;
  const auto& [isa, threads, kind, choice, source, batch_invariant, fast_math, program] = tuned.row;
  const bool is_product = !program;
  const bool is_version_1 = is_product && kind.format.empty() && !batch_invariant && !fast_math;
  const GemmShape shape = is_product ? kind.shape : program->shape;
  const GemmShape block = choice.block.value_or(GemmShape{});
  const RuntimeSwizzle swizzle = choice.swizzle.value_or(RuntimeSwizzle{});
  const auto of_product = [&](const std::string& cell) { return is_product ? cell : ""; };
  const auto unless_open = [](Index size) { return size > 0 ? to_string(size) : ""; };
  Cells cells{{"version", to_string(is_version_1 ? 1 : format_version)},
              {"cpu", cpu_name()},
              {"isa", std::string(name_of(isa))},
              {"threads", to_string(threads)},
              {"m", to_string(shape.m)},
              {"n", to_string(shape.n)},
              {"k", to_string(shape.k)},
              {"dtype_a", is_product ? name_in(dtypes, kind.a) : program->a},
              {"dtype_b", !is_product           ? program->b
                          : kind.format.empty() ? name_in(dtypes, kind.b)
                                                : kind.format},
              {"layout_b", of_product(name_in(layouts, kind.b_storage))},
              {"pipeline", of_product(std::string(choice.pipeline))},
              {"stages", choice.stages ? to_string(*choice.stages) : ""},
              {"schedule", std::string(choice.schedule)},
              {"workers", unless_open(choice.workers.value_or(is_product ? threads : 0))},
              {"tile_m", unless_open(block.m)},
              {"tile_n", unless_open(block.n)},
              {"tile_k", unless_open(block.k)},
              {"swizzle_height", of_product(to_string(swizzle.height))},
              {"swizzle_bands", of_product(name_in(directions, swizzle.direction))},
              {"nanoseconds", to_string(std::llround(tuned.seconds * 1e9))},
              {"untuned_nanoseconds", to_string(std::llround(tuned.untuned_seconds * 1e9))}};
  if (is_version_1) return cells;
  cells.emplace_back("batch_invariant", name_in(switches, batch_invariant));
  cells.emplace_back("fast_math", name_in(switches, fast_math));
  if (is_product) return cells;
  cells.emplace_back("operator", program->name);
  cells.emplace_back("batches", to_string(program->batches));
  return cells;
}

/// A spreadsheet may show 4096 as 4096.0, 4096,00, 4,096, 4.096, 4 096 or 4.096E+03. Three digits
/// after a mark are a group of thousands: as decimals they would not be whole. If they are 000, it
/// could be either, and is refused.
std::optional<Index> whole_number(std::string text) {
  const auto is_digits = [](std::string_view part) {
    return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
  };
  if (text.find_first_of("eE") != std::string::npos) {
    std::replace(text.begin(), text.end(), ',', '.');
    double value = 0;
    const char* const end = text.data() + text.size();
    const bool read = std::from_chars(text.data(), end, value).ptr == end;
    if (!read || value != std::floor(value) || std::abs(value) > 0x1p52) return std::nullopt;
    return static_cast<Index>(value);
  }
  const std::size_t mark = text.find_last_not_of('0');
  if (mark != std::string::npos && (text[mark] == '.' || text[mark] == ',')) {
    if (text.size() - mark == 4) return std::nullopt;
    text.resize(mark);
  }
  for (const std::string_view gap : {",", ".", " ", "'", "\xE2\x80\xAF"}) {
    for (std::size_t group = 3 + gap.size();
         text.size() > group && text.compare(text.size() - group, gap.size(), gap) == 0;
         group += 3) {
      text.erase(text.size() - group, gap.size());
    }
  }
  if (!is_digits(text) || text.size() > 15) return std::nullopt;
  return std::stoll(text);
}

/// Reads one record's cells by column. It keeps the first fault, and gives defaults after it.
class RowReader {
 public:
  RowReader(const CsvTable& table, const CsvRecord& record) : table_(table), record_(record) {}

  const Status& status() const { return status_; }

  std::string text(std::string_view column, bool may_be_empty = false) {
    const std::size_t position = table_.column(column).value_or(record_.cells.size());
    std::string cell = position < record_.cells.size() ? record_.cells[position] : "";
    // A pasted name may have no-break spaces, and would otherwise be taken for another CPU's.
    for (std::size_t at = 0; (at = cell.find("\xC2\xA0", at)) != std::string::npos;)
      cell.replace(at, 2, " ");
    if (cell.empty() && !may_be_empty) fail(invalid_value(column, " is missing"));
    if (cell.size() <= most_cell_bytes) return cell;
    fail(invalid_value(column, " has ", cell.size(), " bytes; it must have at most ",
                       most_cell_bytes));
    return {};
  }

  Index number(std::string_view column, Index most = Index{1} << 40) {
    const std::optional<Index> value = whole_number(text(column));
    if (value && *value >= 1 && *value <= most) return *value;
    fail(invalid_value(column, " is '", text(column), "'; it must be a whole number from 1 to ",
                       most, ", best written with digits alone"));
    return 1;
  }

  /// Reads a number that may be left out. An empty cell gives 0.
  Index optional_number(std::string_view column, Index most = Index{1} << 40) {
    return text(column, true).empty() ? 0 : number(column, most);
  }

  template <class T, std::size_t Size>
  T named(std::string_view column, const Names<T, Size>& names) {
    return checked(value_named(names, text(column), column));
  }

  /// Reads a part's name, and returns the library's own copy of it, which never dangles.
  template <class Part, std::size_t Size>
  std::string_view part(std::string_view column, const std::array<Part, Size>& parts) {
    const int number = checked(tilewright::detail::find_named<Part>(parts, text(column), column));
    return number < 0 ? "auto" : parts[static_cast<std::size_t>(number)].name();
  }

  template <class T>
  T checked(const Result<T>& result) {
    if (!result.ok()) fail(result.status());
    return result.ok() ? *result : T{};
  }

 private:
  void fail(const Status& status) {
    if (status_.ok()) status_ = status;
  }

  const CsvTable& table_;
  const CsvRecord& record_;
  Status status_;
};

struct StoredRow {
  std::string cpu;
  Tuning::Row row;
};

void read_product(RowReader& cells, Index version, Tuning::Row& row) {
  const bool quantized = version > 1 && !value_named(dtypes, cells.text("dtype_b"), "").ok();
  row.kind = {{cells.number("m"), cells.number("n"), cells.number("k")},
              cells.named("dtype_a", dtypes),
              quantized ? DType::f32 : cells.named("dtype_b", dtypes),
              cells.named("layout_b", layouts),
              quantized ? cells.text("dtype_b") : ""};
  row.choice = {
      cells.part("pipeline", pipeline::Auto::pipelines),
      cells.part("schedule", schedule::Auto::schedules),
      GemmShape{cells.number("tile_m"), cells.number("tile_n"), cells.number("tile_k")},
      RuntimeSwizzle{cells.number("swizzle_height"), cells.named("swizzle_bands", directions)},
      cells.number("workers", max_threads)};
  if (const Index stages = cells.optional_number("stages"); stages > 0) row.choice.stages = stages;
}

void read_program(RowReader& cells, Tuning::Row& row) {
  row.program = {cells.text("operator"),
                 {cells.number("m"), cells.number("n"), cells.number("k")},
                 cells.number("batches"),
                 cells.text("dtype_a", true),
                 cells.text("dtype_b", true)};
  row.choice.schedule = cells.part("schedule", schedule::Auto::schedules);
  row.choice.block = {cells.optional_number("tile_m"), cells.optional_number("tile_n"),
                      cells.optional_number("tile_k")};
  if (const Index workers = cells.optional_number("workers", max_threads); workers > 0)
    row.choice.workers = workers;
}

Result<StoredRow> read_row(const CsvTable& table, const CsvRecord& record) {
  const std::size_t columns = table.header.cells.size();
  if (std::any_of(record.cells.begin() + std::min(std::ssize(record.cells), Index(columns)),
                  record.cells.end(), [](const std::string& cell) { return !cell.empty(); })) {
    return invalid_value("it has ", record.cells.size(), " cells; the header has ", columns);
  }
  RowReader cells(table, record);
  const Index version = cells.number("version");
  if (version > format_version) {
    return invalid_value("version is ", version, "; this release reads up to ", format_version);
  }
  StoredRow stored{cells.text("cpu"),
                   {cells.checked(parse_isa(cells.text("isa"))),
                    static_cast<int>(cells.number("threads", max_threads)),
                    {},
                    {},
                    {}}};
  Tuning::Row& row = stored.row;
  version > 1 && !cells.text("operator", true).empty() ? read_program(cells, row)
                                                       : read_product(cells, version, row);
  row.batch_invariant = version > 1 && cells.named("batch_invariant", switches);
  row.fast_math = version > 1 && cells.named("fast_math", switches);
  TILEWRIGHT_TRY(cells.status());
  if (row.program) {
    TILEWRIGHT_TRY(row.program->view().check());
  } else if (stored.cpu == cpu_name()) {
    const Context modes{
        .isa = row.isa, .batch_invariant = row.batch_invariant, .fast_math = row.fast_math};
    TILEWRIGHT_TRY(detail::choice_for(row.kind, {modes, row.choice}).status());
  }
  return stored;
}

/// Parses each of the table's rows.
Result<std::vector<StoredRow>> read_rows(const CsvTable& table, const fs::path& path) {
  const auto source = [&](const CsvRecord& record) {
    return path.string() + ", line " + std::to_string(record.line);
  };
  for (const auto& [column, cell] : cells_of({})) {
    if (!table.column(column) && !column.ends_with("nanoseconds")) {
      return invalid_value(source(table.header), ": there is no column '", column, "'");
    }
  }
  std::vector<StoredRow> rows;
  for (const CsvRecord& record : table.rows) {
    Result<StoredRow> stored = read_row(table, record);
    if (!stored.ok()) return invalid_value(source(record), ": ", stored.status().message());
    stored->row.source = source(record);
    rows.push_back(std::move(*stored));
  }
  return rows;
}

Result<CsvTable> read_table(const fs::path& path) {
  Result<std::string> bytes = detail::read_file(path, most_bytes);
  TILEWRIGHT_TRY(bytes.status());
  Result<CsvTable> table = detail::parse_csv(std::move(*bytes), "pipeline");
  return table.ok() ? table : invalid_value(path.string(), ", ", table.status().message());
}

/// Reads the table, or starts a new one if the file is missing or empty, as mktemp leaves it.
Result<CsvTable> table_to_extend(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path, error) && fs::file_size(path, error) > 0) return read_table(path);
  CsvTable table;
  for (const auto& [column, cell] : cells_of({})) table.header.cells.emplace_back(column);
  return table;
}

Result<std::string> with_rows(const fs::path& path, std::span<const Tuned> added) {
  Result<CsvTable> table = table_to_extend(path);
  TILEWRIGHT_TRY(table.status());
  Result<std::vector<StoredRow>> rows = read_rows(*table, path);
  TILEWRIGHT_TRY(rows.status());

  for (const Tuned& tuned : added) {
    for (const auto& [column, cell] : cells_of(tuned)) {
      if (std::ranges::count(later_columns, column) > 0) table->add_column(column);
    }
    const auto same = std::find_if(rows->rbegin(), rows->rend(), [&](const StoredRow& stored) {
      return stored.cpu == cpu_name() && stored.row.isa == tuned.row.isa &&
             stored.row.threads == tuned.row.threads && stored.row.kind == tuned.row.kind &&
             stored.row.program == tuned.row.program &&
             stored.row.batch_invariant == tuned.row.batch_invariant &&
             stored.row.fast_math == tuned.row.fast_math;
    });
    const bool replaces = same != rows->rend();
    CsvRecord& record =
        replaces ? table->rows.rbegin()[same - rows->rbegin()] : table->rows.emplace_back();
    if (!replaces) rows->push_back({cpu_name(), tuned.row});
    record.cells.resize(table->header.cells.size());
    for (const auto& [column, cell] : cells_of(tuned)) {
      if (const auto position = table->column(column)) record.cells[*position] = cell;
    }
    TILEWRIGHT_TRY(read_row(*table, record).status());
  }
  std::string text = table->text();
  if (std::ssize(text) <= most_bytes && detail::parse_csv(text, "pipeline").ok()) return text;
  return invalid_value("'", path.string(), "' is full; with these rows it could not be loaded");
}

Result<Tuning> rows_for_this_cpu(const fs::path& path) {
  const Result<CsvTable> table = read_table(path);
  TILEWRIGHT_TRY(table.status());
  Result<std::vector<StoredRow>> rows = read_rows(*table, path);
  TILEWRIGHT_TRY(rows.status());
  std::vector<Tuning::Row> own;
  for (StoredRow& stored : *rows) {
    if (stored.cpu == cpu_name()) own.push_back(std::move(stored.row));
  }
  return Tuning(std::move(own));
}

}  // namespace

Result<block::Storage> parse_layout(std::string_view name, std::string_view source) {
  return value_named(layouts, name, source);
}

Status save_tuning(const fs::path& path, std::span<const Tuned> rows) {
  return catching_allocation(
      [&] { return detail::replace_file(path, [&] { return with_rows(path, rows); }); });
}

Status check_can_save_tuning(const fs::path& path) {
  TILEWRIGHT_TRY(detail::check_replaceable(path));
  return catching_allocation([&] { return with_rows(path, {}).status(); });
}

Result<Tuning> load_tuning(const fs::path& path) {
  return catching_allocation([&] { return rows_for_this_cpu(path); });
}

}  // namespace tilewright::ops
