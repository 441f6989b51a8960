#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "tilewright/tile/panels.hpp"

namespace tilewright::tile {

/// The cache lines that a view covers, as evenly spaced runs of bytes. Each burst prefetches one
/// line from each of four streams, because a single stream gets less memory bandwidth.
class Lines {
 public:
  static constexpr Index streams = 4;
  static constexpr Index burst_bytes = streams * cache_line_bytes;

  /// Returns the lines of `matrix`, or none if it has no contiguous axis.
  template <class T>
  static Lines of(const Matrix<T>& matrix) {
    const Matrix<T> runs = matrix.column_stride() == 1 ? matrix : Matrix<T>(matrix.transposed());
    const Index count = runs.row_stride() == 0 ? std::min<Index>(runs.rows(), 1) : runs.rows();
    return {runs.data(), runs.column_stride() == 1 ? count : 0, runs.columns() * bytes_of<T>,
            runs.row_stride() * bytes_of<T>};
  }

  /// Returns the lines of packed panels. Each panel is one run.
  template <class T, Index Group>
  static Lines of(const Panels<T, Group>& panels) {
    return {panels.data(), ceil_div(panels.columns(), panel_width),
            round_up(panels.rows(), Group) * panel_width * bytes_of<T>,
            panels.column_mode().outer.stride * bytes_of<T>};
  }

  /// Returns the given `quarters` of four matrices: `first`, and three of its layout at `others`.
  template <class T>
  static Lines of_four(const RowMajor<const T>& first, const std::array<const T*, 3>& others,
                       Range quarters) {
    const bool contiguous = first.row_stride() == first.columns();
    const Index rows = contiguous ? 1 : ceil_div(first.rows(), streams);
    const Index length =
        contiguous ? ceil_div(first.rows() * first.columns(), streams) : first.columns();
    const auto address = [](const T* pointer) { return reinterpret_cast<Index>(pointer); };
    Lines lines;
    lines.step_ = first.row_stride() * bytes_of<T> / streams;
    lines.next_ = address(first.data()) +
                  quarters.begin * (contiguous ? length : rows * first.row_stride()) * bytes_of<T>;
    for (std::size_t i = 0; i < others.size(); ++i)
      lines.apart_[i] = address(others[i]) - address(first.data());
    lines.runs_ = streams * rows * (contiguous ? 1 : quarters.size);
    const Index bytes = length * (contiguous ? quarters.size : 1) * bytes_of<T>;
    lines.run_lines_ = ceil_div(lines.next_ % cache_line_bytes + bytes, cache_line_bytes);
    lines.run_end_ = lines.next_ + lines.run_lines_ * cache_line_bytes;
    return lines;
  }

  Lines() = default;

  Index bursts() const { return ceil_div(runs_, streams) * run_lines_; }

  /// Prefetches the next burst into L2, or L1 if IntoL1. Returns false if it was the last.
  template <bool IntoL1 = false>
  bool prefetch_burst() {
    TILEWRIGHT_UNROLL
    for (const Index address : {next_, next_ + apart_[0], next_ + apart_[1], next_ + apart_[2]}) {
      // NOLINTNEXTLINE(*-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, IntoL1 ? 3 : 2);
    }
    next_ += cache_line_bytes;
    if (next_ != run_end_) [[likely]] {
      return true;
    }
    // The last four runs may overlap earlier ones, so that nothing outside the view is fetched.
    runs_ -= streams;
    run_end_ += std::min(runs_, streams) * step_;
    next_ = run_end_ - run_lines_ * cache_line_bytes;
    return runs_ > 0;
  }

 private:
  Lines(const void* first, Index runs, Index run_bytes, Index run_stride)
      : next_(static_cast<Index>(reinterpret_cast<std::uintptr_t>(first))) {
    if (run_stride == run_bytes) run_bytes *= std::exchange(runs, std::min<Index>(runs, 1));
    const bool same_phase = runs == 1 || run_stride % cache_line_bytes == 0;
    const Index lead = same_phase ? next_ % cache_line_bytes : cache_line_bytes - 1;

    // One or two runs are cut into four streams.
    const Index cuts = runs == 1 ? 4 : runs == 2 ? 2 : 1;
    run_lines_ = run_bytes > 0 ? ceil_div(lead + run_bytes, cuts * cache_line_bytes) : 0;
    step_ = cuts > 1 ? run_lines_ * cache_line_bytes : run_stride;
    const Index far = runs == 2 || runs == 3 ? run_stride : 2 * step_;
    apart_ = {step_, far, step_ + far};
    runs_ = runs;
    run_end_ = next_ + run_lines_ * cache_line_bytes;
  }

  // These are integers and not pointers, because they may go slightly outside the array.
  Index next_;
  Index run_end_;

  Index step_;  // The bytes from one run to the next.
  std::array<Index, streams - 1> apart_;
  Index runs_;
  Index run_lines_;
};

/// Lines that will be needed soon. A multiply prefetches them at an even pace as it computes, so
/// that memory and arithmetic are busy at the same time.
class Lookahead {
 public:
  /// Lines beyond the queue's capacity are simply not prefetched.
  void add(const Lines& lines) {
    if (lines.bursts() == 0 || size_ == queue_.size()) return;
    queue_[size_++] = lines;
    bursts_ += lines.bursts();
  }

  void clear() {
    bursts_ = bursts_per_pause_ = 0;
    next_ = size_ = 0;
  }

  /// Spreads the prefetches over `loops` loops of `steps` steps. Call it once, after the last
  /// `add`. Every loop then pauses at the same steps, which keeps its branches predictable.
  void spread_over(Index loops, Index steps, Index granule) {
    interval_ = round_up(steps, granule);
    if (bursts_ == 0 || loops == 0 || steps == 0) return;
    const Index bursts_per_loop = ceil_div(bursts_, loops);
    interval_ = std::max(granule, round_down(steps / bursts_per_loop, granule));
    bursts_per_pause_ = ceil_div(bursts_per_loop, ceil_div(steps, interval_));
    current_ = queue_[next_++];
  }

  /// The steps between two pauses: a multiple of the granule.
  Index interval() const { return interval_; }

  /// Issues the prefetches that are due. A multiply calls this once in each interval.
  void pause() {
    for (Index burst = 0; burst < bursts_per_pause_; ++burst) {
      if (current_.prefetch_burst()) [[likely]] {
        continue;
      }
      if (next_ == size_) {
        bursts_per_pause_ = 0;
      } else {
        current_ = queue_[next_++];
      }
    }
  }

 private:
  Lines current_;
  Index interval_ = 0;
  Index bursts_per_pause_ = 0;
  Index bursts_ = 0;
  std::size_t next_ = 0;
  std::size_t size_ = 0;
  std::array<Lines, 8> queue_;
};

}  // namespace tilewright::tile
