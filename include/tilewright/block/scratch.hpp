#pragma once

#include "tilewright/block/blocking.hpp"
#include "tilewright/block/tail_columns.hpp"
#include "tilewright/epilogue/epilogue.hpp"

namespace tilewright::block::detail {

/// Where one worker keeps its copies and sums. Parts that a Blocking does not need take no room.
class ScratchLayout {
 public:
  ScratchLayout() = default;

  ScratchLayout(const Workload& work, const Blocking& blocking, const Machine& machine)
      : tail_columns_(work, machine) {
    const DType operand = machine.operand;
    const auto [m, n, k] = blocking.block;
    const Index strip_rows = std::min(m, blocking.strip_rows);

    // Only the f32 atom reads B in the caller's layout, and only a copy can pad an odd K to a pair.
    const bool unpacked =
        blocking.staging == Staging::in_place && work.b.storage != Storage::panels;
    a_in_place_ =
        !blocking.copy_a && work.a.storage == Storage::rows &&
        work.a.dtype == (unpacked ? DType::f32 : operand) &&
        ((work.b.dtype != DType::bf16 && operand != DType::bf16) || work.shape.k % 2 == 0);
    if (work.encoding || work.converts_a()) a_in_place_ = work.converts_a();
    a_stride_ = padded(k);
    b_by_columns_ = work.b.storage == Storage::columns;
    update_ = tile::detail::update_for(work.batch_invariant);

    // Sums that one pass finishes need only last until the epilogue.
    const bool keeps_block_sums = k < work.shape.k || work.products > 1;
    sums_columns_ = keeps_block_sums ? n : finished_columns(blocking);
    sums_stride_ = padded(sums_columns_);
    sums_rows_ = keeps_block_sums ? m : std::min(m, finished_rows(blocking));

    panel_depth_ = k;
    panel_bytes_ = with_element(operand, [&]<class T>(T) {
      return tile::packed_bytes<T, tile::packed_group<T>>(blocking.block.k, blocking.block.n);
    });
    own_panels_ = blocking.staging == Staging::shared_ring ? 0 : panel_count(blocking);
    a_offset_ = own_panels_ * panel_bytes_;
    sums_offset_ = a_offset_ + (a_in_place_ ? 0 : strip_rows * a_stride_ * bytes_of<f32>);
    bytes_ =
        sums_offset_ +
        (work.output_holds_sums ? 0 : work.products * sums_rows_ * sums_stride_ * bytes_of<f32>);
  }

  /// The total size, which is a whole number of cache lines.
  Index bytes() const { return bytes_; }

  /// The worker's own panels come first.
  std::size_t own_panels() const { return static_cast<std::size_t>(own_panels_); }
  Index panel_bytes() const { return panel_bytes_; }

  // How the loop reads what it does not copy.
  bool a_in_place() const { return a_in_place_; }
  bool b_by_columns() const { return b_by_columns_; }
  const TailColumns& tail_columns() const { return tail_columns_; }
  tile::Update update() const { return update_; }

  /// Views a staged panel. A shallower step keeps the block's stride, as its own may be longer.
  template <class T, Index Group>
  tile::Panels<T, Group> b_panel(std::byte* memory, Index depth, Index columns) const {
    T* const data = reinterpret_cast<T*>(memory);
    return tile::packed_panels<Group>(data, panel_depth_, columns).slice_rows({0, depth});
  }

  template <class T>
  RowMajor<T> a_strip(std::byte* scratch, Index rows, Index depth) const {
    return row_major(reinterpret_cast<T*>(scratch + a_offset_), rows, depth, a_stride_);
  }

  /// `rows` and `columns` count from the block's first.
  RowMajor<f32> sums(std::byte* scratch, int product, Range rows, Range columns) const {
    const auto all = row_major(reinterpret_cast<f32*>(scratch + sums_offset_),
                               max_products * sums_rows_, sums_columns_, sums_stride_);
    return all.slice({product * sums_rows_ + rows.begin % sums_rows_, rows.size},
                     {columns.begin % sums_columns_, columns.size});
  }

 private:
  /// Rounds up to whole vectors, avoiding strides that put a strip's rows in the same cache sets.
  static Index padded(Index columns) {
    const Index whole = round_up(columns, tile::panel_width);
    return whole % 512 == 0 ? whole + tile::panel_width : whole;
  }

  bool a_in_place_ = false;
  bool b_by_columns_ = false;
  TailColumns tail_columns_;
  tile::Update update_ = tile::Update::accumulate;
  Index own_panels_ = 0;
  Index panel_depth_ = 0;
  Index panel_bytes_ = 0;
  Index a_offset_ = 0;
  Index a_stride_ = 0;
  Index sums_offset_ = 0;
  Index sums_stride_ = 0;
  Index sums_rows_ = 0;
  Index sums_columns_ = 0;
  Index bytes_ = 0;
};

}  // namespace tilewright::block::detail
