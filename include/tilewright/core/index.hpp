#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <type_traits>

namespace tilewright {

/// The type of every size, stride and offset.
using Index = std::int64_t;

/// An Index that is known at compile time.
template <Index Value>
using Int = std::integral_constant<Index, Value>;

/// An Index, or an Int.
template <class T>
concept IndexLike = std::same_as<T, Index> || std::same_as<T, Int<T::value>>;

template <class T>
inline constexpr Index bytes_of = sizeof(T);

inline constexpr Index cache_line_bytes = 64;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }
constexpr Index round_down(Index value, Index step) { return value / step * step; }

namespace detail {

constexpr double real(Index value) { return static_cast<double>(value); }

/// Subscripts a standard container with a signed Index.
constexpr decltype(auto) nth(auto&& container, Index number) {
  return container[static_cast<std::size_t>(number)];
}

}  // namespace detail

/// `size` consecutive indices from `begin`.
struct Range {
  Index begin = 0;
  Index size = 0;

  constexpr Index end() const { return begin + size; }

  /// Returns the subrange that starts `offset` into this one and has at most `limit` indices.
  constexpr Range part(Index offset, Index limit) const {
    return {begin + offset, std::clamp<Index>(size - offset, 0, limit)};
  }

  friend constexpr bool operator==(const Range&, const Range&) = default;
};

/// Returns the indices that are in both ranges.
constexpr Range intersection(Range x, Range y) {
  const Index begin = std::max(x.begin, y.begin);
  return {begin, std::max<Index>(std::min(x.end(), y.end()) - begin, 0)};
}

/// Returns the shortest range that contains both.
constexpr Range hull(Range x, Range y) {
  if (x.size == 0 || y.size == 0) return x.size == 0 ? y : x;
  const Index begin = std::min(x.begin, y.begin);
  return {begin, std::max(x.end(), y.end()) - begin};
}

/// Splits `size` indices evenly into `parts`, longer ones first, and returns number `part`.
constexpr Range even_part(Index size, Index parts, Index part) {
  const Index longer = size % parts;
  return {part * (size / parts) + std::min(part, longer), size / parts + (part < longer ? 1 : 0)};
}

/// The number of the `even_part` that holds `index`.
constexpr Index even_part_of(Index size, Index parts, Index index) {
  const Index shorter = size / parts;
  const Index longer = size % parts;
  return index < longer * (shorter + 1) ? index / (shorter + 1) : (index - longer) / shorter;
}

/// The sizes of an m×k by k×n product, or of a block of one.
struct GemmShape {
  Index m = 0;
  Index n = 0;
  Index k = 0;

  constexpr GemmShape transposed() const { return {n, m, k}; }

  friend constexpr bool operator==(const GemmShape&, const GemmShape&) = default;
};

/// Calls `function(Int<value>{})` for a `value` from 1 to Largest.
template <Index Largest, class Function>
constexpr void with_constant(Index value, const Function& function) {
  if constexpr (Largest > 1) {
    if (value < Largest) return with_constant<Largest - 1>(value, function);
  }
  function(Int<Largest>{});
}

}  // namespace tilewright

#ifndef TILEWRIGHT_NO_SHORT_NAMESPACE
namespace tw = tilewright;  // NOLINT(misc-unused-alias-decls)
#endif
