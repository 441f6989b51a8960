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

/// A softmax over scores that come a tile at a time. Its state is a tile with a row for each row of
/// scores: any number of weighted sums, then the largest score so far, and then the total of the
/// weights relative to that.
class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(const Tile& state) : state_(state) {
    detail::within({0, 2}, state.width(), "columns");
  }

  /// Makes a softmax in a state of the worker's item, with `sums` columns of weighted sums.
  static OnlineSoftmax begin(auto& worker, const Item& item, Index sums = 0) {
    const OnlineSoftmax softmax(worker.state(item.rows.size, sums + 2));
    if (!item.continues) softmax.clear(worker);
    return softmax;
  }

  const Tile& state() const { return state_; }
  Tile sums() const { return state_.columns({0, state_.width() - 2}); }
  Tile largest() const { return state_.columns({state_.width() - 2, 1}); }
  Tile total() const { return state_.columns({state_.width() - 1, 1}); }

  /// The softmax of some of its rows.
  OnlineSoftmax rows(Range part) const { return OnlineSoftmax(state_.rows(part)); }

  /// Resets it, as if no score had been seen.
  void clear(auto& worker) const { worker.softmax_clear(state_); }

  /// Takes in a tile of scores, replaces them by their weights, and rescales the sums. The caller
  /// then adds the weighted values to `sums()`, if it has any. A score of -∞ has no weight.
  void update(auto& worker, const Tile& scores) const { worker.softmax_update(state_, scores); }

  /// Merges in `other`, which is a softmax of the same rows over different scores.
  void merge(auto& worker, const OnlineSoftmax& other) const {
    worker.softmax_merge(state_, other.state_);
  }

  /// Returns a new tile with the sums divided by the total. A row without weights gives 0.
  Tile means(auto& worker) const { return worker.softmax_means(state_); }

  /// Returns an expression for each row's log-sum-exp. That is -∞ for a row without weights.
  auto log_sum_exp() const { return largest() + log(total()); }

 private:
  Tile state_;
};

}  // namespace tilewright
