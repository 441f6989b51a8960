#pragma once

#include "tilewright/aicore/arch/listing.hpp"

namespace tilewright::aicore::detail {

/// Tracks which parts of GM are in L2, in cells of one fractal's size. The cache starts empty. A
/// cell is evicted once a whole cache of other cells has been loaded since its last use.
class L2Cache {
 public:
  explicit L2Cache(const Listing& listing)
      : listing_(listing),
        capacity_(static_cast<std::uint32_t>(listing.chip.l2_megabytes * 1'000'000 /
                                             (fractal_lines * line_bytes))),
        loads_(capacity_),
        last_uses_(listing.arrays.size()) {}

  /// Returns whether loading a cell now evicts another.
  bool is_full() const { return loads_ >= 2 * capacity_; }

  /// Returns the fraction of the access's cells that are not in the cache.
  double missing_share(const GlobalAccess& access) {
    Index missing = 0;
    const Index cells =
        for_each_cell(access, [&](std::uint32_t last_use) { missing += is_evicted(last_use); });
    return real(missing) / real(cells);
  }

  /// Loads the access's cells, and marks them as just used.
  void use(const GlobalAccess& access) {
    std::uint32_t missing = 0;
    for_each_cell(access, [&](std::uint32_t& last_use) {
      missing += is_evicted(last_use);
      last_use = loads_;
    });
    loads_ += missing;
  }

 private:
  bool is_evicted(std::uint32_t last_use) const { return loads_ - last_use >= capacity_; }

  /// Calls `function(last_use)` for each cell that the access touches, and returns their number.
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
  std::uint32_t loads_;  // This count starts at `capacity_`, so a last use of 0 means never.
  std::vector<std::vector<std::uint32_t>> last_uses_;
};

}  // namespace tilewright::aicore::detail
