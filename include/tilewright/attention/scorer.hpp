#pragma once

#include "tilewright/attention/variant.hpp"
#include "tilewright/tile/panels.hpp"
#include "tilewright/tile/softmax.hpp"

namespace tilewright::attention::detail {

/// A query, and the keys that its window and its variant's `keys` leave it.
struct QueryRow {
  Query query;
  Range keys;
};

using QueryRows = std::span<const QueryRow>;

inline Range keys_of(QueryRows rows) {
  Range keys;
  for (const QueryRow& row : rows) keys = hull(keys, row.keys);
  return keys;
}

/// The interface to a variant that is compiled for a target. It is called through virtual
/// functions, once for each strip, so that the body is compiled once for all the variants.
class Scorer {
 public:
  /// Whether `adjust` might change any of these rows' scores of these keys.
  virtual bool hides_any(QueryRows rows, Range keys) const = 0;

  virtual Range keys(const Query& query, Range window) const = 0;

  /// Returns the range from the first of `keys` that any of the rows sees, to the last.
  virtual Range visible(QueryRows rows, Range keys) const = 0;

  /// Applies the hooks to the scores of `keys`. Hidden ones become -∞.
  virtual void adjust(QueryRows rows, Range keys, const RowMajor<f32>& scores) const = 0;

 protected:
  ~Scorer() = default;
};

template <class Variant>
decltype(auto) hooks_for(const Variant& variant, const Query& query) {
  if constexpr (HasForQuery<Variant>) {
    return variant.for_query(query);
  } else {
    return variant;
  }
}

/// Implements Scorer with a variant's hooks.
template <class Variant, class Target>
class VariantScorer : public Scorer {
  using V = typename Target::Vector;
  using Hooks = std::remove_cvref_t<decltype(hooks_for(std::declval<const Variant&>(), Query{}))>;
  static constexpr bool has_score = HasScore<Hooks>;
  static constexpr bool has_mask = HasMask<Hooks>;
  static_assert(std::same_as<Hooks, Variant> ||
                    !(HasScore<Variant> || HasMask<Variant> || HasKeys<Hooks>),
                "With for_query, score and mask belong to what it gives, and keys to the variant.");

 public:
  explicit VariantScorer(const Variant& variant) : variant_(variant) {}

  bool hides_any(QueryRows rows, Range keys) const override {
    return has_score || has_mask || std::any_of(rows.begin(), rows.end(), [&](const QueryRow& row) {
             return intersection(row.keys, keys) != keys;
           });
  }

  Range keys(const Query& query, Range window) const override {
    if constexpr (HasKeys<Variant>) {
      if (window.size > 0) return intersection(window, variant_.keys(query));
    }
    return window;
  }

  Range visible(QueryRows rows, Range keys) const override {
    if constexpr (!has_mask) {
      return intersection(keys_of(rows), keys);
    } else {
      Range seen;
      Target::enter([&]() TILEWRIGHT_INLINE {
        for (const QueryRow& row : rows) {
          const Range own = intersection(row.keys, keys);
          if (own.size > 0 && hull(seen, own) != seen) widen(seen, row.query, own);
        }
      });
      return seen;
    }
  }

  void adjust(QueryRows rows, Range keys, const RowMajor<f32>& scores) const override {
    Target::enter([&, rows, keys, scores]() TILEWRIGHT_INLINE {
      for (Index number = 0; const QueryRow& row : rows) {
        f32* const first = scores.address(number++, 0);
        const Range own = intersection(row.keys, keys);
        const Range columns{own.size > 0 ? own.begin - keys.begin : 0, own.size};
        if constexpr (has_score || has_mask) {
          if (own.size > 0) apply_hooks(row.query, own, first + columns.begin);
        }
        std::fill(first, first + columns.begin, -tile::detail::infinity);
        std::fill(first + columns.end(), first + keys.size, -tile::detail::infinity);
      }
    });
  }

 private:
  template <class Lanes>
  TILEWRIGHT_INLINE static Site<Lanes> site(const Query& query, const Lanes& lanes) {
    return {query, tile::lane_numbers<V>() + lanes.column,
            (query.position - lanes.column) - tile::lane_numbers<V>(), lanes};
  }

  /// Extends `seen` to the keys of `own` that the mask shows. It searches inwards from both ends,
  /// and stops at `seen`.
  TILEWRIGHT_INLINE void widen(Range& seen, const Query& query, Range own) const {
    const auto& hooks = hooks_for(variant_, query);
    const auto shows = [&](Range keys) TILEWRIGHT_INLINE {
      const V kept = hooks.mask(site(query, tile::Lanes<V, Index>{0, keys.begin, keys.size}));
      const V counted =
          if_equal(kept, V::splat(0), V::splat(0), tile::lane_numbers<V>() < keys.size);
      if (max_lanes(counted) == 0) return false;
      seen = hull(seen, keys);
      return true;
    };
    Index first = 0;
    while (first < own.size && (seen.size == 0 || own.begin + first < seen.begin) &&
           !shows(own.part(first, V::lanes))) {
      first += V::lanes;
    }
    for (Index last = round_down(own.size - 1, V::lanes); last >= first; last -= V::lanes) {
      const Range keys = own.part(last, V::lanes);
      if (keys.end() <= seen.end() || shows(keys)) break;
    }
  }

  TILEWRIGHT_INLINE void apply_hooks(const Query query, Range keys, f32* scores) const {
    const auto& hooks = hooks_for(variant_, query);
    const RowMajor<f32> row = row_major(scores, 1, keys.size);
    tile::for_each_in_row<V>(0, keys, [&](const auto& lanes) TILEWRIGHT_INLINE {
      const auto at = site(query, lanes);
      auto own = lanes;
      own.column -= keys.begin;
      V score = own.read(row);
      if constexpr (has_score) score = hooks.score(score, at);
      if constexpr (has_mask)
        score = if_equal(V(hooks.mask(at)), V::splat(0), V::splat(-tile::detail::infinity), score);
      own.write(score, row);
    });
  }

  const Variant& variant_;
};

}  // namespace tilewright::attention::detail
