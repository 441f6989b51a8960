#pragma once

#include "tilewright/core/array.hpp"

// Where a sequence's tokens are, and which keys a query sees.

namespace tilewright::attention {

/// How queries are aligned with the keys, if their numbers differ.
enum class Align : std::uint8_t {
  top_left,      ///< The first query is at the first key.
  bottom_right,  ///< The last query is at the last key.
};

/// How many keys a query sees before and after its own position. -1 means all.
struct Window {
  Index left = -1;
  Index right = -1;

  /// Returns those of `count` keys that a query at `position` sees.
  constexpr Range keys(Index position, Index count) const {
    const Index begin = left < 0 || left >= position ? 0 : position - left;
    const Index end = right < 0 || right >= count - position ? count : position + right + 1;
    return {begin, std::max<Index>(end - begin, 0)};
  }
};

/// One sequence, in arrays that have a matrix for each head and a row for each token.
struct Sequence {
  BatchIndex batch{};  ///< Its first coordinate is left for the head.
  Range queries;
  Range keys;

  /// If the keys are paged, `blocks` is one row with the numbers of the pages that hold them.
  bool is_paged = false;
  Matrix<const Index> blocks{};

  constexpr Index position(Index query, Align align) const {
    return align == Align::top_left ? query : query + keys.size - queries.size;
  }
};

}  // namespace tilewright::attention
