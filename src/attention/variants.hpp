#pragma once

#include "tilewright/attention/variant.hpp"
#include "tilewright/ops/attention.hpp"

// ScoreOptions, as variants that a user could have written.

namespace tilewright::ops::detail {

/// The variant that applies a softcap and ALiBi.
struct Biased {
  const ScoreOptions& options;

  struct Row {
    f32 cap;  ///< 0 if there is none.
    f32 inverse_cap;
    f32 slope;

    template <class V>
    TILEWRIGHT_INLINE V score(const V& scaled, const auto& at) const {
      V value = scaled;
      if (cap != 0) value = tile::tanh(value * inverse_cap) * cap;
      return multiply_add(tile::abs(at.distance), V::splat(-slope), value);
    }
  };

  Row for_query(const attention::Query& query) const {
    const auto& [softcap, slopes, mask] = options;
    const f32 cap = softcap.value_or(0);
    return {cap, cap != 0 ? 1 / cap : 0,
            slopes ? slopes->first_at({{}, {query.sequence, 1}, {query.head, 1}}) : 0};
  }
};

/// The variant that applies a softcap, ALiBi and a mask of type T.
template <class T>
struct Masked {
  const ScoreOptions& options;
  bool by_sequence;  ///< Whether the mask's axis before the heads counts packed sequences.

  struct Row {
    Biased::Row biased;
    Matrix<const T> values;

    template <class V>
    TILEWRIGHT_INLINE V score(const V& scaled, const auto& at) const {
      const V value = biased.score(scaled, at);
      return Element<T> ? value + at.read(values) : value;
    }

    TILEWRIGHT_INLINE auto mask(const auto& at) const {
      using V = decltype(at.key);
      const V value = at.read(values);
      return Element<T> ? if_equal(value, V::splat(-std::numeric_limits<f32>::infinity()),
                                   V::splat(0), V::splat(1))
                        : value;
    }
  };

  Row for_query(const attention::Query& query) const {
    const BatchIndex matrix = by_sequence ? BatchIndex{query.head, query.sequence} : query.batch;
    return {Biased{options}.for_query(query),
            options.mask->at<T>({matrix, {query.index, 1}, {0, options.mask->columns()}})};
  }
};

}  // namespace tilewright::ops::detail
