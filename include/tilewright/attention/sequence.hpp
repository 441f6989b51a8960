#pragma once

#include "tilewright/core/array.hpp"

// The remappers of attention: where a sequence's tokens are, and which keys a query sees.

namespace tilewright::attention {

/// Where a query stands among the keys, if they are not as many.
enum class Align : std::uint8_t {
  top_left,      ///< The first query at the first key.
  bottom_right,  ///< The last at the last.
};

/// How many keys a query sees before and after its own position. -1 means all.
struct Window {
  Index left = -1;
  Index right = -1;

  /// Of `count` keys.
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

  /// If the keys are paged: the matrices that hold them, and the rows of each.
  Matrix<const Index> blocks{};
  Index block_size = 0;

  constexpr Index position(Index query, Align align) const {
    return align == Align::top_left ? query : query + keys.size - queries.size;
  }

  /// Where the first of `wanted` is, with as many of the rest as follow it there.
  constexpr Place key_run(Index head, Range wanted) const {
    Place place{batch, {keys.begin + wanted.begin, wanted.size}, {}};
    place.batch[0] = head;
    if (block_size == 0) return place;
    place.batch[1] = blocks(0, place.rows.begin / block_size);
    place.rows = Range{0, block_size}.part(place.rows.begin % block_size, wanted.size);
    return place;
  }
};

}  // namespace tilewright::attention
