#pragma once

#include <optional>
#include <utility>

#include "tilewright/block/panel_ring.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/block/sum_slots.hpp"
#include "tilewright/tile/copies.hpp"
#include "tilewright/tile/multiply_along_k.hpp"

namespace tilewright::block::detail {

/// What one worker brings to a main loop. Everything is borrowed.
struct Station {
  std::byte* scratch;      ///< For this worker alone, as the ScratchLayout divides it.
  PanelRing* shared_ring;  ///< Null unless the launch has one.
  Index group;             ///< Tells this product's panels from others' in the ring.
  Tracer tracer;
};

/// The K loop of one output block on a CPU.
///
/// For each K step it takes a panel of B, then sweeps the block's rows past it in strips. In the
/// last step the sums go to the Sink, such as an epilogue's Writer, a few at a time while they are
/// still in cache.
template <arch::Atom Atom, Element A, class Source, class Sink, class Copies>
class MainLoop {
  using B = std::remove_const_t<typename Source::Value>;
  using Operand = typename Atom::Operand;
  using Plain = arch::Plain<typename Atom::Target>;
  static constexpr bool packed = std::same_as<Source, PackedSource<B>>;

 public:
  /// Everything is borrowed.
  MainLoop(const Array<const A>& a, const Products<Source>& b, const Sink& sink,
           const Blocking& blocking, const ScratchLayout& layout, const Station& station)
      : a_(a),
        b_(b),
        sink_(sink),
        blocking_(blocking),
        layout_(layout),
        station_(station),
        own_ring_(std::span(own_slots_).first(layout.own_panels()), station.scratch,
                  layout.panel_bytes()),
        panels_(shares_panels() ? *station.shared_ring : own_ring_, shares_panels()) {}

  /// Does `task`. Near the end it calls `claim_next()` once, which gives the Task that this worker
  /// will do next, or nothing.
  void run(const Task& task, FunctionRef<const Task*()> claim_next) {
    const Index count = steps_in(task) * b_.count;
    Step step = step_of(task, 0);
    for (Index number = 1; number < count; ++number) {
      const Step next = step_of(task, number);
      run_step(step, &next, false);
      step = next;
    }
    const Task* const following = claim_next();
    if (following == nullptr) return run_step(step, nullptr, task.finishes);
    const Step next = step_of(*following, 0);
    run_step(step, &next, task.finishes);
  }

  /// Finishes the block at `place` from the sums of its pieces.
  void reduce(const Place& place, const SumSlots& sums, Range slots) const {
    const Sums first = sums[slots.begin];
    const Region region{place, {}};
    for_each_part(place, finished_columns(blocking_), [&](const Piece& part) {
      station_.tracer.enter(Phase::reduce);
      if (sink_.holds_sums()) {
        return sums.add_up<Plain>(slots, 0, part, part.of(sink_.sums_at(place)));
      }
      sums.add_up<Plain>(slots, 0, part, part.of(first[0]));
      if (b_.count > 1) sums.add_up<Plain>(slots, 1, part, part.of(first[1]));
      finish({{part.of(first[0]), part.of(first[1])}, region.slice(part).place});
    });
  }

 private:
  /// One K step of one product.
  struct Step {
    Region region;
    int product;
    tile::Update update;
    const Sums* kept;
  };

  bool shares_panels() const { return blocking_.staging == Staging::shared_ring; }

  /// K = 0 has one too, so that the output is written.
  Index steps_in(const Task& task) const {
    return std::max<Index>(ceil_div(task.region.depth.size, blocking_.block.k), 1);
  }

  Step step_of(const Task& task, Index number) const {
    const Index turn = b_.count > 1 ? number / 2 : number;
    const Index position = task.first_step == 0 ? turn : (turn + task.first_step) % steps_in(task);
    return {{task.region.place,
             task.region.depth.part(position * blocking_.block.k, blocking_.block.k)},
            b_.count > 1 ? static_cast<int>(number % 2) : 0,
            turn == 0 && !task.continues ? tile::Update::overwrite : layout_.update(),
            task.sums ? &*task.sums : nullptr};
  }

  auto b_tile(const Step& step) const { return b_[step.product].at(step.region.b_place()); }

  PanelKey key_of(const Step& step) const {
    return {station_.group, step.product, step.region.b_place()};
  }

  auto b_panel(const Step& step, std::byte* memory) const {
    return layout_.b_panel<Operand, Atom::depth>(memory, step.region.depth.size,
                                                 step.region.place.columns.size);
  }

  auto packer(const Step& step) const {
    return [this, &step](std::byte* memory, Range portion) {
      const auto b = b_tile(step);
      const Piece piece = piece_of(b, portion);
      if (piece.empty()) return;
      station_.tracer.enter(Phase::pack);
      Copies::template panel<Plain>(piece.of(b), piece.of(b_panel(step, memory)));
    };
  }

  void run_step(const Step& step, const Step* next, bool last) {
    const bool finishing = last && !sink_.holds_sums();
    if constexpr (packed) {
      sweep<Atom>(b_tile(step), step, next, finishing);
    } else if (blocking_.staging != Staging::in_place) {
      std::byte* const memory = panels_.take(key_of(step), packer(step), station_.tracer);
      sweep<Atom>(tile::Panels<const Operand, Atom::depth>(b_panel(step, memory)), step, next,
                  finishing);
    } else if (layout_.b_by_columns()) {
      sweep<arch::FloatAtom<Plain>>(as_row_major(b_tile(step).transposed()).transposed(), step,
                                    next, finishing);
    } else {
      sweep<arch::FloatAtom<Plain>>(tile::as_panels(as_row_major(b_tile(step))), step, next,
                                    finishing);
    }
  }

  template <class Function>
  void for_each_part(const Place& place, Index width, const Function& function) const {
    const Range rows{0, place.rows.size};
    const Range columns{0, place.columns.size};
    const Index height = finished_rows(blocking_);
    for (Index row = 0; row < rows.size; row += height) {
      for (Index column = 0; column < columns.size; column += width) {
        function(Piece{rows.part(row, height), columns.part(column, width)});
      }
    }
  }

  template <class StepAtom, class Panel>
  void sweep(const Panel& panel, const Step& step, const Step* next, bool finishing) {
    const Place& place = step.region.place;
    Progress progress{place.rows.size * place.columns.size};
    const Index width = finishing ? finished_columns(blocking_) : place.columns.size;

    for_each_part(place, width, [&](const Piece& part) {
      for (Index offset = 0; offset < part.rows.size; offset += blocking_.strip_rows) {
        const Piece strip{part.rows.part(offset, blocking_.strip_rows), part.columns};
        const Region region = step.region.slice(strip);
        const Range portion = progress.advance(strip);
        tile::Lookahead ahead;
        if (blocking_.prefetch) {
          if (next != nullptr) prefetch(*next, portion, ahead);
          if (finishing) sink_.prefetch(region.place, ahead);
        }
        const auto left = a_strip<typename StepAtom::Operand>(region);
        station_.tracer.enter(Phase::multiply);
        tile::multiply<StepAtom>(left, panel.slice_columns(strip.columns),
                                 sums(step, step.product, strip), step.update, ahead);
        if constexpr (!packed) {
          if (next != nullptr && panel_count(blocking_) > 1) {
            panels_.prepare(key_of(*next), portion.end(), packer(*next));
          }
        }
      }
      if (!finishing) return;
      finish(
          {{sums(step, 0, part), sums(step, step.product, part)}, step.region.slice(part).place});
    });
  }

  void prefetch(const Step& next, Range portion, tile::Lookahead& ahead) const {
    const auto b = b_tile(next);
    const Piece coming = piece_of(b, portion);
    if (!coming.empty()) ahead.add(tile::Lines::of(coming.of(b)));
  }

  void finish(const epilogue::Tile& tile) const {
    station_.tracer.enter(Phase::epilogue);
    sink_.template write<Plain>(tile);
  }

  /// A copy is kept for as long as the same strip is asked for.
  template <class T>
  RowMajor<const T> a_strip(const Region& region) {
    const Place place = region.a_place();
    const Matrix<const A> strip = a_.at(place);
    if constexpr (std::same_as<A, T>) {
      if (layout_.a_in_place()) return as_row_major(strip);
    }
    const auto copy = layout_.a_strip<T>(station_.scratch, strip.rows(), strip.columns());
    if (std::exchange(copied_a_, place) != place) {
      station_.tracer.enter(Phase::pack);
      Copies::template strip<Plain>(strip, tile::as_panels(copy));
    }
    return copy;
  }

  RowMajor<f32> sums(const Step& step, int product, const Piece& part) const {
    if (step.kept != nullptr) return part.of((*step.kept)[static_cast<std::size_t>(product)]);
    if (sink_.holds_sums()) return part.of(sink_.sums_at(step.region.place));
    return layout_.sums(station_.scratch, product, part.rows, part.columns);
  }

  const Array<const A>& a_;
  const Products<Source>& b_;
  const Sink& sink_;
  const Blocking& blocking_;
  const ScratchLayout& layout_;
  Station station_;
  Place copied_a_;
  std::array<PanelSlot, 2> own_slots_;
  PanelRing own_ring_;
  PanelHolder panels_;
};

}  // namespace tilewright::block::detail
