#pragma once

#include <optional>

#include "tilewright/block/inputs.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/pack.hpp"

namespace tilewright::block {

/// The K loop of one output block on a CPU.
///
/// For each K step it takes a panel of B, then sweeps the block's rows past it in strips. In the
/// last step each strip goes to the Sink, such as an epilogue::Writer, as soon as it is summed.
template <arch::Atom Atom, Element A, class Source, class Sink>
class MainLoop {
  using B = std::remove_const_t<typename Source::Value>;
  using Plain = arch::Plain<typename Atom::Target>;

 public:
  /// Everything is borrowed. `scratch` has `layout.bytes()` for this worker alone.
  MainLoop(const Array<const A>& a, const Products<Source>& b, const Sink& sink,
           const Blocking& blocking, const ScratchLayout& layout, std::byte* scratch)
      : a_(a), b_(b), sink_(sink), blocking_(blocking), layout_(layout), scratch_(scratch) {}

  /// Computes `region`. Near the end it calls `claim_next()` once, which gives the Region that this
  /// worker will do next, or nothing.
  template <class ClaimNext>
  void run(const Region& region, const ClaimNext& claim_next) const {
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

  void run_step(const Step& step, const std::optional<Step>& next) const {
    const auto b = b_tile(step);
    if (!blocking_.b_in_place) {
      using Operand = typename Atom::Operand;
      const auto panel = layout_.b_panel<Operand, Atom::depth>(scratch_, b.rows(), b.columns());
      tile::pack<Plain>(b, panel);
      sweep<Atom>(tile::Panels<const Operand, Atom::depth>(panel), step, next);
    } else if constexpr (std::same_as<Source, PackedSource<B>>) {
      sweep<Atom>(b, step, next);
    } else if (b.column_stride() == 1 || !has_contiguous_rows(b.transposed())) {
      sweep<arch::FloatAtom<Plain>>(tile::as_panels(as_row_major(b)), step, next);
    } else {
      sweep<arch::FloatAtom<Plain>>(as_row_major(b.transposed()).transposed(), step, next);
    }
  }

  template <class StepAtom, class Panel>
  void sweep(const Panel& panel, const Step& step, const std::optional<Step>& next) const {
    const Range rows{0, step.region.place.rows.size};
    const Index height = blocking_.strip_rows;
    tile::Lines next_b = tile::Lines::none();
    if (next && blocking_.prefetch != Prefetch::nothing) next_b = tile::Lines::of(b_tile(*next));

    for (Index row = 0; row < rows.size; row += height) {
      const Range strip = rows.part(row, height);
      const Region region = step.region.slice_rows(strip);
      tile::Lookahead ahead;
      if (next_b.count() > 0)
        ahead.add(next_b.take(ceil_div(next_b.count() * strip.size, rows.size - row)));
      if (blocking_.prefetch == Prefetch::everything) {
        if (step.last) sink_.prefetch(region.place, ahead);
        if (strip.end() < rows.size) {
          prefetch_strip(step, rows.part(strip.end(), height), ahead);
        } else if (next) {
          prefetch_strip(*next, Range{0, next->region.place.rows.size}.part(0, height), ahead);
        }
      }
      tile::multiply<StepAtom>(a_strip<typename StepAtom::Operand>(region), panel,
                               sums(step, step.product, strip), step.update, ahead);
      if (step.last && !sink_.holds_sums()) {
        sink_.template write<Plain>(
            {{sums(step, 0, strip), sums(step, step.product, strip)}, region.place});
      }
    }
  }

  void prefetch_strip(const Step& step, Range strip, tile::Lookahead& ahead) const {
    ahead.add(tile::Lines::of(a_.at(step.region.slice_rows(strip).a_place())));
    ahead.add(tile::Lines::of(Matrix<f32>(sums(step, step.product, strip))));
  }

  template <class Operand>
  RowMajor<const Operand> a_strip(const Region& region) const {
    const Matrix<const A> strip = a_.at(region.a_place());
    if constexpr (std::same_as<A, Operand>) {
      if (layout_.a_in_place()) return as_row_major(strip);
    }
    const auto copy = layout_.a_strip<Operand>(scratch_, strip.rows(), strip.columns());
    tile::pack<Plain>(strip, tile::as_panels(copy));
    return copy;
  }

  RowMajor<f32> sums(const Step& step, int product, Range strip) const {
    if (sink_.holds_sums()) return sink_.sums_at(step.region.place).slice_rows(strip);
    return layout_.sums(scratch_, product, strip, step.region.place.columns.size);
  }

  const Array<const A>& a_;
  const Products<Source>& b_;
  const Sink& sink_;
  const Blocking& blocking_;
  const ScratchLayout& layout_;
  std::byte* scratch_;
};

}  // namespace tilewright::block
