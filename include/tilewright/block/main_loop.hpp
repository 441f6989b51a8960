#pragma once

#include <optional>
#include <utility>

#include "tilewright/block/inputs.hpp"
#include "tilewright/block/piece.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/pack.hpp"

namespace tilewright::block::detail {

/// The K loop of one output block on a CPU.
///
/// For each K step it takes a panel of B, then sweeps the block's rows past it in strips. In the
/// last step the sums go to the Sink, such as an epilogue's Writer, a few at a time while they are
/// still in cache.
template <arch::Atom Atom, Element A, class Source, class Sink>
class MainLoop {
  using B = std::remove_const_t<typename Source::Value>;
  using Plain = arch::Plain<typename Atom::Target>;
  static constexpr bool packed = std::same_as<Source, PackedSource<B>>;

 public:
  /// Everything is borrowed. `scratch` has `layout.bytes()` for this worker alone.
  MainLoop(const Array<const A>& a, const Products<Source>& b, const Sink& sink,
           const Blocking& blocking, const ScratchLayout& layout, std::byte* scratch)
      : a_(a), b_(b), sink_(sink), blocking_(blocking), layout_(layout), scratch_(scratch) {}

  /// Computes `region`. Near the end it calls `claim_next()` once, which gives the Region that this
  /// worker will do next, or nothing.
  template <class ClaimNext>
  void run(const Region& region, const ClaimNext& claim_next) {
    for (Step step = step_of(region, 0, 0);;) {
      if (step.last) {
        const std::optional<Region>& next = claim_next();
        return run_step(step, next ? std::optional(step_of(*next, 0, 0)) : std::nullopt);
      }
      const Index offset = step.region.depth.begin - region.depth.begin;
      const Step next = step.product + 1 < b_.count
                            ? step_of(region, offset, step.product + 1)
                            : step_of(region, offset + blocking_.block.k, 0);
      run_step(step, next);
      step = next;
    }
  }

 private:
  /// One K step of one product. K = 0 has one too, so that the output is written.
  struct Step {
    Region region;
    int product;
    tile::Update update;
    bool last;
  };

  Step step_of(const Region& region, Index offset, int product) const {
    const Range depth = region.depth.part(offset, blocking_.block.k);
    return {{region.place, depth},
            product,
            offset == 0 ? tile::Update::overwrite : tile::Update::accumulate,
            depth.end() == region.depth.end() && product + 1 == b_.count};
  }

  auto b_tile(const Step& step) const { return b_[step.product].at(step.region.b_place()); }

  auto b_panel(const Step& step, int buffer) const {
    return layout_.b_panel<typename Atom::Operand, Atom::depth>(
        scratch_, buffer, step.region.depth.size, step.region.place.columns.size);
  }

  void run_step(const Step& step, const std::optional<Step>& next) {
    const auto b = b_tile(step);
    if constexpr (packed) {
      sweep<Atom>(b, step, next);
    } else if (blocking_.staging != Staging::in_place) {
      const auto panel = b_panel(step, buffer_);
      if (!packed_ahead_) tile::pack<Plain>(b, panel);
      sweep<Atom>(tile::Panels<const typename Atom::Operand, Atom::depth>(panel), step, next);
      packed_ahead_ = blocking_.staging == Staging::two_buffers;
      if (packed_ahead_) buffer_ = 1 - buffer_;
    } else if (b.column_stride() == 1 || !has_contiguous_rows(b.transposed())) {
      sweep<arch::FloatAtom<Plain>>(tile::as_panels(as_row_major(b)), step, next);
    } else {
      sweep<arch::FloatAtom<Plain>>(as_row_major(b.transposed()).transposed(), step, next);
    }
  }

  template <class StepAtom, class Panel>
  void sweep(const Panel& panel, const Step& step, const std::optional<Step>& next) {
    const Range rows{0, step.region.place.rows.size};
    const Range columns{0, step.region.place.columns.size};
    const bool finishing = step.last && !sink_.holds_sums();
    const Index height = blocking_.finished_rows();
    const Index width = finishing ? blocking_.finished_columns() : columns.size;
    Progress progress{rows.size * columns.size};

    for (Index row = 0; row < rows.size; row += height) {
      for (Index column = 0; column < columns.size; column += width) {
        const Piece part{rows.part(row, height), columns.part(column, width)};
        for (Index offset = 0; offset < part.rows.size; offset += blocking_.strip_rows) {
          const Piece strip{part.rows.part(offset, blocking_.strip_rows), part.columns};
          const Region region = step.region.slice(strip);
          const Piece coming = next ? progress.advance(strip, b_tile(*next)) : Piece{};
          tile::Lookahead ahead;
          if (blocking_.prefetch) {
            if (!coming.empty()) ahead.add(tile::Lines::of(coming.of(b_tile(*next))));
            if (finishing) sink_.prefetch(region.place, ahead);
          }
          tile::multiply<StepAtom>(a_strip<typename StepAtom::Operand>(region),
                                   panel.slice_columns(strip.columns),
                                   sums(step, step.product, strip), step.update, ahead);
          if (!coming.empty()) pack_ahead(*next, coming);
        }
        if (finishing) finish(step, part);
      }
    }
  }

  void pack_ahead(const Step& next, const Piece& piece) const {
    if constexpr (!packed) {
      if (blocking_.staging != Staging::two_buffers) return;
      tile::pack<Plain>(piece.of(b_tile(next)), piece.of(b_panel(next, 1 - buffer_)));
    }
  }

  void finish(const Step& step, const Piece& part) const {
    sink_.template write<Plain>(
        {{sums(step, 0, part), sums(step, step.product, part)}, step.region.slice(part).place});
  }

  /// A copy is kept for as long as the same strip is asked for.
  template <class Operand>
  RowMajor<const Operand> a_strip(const Region& region) {
    const Place place = region.a_place();
    const Matrix<const A> strip = a_.at(place);
    if constexpr (std::same_as<A, Operand>) {
      if (layout_.a_in_place()) return as_row_major(strip);
    }
    const auto copy = layout_.a_strip<Operand>(scratch_, strip.rows(), strip.columns());
    if (std::exchange(copied_a_, place) != place) tile::pack<Plain>(strip, tile::as_panels(copy));
    return copy;
  }

  RowMajor<f32> sums(const Step& step, int product, const Piece& part) const {
    if (sink_.holds_sums()) return part.of(sink_.sums_at(step.region.place));
    return layout_.sums(scratch_, product, part.rows, part.columns);
  }

  const Array<const A>& a_;
  const Products<Source>& b_;
  const Sink& sink_;
  const Blocking& blocking_;
  const ScratchLayout& layout_;
  std::byte* scratch_;
  Place copied_a_;
  int buffer_ = 0;
  bool packed_ahead_ = false;
};

}  // namespace tilewright::block::detail
