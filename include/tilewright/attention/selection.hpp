#pragma once

#include <bit>

#include "tilewright/core/checks.hpp"

// Sparse attention: the keys that each query keeps. docs/attention.md describes it.

namespace tilewright::attention {

/// The blocks of the scores that are computed.
struct BlockMask {
  /// Of u8, and [..., heads, blocks of queries, blocks of keys]. A block is kept unless it is 0.
  AnyArray kept;
  Index queries = 128;  ///< The sizes of a block. The last along each axis may be shorter.
  Index keys = 128;
};

/// A set of keys for each query, in any order. A key counts once, and -1 is padding.
struct KeyIndices {
  const Index* data;
  ArrayLayout layout;  ///< [..., heads, queries, count]
};

namespace detail {

/// Either kind of selection, as blocks of queries that keep some pages of keys. Its heads may be
/// the query's or the key's, and all its axes but the last broadcast.
class Selection {
 public:
  explicit Selection(const BlockMask& mask)
      : data_(mask.kept.data()),
        layout_(mask.kept.layout()),
        queries_(mask.queries),
        page_(mask.keys),
        is_mask_(true) {}
  explicit Selection(const KeyIndices& indices) : data_(indices.data), layout_(indices.layout) {}

  Index heads() const { return layout_.extent(2); }
  Index page_keys() const { return page_; }

  /// Returns the most consecutive queries, up to `most`, that always keep the same keys.
  Index alike_queries(Index most) const {
    Index count = std::max<Index>(most, 1);
    while (layout_.extent(1) > 1 && queries_ % count != 0) --count;
    return count;
  }

  Index most_pages(Index keys) const { return std::min(layout_.extent(0), ceil_div(keys, page_)); }

  /// The words that `list_pages` needs for its own use.
  Index marks(Index keys) const { return is_mask_ ? 0 : ceil_div(keys, 64); }

  /// `out` is the call's, and `keys` is [..., heads, keys, size].
  Status check(const ArrayLayout& out, const ArrayLayout& keys) const {
    const std::string_view name = is_mask_ ? "block_mask" : "key_indices";
    if (std::min(queries_, page_) < 1 || std::max(queries_, page_) > Index{1} << 40)
      return invalid_value("block_size is (", queries_, ", ", page_,
                           "); each must be from 1 to 2^40");
    TILEWRIGHT_TRY(tilewright::detail::check_array(name, {data_, DType::u8, layout_},
                                                   tilewright::detail::Kinds::any));
    ArrayLayout shape = out;
    shape.set(0, is_mask_ ? ceil_div(keys.extent(1), page_) : layout_.extent(0), 0);
    shape.set(1, ceil_div(out.extent(1), queries_), 0);
    if (heads() == keys.extent(2) && heads() > 1) shape.set(2, heads(), 0);
    if (layout_.rank() > 0 && layout_.extent(0) == shape.extent(0) &&
        tilewright::detail::broadcasts(layout_, shape))
      return {};
    return invalid_value(
        name, " has shape ", layout_.shape_text(), "; it must broadcast to ", shape.shape_text(),
        is_mask_ ? ", for blocks of " + std::to_string(queries_) + "x" + std::to_string(page_)
                 : "");
  }

  /// Checks the indices themselves, of which there may be none.
  Status check_indices(Index keys) const {
    for (Index row = 0; !is_mask_ && row < layout_.batch_count() * layout_.extent(1); ++row) {
      const auto* const own =
          row_at<Index>(layout_.batch_index(row / layout_.extent(1)), row % layout_.extent(1));
      for (Index i = 0; i < layout_.extent(0); ++i) {
        if (const Index key = own[i * layout_.stride(0)]; key < -1 || key >= keys) {
          return invalid_value("key_indices holds ", key, "; each must be -1, or one of the ", keys,
                               " keys");
        }
      }
    }
    return {};
  }

  /// Views the bytes that it spans, to find what they overlap.
  AnyArray memory() const {
    if (is_mask_) return {data_, DType::u8, layout_};
    Range span{0, layout_.empty() ? 0 : 1};
    for (int axis = 0; span.size > 0 && axis < layout_.rank(); ++axis) {
      const Index reach = (layout_.extent(axis) - 1) * layout_.stride(axis);
      span = {span.begin + std::min<Index>(reach, 0), span.size + std::abs(reach)};
    }
    return tilewright::detail::index_pairs(
        row_major(static_cast<const Index*>(data_) + span.begin, 1, span.size));
  }

  /// Writes those of the pages in `wanted` that a query keeps, in rising order, and returns their
  /// number.
  Index list_pages(const BatchIndex& matrix, Index query, Range wanted,
                   std::span<std::uint64_t> marks, Index* pages) const {
    Index count = 0;
    if (is_mask_) {
      const u8* const kept = row_at<u8>(matrix, query / queries_);
      for (Index page = wanted.begin; page < wanted.end(); ++page) {
        if (kept[page * layout_.stride(0)] != 0) pages[count++] = page;
      }
      return count;
    }
    // A bit for each key sorts the indices and drops repeats, in a fraction of a sort's time.
    const Index words = ceil_div(wanted.size, 64);
    std::fill_n(marks.data(), words, 0);
    const auto* const keys = row_at<Index>(matrix, query);
    for (Index i = 0; i < layout_.extent(0); ++i) {
      const auto place = static_cast<std::uint64_t>(keys[i * layout_.stride(0)]) -
                         static_cast<std::uint64_t>(wanted.begin);
      if (place < static_cast<std::uint64_t>(wanted.size))
        marks[place / 64] |= std::uint64_t{1} << place % 64;
    }
    for (Index word = 0; word < words; ++word) {
      for (std::uint64_t bits = tilewright::detail::nth(marks, word); bits != 0; bits &= bits - 1)
        pages[count++] = wanted.begin + 64 * word + std::countr_zero(bits);
    }
    return count;
  }

 private:
  template <class T>
  const T* row_at(const BatchIndex& matrix, Index row) const {
    return static_cast<const T*>(data_) + layout_.batch_offset(matrix) + row * layout_.stride(1);
  }

  const void* data_;
  ArrayLayout layout_;
  Index queries_ = 1;
  Index page_ = 1;
  bool is_mask_ = false;
};

/// Numbers the keys of some pages as if they lay end to end. Those numbers are their places.
/// Without pages, every key is kept and is its own place.
struct KeptKeys {
  std::optional<std::span<const Index>> pages{};  ///< In rising order.
  Index page_keys = 1;

  /// Returns the places of the kept keys among `keys`.
  Range places_of(Range keys) const {
    if (!pages || keys.size == 0) return keys;
    const auto place = [&](Index key) {
      const auto next = std::ranges::lower_bound(*pages, key / page_keys);
      const bool is_kept = next != pages->end() && *next == key / page_keys;
      return (next - pages->begin()) * page_keys + (is_kept ? key % page_keys : 0);
    };
    const Index begin = place(keys.begin);
    return {begin, place(keys.end()) - begin};
  }

  /// Returns the keys from the first of some places to the last. There must be at least one.
  Range keys_at(Range places) const {
    if (!pages) return places;
    const auto key = [&](Index place) {
      return tilewright::detail::nth(*pages, place / page_keys) * page_keys + place % page_keys;
    };
    return {key(places.begin), key(places.end() - 1) + 1 - key(places.begin)};
  }

  /// Calls `function(part)` for the parts of `places` that are each within one page.
  void for_each_page(Range places, const auto& function) const {
    if (!pages) return function(places);
    for (Index first = round_down(places.begin, page_keys); first < places.end();
         first += page_keys)
      function(intersection(places, {first, page_keys}));
  }
};

}  // namespace detail
}  // namespace tilewright::attention
