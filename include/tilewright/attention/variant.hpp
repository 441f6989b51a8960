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
  Index index;       ///< In its sequence.
  Index position;    ///< The key that it is aligned with.
  BatchIndex batch;  ///< Its matrix among the query's: the head, then any batch axes.
};

/// One vector of a query's scores.
template <class Lanes>
struct Site {
  using Vector = typename Lanes::Vector;

  const Query& query;
  Vector key;       ///< Each lane's number in the sequence. It is exact below 2^24.
  Vector distance;  ///< The query's position less that.
  Lanes lanes;

  /// Of a matrix with one row, and a column for each key.
  TILEWRIGHT_INLINE Vector read(const auto& by_key) const { return lanes.read(by_key); }
};

/// The variant that changes nothing.
struct Plain {};

namespace detail {

// Hooks are found by name, so that one with wrong parameters is an error and is not passed over: a
// name that both bases have is ambiguous.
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
