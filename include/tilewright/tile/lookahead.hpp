#pragma once

#include <array>
#include <cstdint>

#include "tilewright/tile/panels.hpp"

namespace tilewright::tile {

/// The cache lines under a view: evenly spaced runs of consecutive lines.
class Lines {
 public:
  static constexpr Index bytes = 64;

  static Lines none() { return {nullptr, 0, 0, 0}; }

  /// None, if the matrix has no contiguous axis.
  template <class T>
  static Lines of(const Matrix<T>& matrix) {
    const Matrix<T> runs = matrix.column_stride() == 1 ? matrix : Matrix<T>(matrix.transposed());
    if (runs.column_stride() != 1) return none();
    return {runs.data(), runs.row_stride() == 0 ? 1 : runs.rows(), runs.columns() * bytes_of<T>,
            runs.row_stride() * bytes_of<T>};
  }

  /// Packed panels: each is one run.
  template <class T, Index Group>
  static Lines of(const Panels<T, Group>& panels) {
    return {panels.data(), ceil_div(panels.columns(), panel_width),
            round_up(panels.rows(), Group) * panel_width * bytes_of<T>,
            panels.column_mode().outer.stride * bytes_of<T>};
  }

  Lines() = default;

  Index count() const { return count_; }

  /// Removes and returns the first `wanted` lines, or all that are left.
  Lines take(Index wanted) {
    Lines front = *this;
    front.count_ = std::min(wanted, count_);
    count_ -= front.count_;
    if (count_ > 0) {
      const Index position = skipped_ + front.count_;
      run_ += position / run_lines_ * run_stride_;
      skipped_ = position % run_lines_;
    }
    return front;
  }

 private:
  friend class Lookahead;

  Lines(const void* first, Index runs, Index run_bytes, Index run_stride)
      : run_(static_cast<Index>(reinterpret_cast<std::uintptr_t>(first))),
        run_stride_(run_stride),
        skipped_(0) {
    const Index misalignment = run_stride % bytes == 0 ? run_ % bytes : bytes - 1;
    run_lines_ = ceil_div(run_bytes + misalignment, bytes);
    count_ = run_bytes > 0 ? runs * run_lines_ : 0;
  }

  Index run_;  // An address. Not a pointer, as it may stray outside the array.
  Index run_stride_;
  Index run_lines_;
  Index skipped_;
  Index count_;
};

/// Lines that will be needed soon. A multiply prefetches them at an even pace as it computes, so
/// that memory and arithmetic are busy at the same time.
class Lookahead {
 public:
  /// Lines beyond the queue's capacity are simply not prefetched.
  void add(const Lines& lines) {
    if (lines.count() == 0 || size_ == queue_.size()) return;
    queue_[size_++] = lines;
    total_ += lines.count();
  }

  /// Call once, after the last `add`: the lines are spread over `work` units.
  void spread_over(Index work) {
    if (total_ == 0 || work == 0) return;
    pace_ = ceil_div(total_ * line_cost, work);
    open_run();
  }

  /// Reports `work` units done.
  void advance(Index work) {
    for (credit_ += pace_ * work; credit_ > 0; credit_ -= line_cost) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);  // NOLINT(*-no-int-to-ptr)
      next_ += Lines::bytes;
      if (next_ == run_end_) [[unlikely]] {
        open_run();
      }
    }
  }

 private:
  static constexpr Index line_cost = 4096;

  void open_run() {
    if (current_ == size_) {
      pace_ = credit_ = 0;
      return;
    }
    Lines& lines = queue_[current_];
    const Index length = std::min(lines.run_lines_ - lines.skipped_, lines.count_);
    next_ = lines.run_ + lines.skipped_ * Lines::bytes;
    run_end_ = next_ + length * Lines::bytes;
    lines.run_ += lines.run_stride_;
    lines.skipped_ = 0;
    lines.count_ -= length;
    if (lines.count_ == 0) ++current_;
  }

  Index pace_ = 0;
  Index credit_ = 0;
  Index next_ = 0;
  Index run_end_ = 0;
  Index total_ = 0;
  std::size_t current_ = 0;
  std::size_t size_ = 0;
  std::array<Lines, 8> queue_;
};

}  // namespace tilewright::tile
