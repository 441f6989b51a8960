#include "pointers.hpp"

#include <cctype>
#include <set>

namespace tilewright::aicore::pto {
namespace {

using Pointer = Pointers::Pointer;

/// Returns a pointer for each array that the program uses, by the array's number.
std::map<int, Pointer> pointers_of(const Transcript& transcript) {
  std::map<int, Pointer> all;
  for (const Transcript::Operation& operation : transcript.operations) {
    if (operation.reads.empty() || operation.writes.empty()) continue;
    const bool writes = operation.writes[0].memory == Memory::global;
    const Tile& far = writes ? operation.writes[0] : operation.reads[0];
    const Tile& near = writes ? operation.reads[0] : operation.writes[0];
    if (far.memory != Memory::global || far.empty()) continue;
    // A single row or column has both plain formats, so the core's side of the copy decides.
    const Format plain = runs_along_rows(near.format) ? Format::row : Format::col;
    const Pointer own{{},
                      far.dtype,
                      is_fractal(far.format) ? far.format : plain,
                      nth(transcript.arrays, far.owner).is_workspace};
    Pointer& known = all.try_emplace(far.owner, own).first->second;
    known.is_written |= writes;
    known.is_used[side_of(near.owner)] = true;
  }
  std::set<std::string> taken{"tiling", "ffts"};
  for (auto& [number, own] : all) {
    const std::string name = own.name = identifier(nth(transcript.arrays, number).name);
    for (int twin = 2; !own.is_workspace && !taken.insert(own.name).second; ++twin)
      own.name = joined(name, "_", twin);
  }
  return all;
}

std::string view_type(const Pointer& own) {
  return joined("!pto.tensor_view<", is_fractal(own.format) ? "?x?x?x?x?x" : "?x?x",
                type_name(own.dtype), ">");
}

}  // namespace

std::array<std::string_view, 2> size_holes(std::string_view buffer) {
  return {buffer.starts_with("b_") ? "$depth" : "$rows",
          buffer.starts_with("a_") ? "$depth" : "$columns"};
}

std::string_view type_name(DType dtype) {
  if (dtype == DType::u8) return "ui8";
  if (is_element(dtype) || dtype == DType::i8 || dtype == DType::i32) return name_of(dtype);
  refuse("an array of ", name_of(dtype), " cannot be emitted");
}

std::string identifier(std::string_view name) {
  for (const std::string_view article : {"a ", "an ", "the "}) {
    if (name.starts_with(article)) name.remove_prefix(article.size());
  }
  std::string own;
  for (const char letter : name) {
    const bool is_capital = letter >= 'A' && letter <= 'Z';
    own += is_capital                       ? static_cast<char>(letter - 'A' + 'a')
           : name_length({&letter, 1}) == 1 ? letter
                                            : '_';
  }
  return own.empty() || own[0] <= '9' ? "array_" + own : own;
}

void Pointers::add(const Transcript& transcript) {
  for (const auto& [number, own] : pointers_of(transcript)) {
    auto known = std::ranges::find(pointers_, own.name, &Pointer::name);
    if (known == pointers_.end()) known = pointers_.insert(known, own);
    known->is_written |= own.is_written;
    for (const Side side : sides) known->is_used[side] |= own.is_used[side];
  }
  std::stable_partition(pointers_.begin(), pointers_.end(), std::not_fn(&Pointer::is_workspace));
}

Pointers::Placed::Placed(const Pointers& pointers, const Transcript& transcript)
    : pointers_(pointers.all()), extents_(pointers_.size()) {
  for (const auto& [number, own] : pointers_of(transcript)) {
    const auto known = std::ranges::find(pointers_, own.name, &Pointer::name);
    if (known == pointers_.end() || known->dtype != own.dtype || known->format != own.format)
      refuse("the kernel has no array '", own.name, "' of ", name_of(own.dtype), " as ",
             name_of(own.format));
    if (own.format > Format::zN)
      refuse(own.name, " is ", name_of(own.format), "; PTO loads only row, col and zN");

    const GlobalArray& array = nth(transcript.arrays, number).array;
    const bool by_rows = own.format == Format::row;
    const auto across =
        by_rows ? array.first.layout.mode<0>().outer : array.first.layout.mode<1>().outer;
    const auto along =
        by_rows ? array.first.layout.mode<1>().outer : array.first.layout.mode<0>().outer;
    const bool is_plain = !is_fractal(own.format);
    const Index pitch = is_plain && across.extent == 1 ? along.extent : across.stride;
    const Index last =
        array.matrix(array.batch.batch_count() - 1).address / element_bytes(own.dtype);
    if (is_plain && ((along.stride != 1 && along.extent > 1) || pitch < along.extent || last < 0))
      refuse("PTO needs the ", by_rows ? "rows" : "columns", " of ", own.name,
             " to be contiguous, and in rising order");

    const auto pointer = static_cast<std::size_t>(known - pointers_.begin());
    Extent& extent = extents_[pointer];
    arrays_[number] = {pointer, extent.lines, pitch};
    extent = {extent.lines + ceil_div(last, pitch) + across.extent, std::max(extent.pitch, pitch)};
  }
}

Statement Pointers::Placed::view(std::size_t pointer) const {
  const Pointer& own = pointers_[pointer];
  const auto [lines, pitch] = extents_[pointer];
  const std::string count = "$" + own.name + "_lines";
  const std::string step = "$" + own.name + "_pitch";
  const auto define = [&](const std::string& shape, const std::string& strides, const char* layout,
                          std::vector<Index> values) {
    Statement statement{{}, std::move(values)};
    statement.line("%", own.name, "_view = pto.make_tensor_view %", own.name, ", shape = [", shape,
                   "], strides = [", strides, "] {layout = #pto.layout<", layout,
                   ">} : ", view_type(own));
    return statement;
  };
  if (own.format == Format::row)
    return define(count + ", " + step, step + ", %c1", "nd", {lines, pitch, pitch});
  if (own.format == Format::col)
    return define(step + ", " + count, "%c1, " + step, "dn", {pitch, lines, pitch});
  const Index line = line_bytes / element_bytes(own.dtype);
  const Index fractal = fractal_lines * line;
  return define(joined("%c1, ", count, ", $fractals, %c", fractal_lines, ", %c", line),
                joined(step, ", ", step, ", %c", fractal, ", %c", line, ", %c1"), "nz",
                {lines, pitch / fractal, pitch, pitch});
}

Operand Pointers::Placed::part(Statement& statement, const Tile& tile, const Tile& near) const {
  const auto [pointer, first_line, pitch] = arrays_.at(tile.owner);
  const Pointer& own = pointers_[pointer];
  const Index offset = tile.address_of(0, 0) / element_bytes(own.dtype);
  const Index line = first_line + offset / pitch;
  const Index place = offset % pitch;
  const std::string corner = joined("$", own.name, "_row, $", own.name, "_column");
  std::string offsets = corner;
  const auto [rows, columns] = size_holes(near.name != nullptr ? near.name : "");
  std::string sizes = joined(rows, ", ", columns);
  std::string shape = "?x?x";
  std::vector<Index> values{line, place, tile.rows(), tile.columns()};
  if (own.format == Format::col) std::swap(values[0], values[1]);
  if (own.format == Format::zN) {
    const Index length = line_bytes / element_bytes(own.dtype);
    if (place % (fractal_lines * length) != 0)
      refuse("a tile of ", own.name, " begins within a fractal, where PTO cannot load it");
    offsets = "%c0, $fractal_column, $fractal_row, %c0, %c0";
    sizes = joined("%c1, $fractal_columns, $fractal_rows, %c", fractal_lines, ", %c", length);
    shape = joined("1x?x?x", fractal_lines, "x", length, "x");
    values = {line, place / (fractal_lines * length), ceil_div(tile.columns(), length),
              ceil_div(tile.rows(), fractal_lines)};
  }
  Operand part{joined("%", own.name, "_part#0"),
               joined("!pto.partition_tensor_view<", shape, type_name(own.dtype), ">")};
  statement.line(part.name, " = pto.partition_view %", own.name, "_view, offsets = [", offsets,
                 "], sizes = [", sizes, "] : ", view_type(own), " -> ", part.type);
  statement.values.insert(statement.values.end(), values.begin(), values.end());
  return part;
}

void Pointers::Placed::describe(DeviceLaunch& launch) const {
  constexpr Index alignment = 512;
  for (std::size_t i = 0; i < pointers_.size(); ++i) {
    const Pointer& own = pointers_[i];
    DeviceArray& array = launch.arrays.emplace_back(DeviceArray{
        own.name, own.dtype, own.format,
        extents_[i].lines * extents_[i].pitch * element_bytes(own.dtype), own.is_written});
    if (!own.is_workspace) continue;
    array.workspace_offset = launch.workspace_bytes;
    launch.workspace_bytes += round_up(array.bytes, alignment);
  }
}

}  // namespace tilewright::aicore::pto
