#pragma once

#include "tilewright/core/array.hpp"
#include "tilewright/tile/lanes.hpp"

// What changes attention's scores. docs/new_attention.md is a tutorial.
//
// A variant is a struct with any of these hooks, where `at` is a Site:
// - `score(score, at)` gives a vector of scaled scores new values;
// - `mask(at)` is a vector that is 0 for each key to hide;
// - `keys(query)` is a Range outside which the query sees nothing;
// - `for_query(query)` gives the object whose `score` and `mask` serve one query, so that their
//   set-up is done once.

namespace tilewright::attention {

/// One row of the scores.
struct Query {
  Index sequence;
  Index head;
  Index index;       ///< Its number within its sequence.
  Index position;    ///< The key that it is aligned with.
  BatchIndex batch;  ///< Its matrix in the query array: the head, then any batch axes.
};

/// One vector of a query's scores.
template <class Lanes>
struct Site {
  using Vector = typename Lanes::Vector;

  const Query& query;
  Vector key;       ///< Each lane's key, counted in the sequence. It is exact below 2^24.
  Vector distance;  ///< The query's position minus `key`.
  Lanes lanes;

  /// Reads these keys' elements from a matrix with one row, and a column for each key.
  TILEWRIGHT_INLINE Vector read(const auto& by_key) const { return lanes.read(by_key); }
};

/// The variant that changes nothing.
struct Plain {};

namespace detail {

// Hooks are detected by name, so that one with wrong parameters is an error and is not ignored. If
// T has a hook, its name is ambiguous in BesideNames<T>.
struct HookNames {
  int score;
  int mask;
  int keys;
  int for_query;
};

template <class T>
struct BesideNames : T, HookNames {};

template <class T>
concept HasScore = !requires {
  &BesideNames<T>::score;
};
template <class T>
concept HasMask = !requires {
  &BesideNames<T>::mask;
};
template <class T>
concept HasKeys = !requires {
  &BesideNames<T>::keys;
};
template <class T>
concept HasForQuery = !requires {
  &BesideNames<T>::for_query;
};

template <class T>
concept Variant =
    std::same_as<T, Plain> || HasScore<T> || HasMask<T> || HasKeys<T> || HasForQuery<T>;

}  // namespace detail
}  // namespace tilewright::attention
