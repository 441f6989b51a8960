#pragma once

#include "tilewright/aicore/arch/program.hpp"

namespace tilewright::aicore {

/// The arrays of a Kernel in GM. Bodies view them as they would on a CPU.
class GlobalArrays {
 public:
  explicit GlobalArrays(Program& program) : program_(program) {}

  /// Makes a contiguous array, which lasts as long as the kernel. If the program skips its
  /// arithmetic, the array has addresses but no memory.
  ///
  /// An array with a `card` is symmetric memory: it stays on that card, and the others reach it
  /// over their links. Any other array is on the card that uses it.
  AnyOutput allocate(const std::string& name, DType dtype, const ArrayLayout& shape,
                     std::optional<Index> card = std::nullopt) {
    const double elements = detail::real(shape.batch_count()) * detail::real(shape.extent(1)) *
                            detail::real(shape.extent(0));
    if (elements * detail::real(element_bytes(dtype)) > 0x1p36) {
      throw tilewright::detail::Refusal(
          invalid_value(name, " has shape ", shape.shape_text(), "; it must fit in 64 GiB of GM"));
    }
    const Index bytes = static_cast<Index>(elements) * element_bytes(dtype) + 1;
    void* const memory =
        program_.computes()
            ? owned_.emplace_back(static_cast<std::size_t>(bytes), std::byte{0xff}).data()
            : reinterpret_cast<void*>(  // NOLINT(*-no-int-to-ptr)
                  std::exchange(next_address_, next_address_ + round_up(bytes, 4096)));
    const AnyOutput array(memory, dtype, shape);
    declare(name, array, card, true);
    return array;
  }

  AnyOutput allocate(const std::string& name, DType dtype, Index rows, Index columns,
                     std::optional<Index> card = std::nullopt) {
    return allocate(name, dtype, ArrayLayout(std::array{rows, columns}), card);
  }

  /// Gives errors a name for any view of an array.
  void declare(const std::string& name, const AnyArray& array,
               std::optional<Index> card = std::nullopt, bool is_workspace = false) {
    const Range span = tilewright::detail::address_span(array);
    if (!array.layout().empty())
      declared_.try_emplace(span.begin, Declared{span.end(), name, card, array, is_workspace});
  }

  /// Returns an array as a core of `card` sees it. Its axes are merged as far as their strides
  /// allow, so rows must be numbered on from one matrix to the next.
  GlobalArray place(const AnyArray& array, bool writes, Index card) {
    const Declared* const own = find(array);
    const std::string_view name = own != nullptr ? own->name : std::string_view("a view");
    if (own != nullptr) card = own->card.value_or(card);
    const AnyArray merged = array.with_layout(merged_rows(array.layout()));
    const AnyOutput output(const_cast<void*>(merged.data()), merged.dtype(), merged.layout());
    const GlobalArray placed =
        writes ? program_.global(name, output, card) : program_.global(name, merged, card);
    if (own != nullptr) {
      program_.note_view(placed, own->array, own->is_workspace);
    } else if (are_emitted() && !array.layout().empty()) {
      throw tilewright::detail::Refusal(
          invalid_value("an array of shape ", array.layout().shape_text(),
                        " has no name in emitted code; get it from Recording::array"));
    }
    return placed;
  }

  bool are_emitted() const { return program_.transcript() != nullptr; }

  /// Returns a column or a row of numbers that the host knows. Equal ones share their memory.
  const Tile& constants(const std::vector<f32>& numbers, bool is_column) {
    const std::string bits(reinterpret_cast<const char*>(numbers.data()),
                           numbers.size() * sizeof(f32));
    const auto [found, is_new] = constants_.try_emplace({is_column, bits});
    if (is_new) {
      found->second = program_
                          .constants(is_column ? "numbers of rows" : "numbers of columns", numbers,
                                     is_column ? 1 : std::ssize(numbers))
                          .first;
    }
    return found->second;
  }

  /// As `place`, for a constant matrix that the host has converted to `format`.
  GlobalArray place_as(const AnyArray& matrix, std::optional<Format> format, Index card) {
    const GlobalArray given = program_.global("the weights", matrix, card);
    if (!format || *format == given.first.format) return given;
    const auto [found, is_new] = converted_.try_emplace(given.first.owner);
    if (is_new) found->second = program_.convert("the weights", matrix, *format, card);
    return found->second;
  }

 private:
  struct Declared {
    Index end;
    std::string name;
    std::optional<Index> card;
    AnyArray array;
    bool is_workspace;
  };

  const Declared* find(const AnyArray& array) const {
    const auto address = reinterpret_cast<Index>(array.data());
    const auto next = declared_.upper_bound(address);
    if (next == declared_.begin() || address >= std::prev(next)->second.end) return nullptr;
    return &std::prev(next)->second;
  }

  static ArrayLayout merged_rows(const ArrayLayout& given) {
    ArrayLayout layout;
    layout.set(0, given.extent(0), given.stride(0));
    layout.set(1, 1, 0);
    for (int axis = 1, last = 1; axis < given.rank(); ++axis) {
      const Index extent = layout.extent(last);
      if (given.extent(axis) == 1) continue;
      if (extent > 1 && given.stride(axis) == extent * layout.stride(last)) {
        layout.set(last, extent * given.extent(axis), layout.stride(last));
      } else {
        layout.set(extent > 1 ? ++last : last, given.extent(axis), given.stride(axis));
      }
    }
    return layout;
  }

  Program& program_;
  std::map<Index, Declared> declared_;
  std::map<int, GlobalArray> converted_;
  std::map<std::pair<bool, std::string>, Tile> constants_;
  std::deque<std::vector<std::byte>> owned_;
  Index next_address_ = Index{1} << 56;
};

}  // namespace tilewright::aicore
