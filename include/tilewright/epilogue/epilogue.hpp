#pragma once

#include <array>
#include <string_view>

#include "tilewright/core/array.hpp"
#include "tilewright/core/status.hpp"

// What kernels and the device layer ask of an epilogue. Trees (tree.hpp) and programs
// (program.hpp) both answer it.

namespace tilewright {

/// A GEMM computes one product, or two of the same A for the epilogue to combine.
inline constexpr int max_products = 2;

namespace epilogue {

/// A finished tile, and where in the output it belongs. With one product, both `sums` are the same.
struct Tile {
  std::array<RowMajor<const f32>, max_products> sums;
  Place place;

  Tile slice(Range rows, Range columns) const {
    Tile part{sums,
              {place.batch, place.rows.part(rows.begin, rows.size),
               place.columns.part(columns.begin, columns.size)}};
    for (RowMajor<const f32>& product : part.sums) product = product.slice(rows, columns);
    return part;
  }
};

/// How the values that fall on one element of an array are combined.
enum class Reduction : std::uint8_t { sum, max, min };

namespace detail {
class Totals;
}

/// An array that an epilogue reads or writes, for checks and prefetching.
struct Operand {
  std::string_view name;
  AnyArray array;
  bool written = false;

  /// If there is one, the array broadcasts to the output, and each of its elements gets the
  /// reduction of the values that fall on it.
  std::optional<Reduction> reduction{};

  /// The reduction's running totals. `with_reductions` sets this during one call.
  mutable detail::Totals* totals = nullptr;
};

}  // namespace epilogue

/// An epilogue also has `apply<Target>(tile, output)`, which evaluates it and writes the result.
/// Integer sums come to it as f32, or as their bits if it has a member `takes_integer_sums`. An
/// output whose type is known only at run time is of floats, unless it has `writes_integers`.
template <class E>
concept Epilogue = requires(const E& e, void (*visitor)(const epilogue::Operand&)) {
  { e.status() } -> std::convertible_to<Status>;  // Whether it was put together properly.
  { e.products() } -> std::convertible_to<int>;   // How many it reads.
  { e.is_identity() } -> std::convertible_to<bool>;
  e.for_each_operand(visitor);
};

}  // namespace tilewright
