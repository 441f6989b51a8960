#pragma once

#include "tilewright/core/function_ref.hpp"
#include "tilewright/epilogue/rows.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"
#include "tilewright/runtime/timeline.hpp"
#include "tilewright/tile/panels.hpp"
#include "tilewright/tile/row.hpp"

namespace tilewright::block::detail {

/// How the feed-forward loop is to run.
struct FeedForwardBlocking {
  Index input_size = 0;
  Index inner_size = 0;  ///< The intermediate's.
  Index output_size = 0;
  bool gated = false;
  DType operand = DType::f32;  ///< What the products take as A.

  Index rows = 1;   ///< Tokens to a block.
  Index step = 1;   ///< Columns of the intermediate to a K step, by which a block may be split.
  Index width = 1;  ///< The most that are computed at once: whole steps.

  Index steps() const { return std::max<Index>(ceil_div(inner_size, step), 1); }
  Range columns_of(Range k_steps) const {
    return Range{0, inner_size}.part(k_steps.begin * step, k_steps.size * step);
  }
};

enum class Role : std::uint8_t { gate, up, down };

/// One product that the loop asks for, with the part of a layer's weights that belongs to some
/// columns of the intermediate.
struct Projection {
  Role role;
  Range inner;
  AnyArray a;

  /// For gate and up, a panel's width before them may be overwritten too.
  RowMajor<f32> sums;
  bool adds;
};

/// The loop of one block of tokens over tiles of the intermediate. It is the K loop of the down
/// product, whose A is made a tile at a time from the gate's and up's products.
class FeedForwardLoop {
  using Phase = tilewright::detail::Phase;

 public:
  FeedForwardLoop(const FeedForwardBlocking& size, tilewright::detail::ScratchAllocator& memory)
      : size_(size),
        tokens_(take(memory, size.input_size, size.operand)),
        gates_(take(memory, size.gated ? tile::panel_width + size.width : 0, DType::f32)),
        ups_(take(memory, tile::panel_width + size.width, DType::f32)),
        narrow_(take(memory, size.operand != DType::f32 ? size.width : 0, size.operand)) {}

  /// Where the block's token number `row` is to be packed.
  tile::OutputRow token(Index row) const { return {tokens_, {}, row}; }

  /// Sets `sums` to, or adds to them, what `inner` contributes for the packed tokens. The gate's
  /// places have `expert` as their batch.
  void run(Index expert, Range inner, const RowMajor<f32>& sums, bool adds,
           FunctionRef<void(const Projection&)> project, epilogue::detail::Apply gate,
           tilewright::detail::Tracer tracer) const {
    const Index rows = sums.rows();
    const Index steps = ceil_div(inner.size, size_.step);
    const Index width =
        ceil_div(steps, ceil_div(std::max<Index>(inner.size, 1), size_.width)) * size_.step;
    Index first = 0;
    do {
      const Range own = inner.part(first, width);
      const RowMajor<f32> ups = sums_in(ups_, rows, own.size);
      const RowMajor<f32> gates = size_.gated ? sums_in(gates_, rows, own.size) : ups;
      const AnyOutput hidden =
          size_.operand == DType::f32 ? AnyOutput(ups) : corner(narrow_, rows, own.size);
      if (own.size > 0) {
        const AnyArray tokens = corner(tokens_, rows, size_.input_size);
        if (size_.gated) project({Role::gate, own, tokens, gates, false});
        project({Role::up, own, tokens, ups, false});
        tracer.enter(Phase::epilogue);
        const Place place{{expert}, {0, rows}, own};
        gate({{gates, ups}, place}, Span::whole(hidden).seen_at(place));
      }
      project({Role::down, own, hidden, sums, adds || first > 0});
    } while ((first += width) < inner.size);
  }

 private:
  using Span = tile::detail::OutputSpan;

  AnyOutput take(tilewright::detail::ScratchAllocator& memory, Index columns, DType dtype) const {
    return take_rows(memory, size_.rows, columns, dtype);
  }

  static AnyOutput corner(const AnyOutput& array, Index rows, Index columns) {
    return *Span{array, {0, rows}, {0, columns}}.matrix();
  }

  static RowMajor<f32> sums_in(const AnyOutput& array, Index rows, Index columns) {
    return row_major(static_cast<f32*>(array.data()) + tile::panel_width, rows, columns,
                     array.layout().stride(1));
  }

  const FeedForwardBlocking& size_;
  AnyOutput tokens_;
  AnyOutput gates_;
  AnyOutput ups_;
  AnyOutput narrow_;
};

}  // namespace tilewright::block::detail
