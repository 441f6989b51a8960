#pragma once

#include "tilewright/epilogue/functions.hpp"
#include "tilewright/kernel/item.hpp"
#include "tilewright/kernel/tile.hpp"
#include "tilewright/tile/softmax.hpp"

namespace tilewright {

/// e^x for an x that is at most about 0, such as a score less its row's maximum. It is quicker than
/// `exp`. It is 0 below e^-64, so that no product of weights is a slow subnormal, and stops rising
/// at e^88.
template <epilogue::Tree X>
auto softmax_weight(const X& x) {
  return map(x, []<class V>(const V& own) TILEWRIGHT_INLINE {
    return tile::detail::softmax_weight(at_most(own, V::splat(88)));
  });
}

/// A softmax over scores that come a tile at a time. It reads and writes a tile that has a row for
/// each row of scores: the largest score so far, the total of the weights relative to that, and
/// then any number of columns of weighted sums, which it rescales when the largest score rises.
class OnlineSoftmax {
  static constexpr f32 infinity = std::numeric_limits<f32>::infinity();

 public:
  explicit OnlineSoftmax(const Tile& state) : state_(state) {}

  /// As a state of the worker's item, with `sums` columns of weighted sums.
  static OnlineSoftmax begin(auto& worker, const Item& item, Index sums = 0) {
    const OnlineSoftmax softmax(worker.state(item.rows.size, 2 + sums));
    if (!item.continues) softmax.clear(worker);
    return softmax;
  }

  /// Makes it that of rows which have seen no score.
  void clear(auto& worker) const {
    worker.assign(largest(), -infinity);
    worker.assign(weighted(), 0);
  }

  const Tile& state() const { return state_; }
  Tile largest() const { return state_.columns({0, 1}); }
  Tile total() const { return state_.columns({1, 1}); }
  Tile sums() const { return state_.columns({2, state_.width() - 2}); }

  /// Counts a tile of scores, and replaces them by their weights. The caller then adds the weighted
  /// values to `sums()`, if it has any. A score of -∞ has no weight.
  void update(auto& worker, const Tile& scores) const {
    if (scores.height() != state_.height()) {
      throw detail::Refusal(invalid_value("a softmax of ", state_.height(),
                                          " rows is given scores of ", scores.height(),
                                          "; they must be as many"));
    }
    const Tile shift = raise(worker, worker.row_max(scores));
    worker.assign(scores, softmax_weight(scores - shift));
    worker.assign(total(), total() + worker.row_sum(scores));
  }

  /// Counts what the same rows have made of other scores.
  void merge(auto& worker, const OnlineSoftmax& other) const {
    const Tile shift = raise(worker, other.largest());
    const Tile factor = worker.evaluate(softmax_weight(other.largest() - shift));
    worker.assign(weighted(), weighted() + other.weighted() * factor);
  }

  /// Trees. A row without weights has a log-sum-exp of -∞, and means of 0.
  auto log_sum_exp() const {
    return where(largest() >= infinity, infinity, largest() + log(total()));
  }
  auto means() const { return where(total(), sums() / total(), 0); }

 private:
  Tile weighted() const { return state_.columns({1, state_.width() - 1}); }

  /// Takes new maxima into account, and returns what to subtract from scores from now on.
  Tile raise(auto& worker, const Tile& maxima) const {
    const auto top = maximum(largest(), maxima);
    const Tile shift = worker.evaluate(where(top <= -infinity, 0, top));
    worker.assign(weighted(), weighted() * worker.evaluate(softmax_weight(largest() - shift)));
    worker.assign(largest(), top);
    return shift;
  }

  Tile state_;
};

}  // namespace tilewright
