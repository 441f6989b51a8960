#pragma once

#include "tilewright/aicore/arch/listing.hpp"

namespace tilewright::aicore::detail {

/// Which fractals' worth of GM are in L2. It begins empty, and one stays until a whole cache of
/// others has come in since its last use.
class L2Cache {
 public:
  explicit L2Cache(const Listing& listing)
      : listing_(listing),
        capacity_(static_cast<std::uint32_t>(listing.chip.l2_megabytes * 1'000'000 /
                                             (fractal_lines * line_bytes))),
        arrivals_(capacity_),
        last_uses_(listing.arrays.size()) {}

  /// Whether what comes in now pushes something out.
  bool is_full() const { return arrivals_ >= 2 * capacity_; }

  /// From 0 to 1.
  double missing_share(const GlobalAccess& access) {
    Index missing = 0;
    const Index cells =
        for_each_cell(access, [&](std::uint32_t last_use) { missing += is_gone(last_use); });
    return real(missing) / real(cells);
  }

  void use(const GlobalAccess& access) {
    std::uint32_t missing = 0;
    for_each_cell(access, [&](std::uint32_t& last_use) {
      missing += is_gone(last_use);
      last_use = arrivals_;
    });
    arrivals_ += missing;
  }

 private:
  bool is_gone(std::uint32_t last_use) const { return arrivals_ - last_use >= capacity_; }

  /// Returns their number.
  template <class Function>
  Index for_each_cell(const GlobalAccess& access, const Function& function) {
    const GlobalArray& array = nth(listing_.arrays, access.array).array;
    const bool by_rows = runs_along_rows(array.first.format);
    const Index line = line_bytes / element_bytes(array.first.dtype);
    const auto cells_of = [&](Range rows, Range columns) {
      const auto cut = [](Range range, Index size) {
        return Range{range.begin / size, ceil_div(range.end(), size) - range.begin / size};
      };
      return std::pair(cut(by_rows ? rows : columns, fractal_lines),
                       cut(by_rows ? columns : rows, line));
    };
    const auto [all_across, all_along] = cells_of({0, array.first.layout.mode<0>().extent},
                                                  {0, array.first.layout.mode<1>().extent});
    std::vector<std::uint32_t>& cells = nth(last_uses_, access.array);
    cells.resize(
        static_cast<std::size_t>(array.batch.batch_count() * all_across.size * all_along.size));

    const auto [across, along] = cells_of(access.rows, access.columns);
    for (Index i = across.begin; i < across.end(); ++i) {
      std::uint32_t* const first =
          &nth(cells, (access.matrix * all_across.size + i) * all_along.size);
      for (Index j = along.begin; j < along.end(); ++j) function(first[j]);
    }
    return across.size * along.size;
  }

  const Listing& listing_;
  std::uint32_t capacity_;
  std::uint32_t arrivals_;  // It begins a cache past 0, which so means never.
  std::vector<std::vector<std::uint32_t>> last_uses_;
};

}  // namespace tilewright::aicore::detail
