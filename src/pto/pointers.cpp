#include "pointers.hpp"

#include <cctype>
#include <set>

namespace tilewright::aicore::pto {
namespace {

using Pointer = Pointers::Pointer;

/// The memory behind a pointer, or behind one of those that share it. `views` are the numbers of
/// the arrays that lie in it.
struct Backing {
  Pointer pointer;
  std::set<int> views{};
};

/// Lists the memory that a program uses. Those that have views are in the order of their addresses.
std::vector<Backing> backings_of(const Transcript& transcript) {
  std::map<std::pair<const void*, int>, Backing> found;
  for (const Transcript::Operation& operation : transcript.operations) {
    if (operation.reads.used.empty() || operation.writes.used.empty()) continue;
    const bool writes = operation.writes[0].memory == Memory::global;
    const Tile& far = writes ? operation.writes[0] : operation.reads[0];
    const Tile& near = writes ? operation.reads[0] : operation.writes[0];
    if (far.memory != Memory::global || far.empty()) continue;
    // A single row or column has both plain formats, so the core's side of the copy decides.
    const Format plain = runs_along_rows(near.format) ? Format::row : Format::col;
    const detail::RecordedArray& array = nth(transcript.arrays, far.owner);
    const Pointer own{
        {}, far.dtype, is_fractal(far.format) ? far.format : plain, array.is_workspace};
    const std::pair key{array.whole ? array.whole->data() : nullptr, array.whole ? 0 : far.owner};
    Backing& known = found.try_emplace(key, Backing{own}).first->second;
    if (known.pointer.format != own.format || known.pointer.dtype != own.dtype)
      refuse(array.name, " is used in two formats or types, and has only one pointer");
    known.pointer.is_written |= writes;
    known.pointer.is_used[side_of(near.owner)] = true;
    known.views.insert(far.owner);
  }
  std::vector<Backing> all;
  std::set<std::string> taken{"tiling", "ffts"};
  for (auto& [key, own] : found) {
    const std::string name = own.pointer.name =
        identifier(nth(transcript.arrays, *own.views.begin()).name);
    for (int twin = 2; !own.pointer.is_workspace && !taken.insert(own.pointer.name).second; ++twin)
      own.pointer.name = joined(name, "_", twin);
    all.push_back(std::move(own));
  }
  return all;
}

/// Returns the modes of an array across its lines, and along them.
auto modes_of(const Tile& matrix, Format format) {
  const auto rows = matrix.layout.mode<0>().outer;
  const auto columns = matrix.layout.mode<1>().outer;
  return format == Format::row ? std::pair(rows, columns) : std::pair(columns, rows);
}

/// Returns the elements from one line to the next. The views that have several lines must agree.
Index pitch_of(const Backing& own, const Transcript& transcript) {
  const Format format = own.pointer.format;
  std::optional<Index> pitch;
  Index longest = 1;
  for (const int number : own.views) {
    const detail::RecordedArray& view = nth(transcript.arrays, number);
    const auto [across, along] = modes_of(view.array.first, format);
    if (is_fractal(format)) return across.stride;
    if ((along.stride != 1 && along.extent > 1) ||
        (across.extent > 1 && across.stride < along.extent) ||
        view.array.matrix(view.array.batch.batch_count() - 1).address < 0)
      refuse("PTO needs the ", format == Format::row ? "rows" : "columns", " of ", own.pointer.name,
             " to be contiguous, and in rising order");
    if (across.extent > 1 &&
        std::exchange(pitch, across.stride).value_or(across.stride) != across.stride)
      refuse(own.pointer.name,
             " is viewed with rows of two different strides, and has only one pointer");
    longest = std::max(longest, view.whole ? view.whole->columns() : along.extent);
  }
  return pitch.value_or(longest);
}

/// The text's own names are `tiling`, `ffts`, and such as `c1`, `minus1` and `a_view`.
void check_parameter(const std::string& name, std::span<const std::string> all) {
  const std::string_view stem = std::string_view(name).substr(0, name.find_first_of("0123456789"));
  const bool is_constant = stem != name && (stem == "c" || stem == "minus");
  if (identifier(name) != name)
    refuse("an array is called '", name,
           "'; a name must be of small letters, digits and _, and not begin with a digit");
  if (is_constant || name == "tiling" || name == "ffts" || name.ends_with("_view") ||
      std::ranges::count(all, name) > 1)
    refuse("an array is called '", name, "', which is taken; give it another name");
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
  const std::vector<std::string>& names = transcript.parameters;
  for (const std::string& name : names) check_parameter(name, names);
  if (!pointers_.empty() && names != parameters_)
    refuse("the kernel's arrays must have the same names for every shape");
  parameters_ = names;
  for (const auto& [own, views] : backings_of(transcript)) {
    auto known = std::ranges::find(pointers_, own.name, &Pointer::name);
    if (known == pointers_.end()) known = pointers_.insert(known, own);
    if (known->is_workspace != own.is_workspace)
      refuse("an array is called '", own.name, "', as one of the workspace's is");
    known->is_written |= own.is_written;
    for (const Side side : sides) known->is_used[side] |= own.is_used[side];
  }
  std::ranges::stable_sort(pointers_, {}, [&](const Pointer& own) {
    return std::pair(own.is_workspace, std::ranges::find(names, own.name));
  });
}

void Pointers::require_all_used() const {
  for (const std::string& name : parameters_) {
    if (std::ranges::count(pointers_, name, &Pointer::name) == 0)
      refuse("the array '", name, "' is not used for any of the examples");
  }
}

Pointers::Placed::Placed(const Pointers& pointers, const Transcript& transcript)
    : pointers_(pointers.all()), extents_(pointers_.size()), bytes_(pointers_.size()) {
  for (const Backing& backing : backings_of(transcript)) {
    const Pointer& own = backing.pointer;
    const auto known = std::ranges::find(pointers_, own.name, &Pointer::name);
    if (known == pointers_.end() || known->dtype != own.dtype || known->format != own.format)
      refuse("the kernel has no array '", own.name, "' of ", name_of(own.dtype), " as ",
             name_of(own.format), "; emit one for this shape");
    if (own.format > Format::zN)
      refuse(own.name, " is ", name_of(own.format), "; PTO loads only row, col and zN");

    const auto pointer = static_cast<std::size_t>(known - pointers_.begin());
    Extent& extent = extents_[pointer];
    const Index pitch = pitch_of(backing, transcript);
    const Index bytes = element_bytes(own.dtype);
    Index lines = 0;
    for (const int number : backing.views) {
      const detail::RecordedArray& view = nth(transcript.arrays, number);
      const auto& [array, whole] = std::tie(view.array, view.whole);
      const Index lead =
          whole ? array.first.storage - static_cast<const std::byte*>(whole->data()) : 0;
      arrays_[number] = {pointer, extent.lines, pitch, lead / bytes, view.constants};
      lines = whole ? ceil_div(tilewright::detail::address_span(*whole).size / bytes, pitch)
                    : ceil_div(array.matrix(array.batch.batch_count() - 1).address / bytes, pitch) +
                          modes_of(array.first, own.format).first.extent;
    }
    extent = {extent.lines + lines, std::max(extent.pitch, pitch)};
    const auto& whole = nth(transcript.arrays, *backing.views.begin()).whole;
    bytes_[pointer] = whole && !own.is_workspace ? tilewright::detail::address_span(*whole).size
                                                 : extent.lines * extent.pitch * bytes;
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
  const auto& [pointer, first_line, pitch, lead, constants] = arrays_.at(tile.owner);
  const Pointer& own = pointers_[pointer];
  const Index offset = lead + tile.address_of(0, 0) / element_bytes(own.dtype);
  const Index line = first_line + offset / pitch;
  const Index place = offset % pitch;
  if (!is_fractal(own.format) &&
      place + (own.format == Format::row ? tile.columns() : tile.rows()) > pitch)
    refuse("a tile of ", own.name, " runs on from one row of its array into the next");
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
    DeviceArray& array = launch.arrays.emplace_back(
        DeviceArray{own.name, own.dtype, own.format, bytes_[i], own.is_written});
    if (!own.is_workspace) continue;
    array.workspace_offset = launch.workspace_bytes;
    launch.workspace_bytes += round_up(array.bytes, alignment);
  }
  for (const auto& [number, own] : arrays_) {
    if (own.constants == nullptr) continue;
    const auto [lines, pitch] = extents_[own.pointer];
    std::vector<f32>& contents = launch.arrays[own.pointer].contents;
    contents.resize(static_cast<std::size_t>(lines * pitch));
    for (Index i = 0; i < std::ssize(*own.constants); ++i)
      nth(contents, (own.first_line + i / own.pitch) * pitch + i % own.pitch) =
          nth(*own.constants, i);
  }
}

}  // namespace tilewright::aicore::pto
