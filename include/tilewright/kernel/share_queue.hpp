#pragma once

#include <atomic>
#include <limits>

#include "tilewright/runtime/executor.hpp"

// How a launch's shares reach its workers. Each worker is dealt the same ones every time, and has a
// counter of its own. One that has finished takes over from a few others, so a slow core does
// less, and no counter is shared by all.

namespace tilewright::kernel::detail {

enum class Dealing : std::uint8_t {
  in_turn,    ///< Consecutive shares run at the same time, as swizzles and sorted blocks need.
  in_ranges,  ///< A worker's shares are consecutive, so that it reads one slice of the weights.
};

/// The shares that one worker is dealt.
struct Hand {
  Index first = 0;
  Index step = 1;
  Index size = 0;

  Index operator[](Index number) const { return first + number * step; }
};

struct Deal {
  Index shares;
  int workers;
  Dealing dealing;

  Hand hand(int worker) const {
    if (dealing == Dealing::in_turn) return {worker, workers, ceil_div(shares - worker, workers)};
    const Range own = tasks_of(worker, workers, shares);
    return {own.begin, 1, own.size};
  }

  Index owner_of(Index share) const {
    return dealing == Dealing::in_turn ? share % workers : share * workers / shares;
  }
};

/// One worker's view of the shares that have not been claimed.
class ShareQueue {
 public:
  static constexpr Index none = std::numeric_limits<Index>::max();

  /// Counters are needed only if a worker has a share that another could take.
  static Index bytes(const Deal& deal) {
    return deal.workers > 1 && deal.shares > deal.workers ? deal.workers * cache_line_bytes : 0;
  }

  /// Claims the worker's first share, and offers its others. `counters` must begin as zeros, and
  /// are so again once every worker has been given `none`.
  ShareQueue(const Deal& deal, int worker, std::byte* counters)
      : deal_(deal), worker_(worker), own_(deal.hand(worker)), counters_(counters) {
    if (bytes(deal) == 0) counters_ = nullptr;
    if (counters_ != nullptr) unclaimed(worker).store(own_.size - 1, std::memory_order_relaxed);
  }

  /// Makes the queue of a chip's core, which shares nothing.
  explicit ShareQueue(const Hand& own) : own_(own) {}

  Index first() const { return own_.first; }

  /// Returns the worker's next share, or else one of a worker whose number differs in one bit. The
  /// nearest come first: those are on the same core, and then on the same NUMA node.
  Index claim() {
    if (counters_ == nullptr) return ++claimed_ < own_.size ? own_[claimed_] : none;
    for (; bit_ < deal_.workers; bit_ = std::max(2 * bit_, 1)) {
      const int owner = worker_ ^ bit_;
      if (owner >= deal_.workers) continue;
      const std::atomic_ref<Index> counter = unclaimed(owner);
      // Others take from the far end of a range, so that its owner goes on reading in order.
      const bool takes_last =
          bit_ > 0 && deal_.dealing == Dealing::in_ranges && deal_.shares < 1 << 20;
      for (Index seen = counter.load(std::memory_order_relaxed); seen > 0;) {
        const Index left = seen % one_taken;
        const Index next = left == 1 ? 0 : seen - 1 + (takes_last ? one_taken : 0);
        if (!counter.compare_exchange_weak(seen, next, std::memory_order_relaxed)) continue;
        const Hand hand = bit_ == 0 ? own_ : deal_.hand(owner);
        return hand[hand.size - seen / one_taken - (takes_last ? 1 : left)];
      }
    }
    return none;
  }

 private:
  /// A counter holds the shares that are left, plus this for each that was taken from the far end.
  static constexpr Index one_taken = Index{1} << 42;

  std::atomic_ref<Index> unclaimed(int worker) const {
    return std::atomic_ref(*reinterpret_cast<Index*>(counters_ + worker * cache_line_bytes));
  }

  Deal deal_{};
  int worker_ = 0;
  int bit_ = 0;
  Hand own_;
  Index claimed_ = 0;
  std::byte* counters_ = nullptr;
};

}  // namespace tilewright::kernel::detail
