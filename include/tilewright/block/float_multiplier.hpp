#pragma once

#include "tilewright/block/multiplier.hpp"
#include "tilewright/tile/copies.hpp"
#include "tilewright/tile/multiply_along_k.hpp"
#include "tilewright/tile/multiply_bf16.hpp"
#include "tilewright/tile/multiply_two_streams.hpp"

namespace tilewright::block::detail {

/// The Multiplier for floating-point operands. B is prepacked, staged or read in place. The tail
/// columns of a staged B are also read in place.
template <arch::Atom Atom, Element A, class Source, class Copies>
class FloatMultiplier final : public Multiplier {
  using B = std::remove_const_t<typename Source::Value>;
  using Operand = typename Atom::Operand;
  using Plain = arch::Plain<typename Atom::Target>;
  static constexpr bool packed = std::same_as<Source, PackedSource<B>>;
  /// A narrow tile gains nothing from a widened copy of packed weights. It reads them in place even
  /// if a policy stages them, which spares compiling a second set of tiles.
  static constexpr bool may_stage = !packed || (Atom::depth == 1 && !std::same_as<B, f32> &&
                                                tile::tile_width<Atom> > tile::panel_width);
  static constexpr bool may_take_two_streams = packed && !arch::HasMatrixUnit<Atom> &&
                                               Atom::Target::Vector::lanes == tile::panel_width &&
                                               (Atom::depth == 1 || std::same_as<B, Operand>);

 public:
  /// Everything is borrowed.
  FloatMultiplier(const Array<const A>& a, const Products<Source>& b, const Blocking& blocking,
                  const ScratchLayout& layout, const WorkerContext& worker_context)
      : a_(a),
        b_(b),
        blocking_(blocking),
        layout_(layout),
        worker_context_(worker_context),
        own_ring_(std::span(own_slots_).first(layout.own_panels()), worker_context.scratch,
                  layout.panel_bytes()),
        panels_(shares_panels() ? *worker_context.shared_ring : own_ring_, shares_panels()) {}

  void begin(const Step& step) override {
    if constexpr (may_stage) {
      if (blocking_.staging != Staging::in_place)
        staged_ = panels_.take(key_of(step), packer(step), worker_context_.tracer);
    }
  }

  void multiply(const Step& step, const Piece& strip, const RowMajor<f32>& sums,
                tile::Lookahead& ahead) override {
    const auto sums_of = [&](Range columns) {
      return sums.slice_columns({columns.begin - strip.columns.begin, columns.size});
    };
    const auto with = [&]<class StepAtom>(StepAtom, const auto& panel, Range columns) {
      if (columns.size == 0) return;
      const auto left = a_strip<typename StepAtom::Operand>(step.region.slice(strip));
      const auto right = panel.slice_columns(columns);
      const auto own = sums_of(columns);
      worker_context_.tracer.enter(Phase::multiply);
      if constexpr (StepAtom::depth == 1) {
        tile::multiply<StepAtom>(left, right, own, step.update, ahead);
      } else {
        const auto unit = tile::detail::unit_for(layout_.update() == tile::Update::resume);
        tile::detail::multiply_bf16<StepAtom>(left, right, own, step.update, unit, ahead);
      }
    };
    Range in_place = strip.columns;
    if constexpr (may_stage) {
      if (blocking_.staging != Staging::in_place) {
        const Range copied = intersection(strip.columns, copied_columns(step));
        with(Atom{}, tile::Panels<const Operand, Atom::depth>(b_panel(step, staged_)), copied);
        if (copied.size == strip.columns.size) return;
        in_place = strip.columns.part(copied.size, strip.columns.size);
        ahead = {};  // A Lookahead serves only one multiply.
      }
    }
    if constexpr (may_take_two_streams) {
      if (blocking_.two_streams) {
        const auto left = a_strip<Operand>(step.region.slice(strip));
        worker_context_.tracer.enter(Phase::multiply);
        const Index done = tile::detail::multiply_in_two_streams<Atom>(
            left, b_tile(step).slice_columns(in_place), sums_of(in_place), step.update);
        in_place = in_place.part(done, in_place.size);
      }
    }
    if constexpr (packed) {
      with(Atom{}, b_tile(step), in_place);
    } else if (layout_.b_by_columns()) {
      with(arch::FloatAtom<Plain>{}, as_row_major(b_tile(step).transposed()).transposed(),
           in_place);
    } else {
      with(arch::FloatAtom<Plain>{}, tile::as_panels(as_row_major(b_tile(step))), in_place);
    }
  }

  void prefetch(const Step& next, Range portion, tile::Lookahead& ahead) const override {
    const auto b = b_tile(next);
    const Piece coming = piece_of(b, portion);
    if (!coming.empty()) ahead.add(tile::Lines::of(coming.of(b)));
  }

  void prepare(const Step& next, Index end) override {
    if constexpr (may_stage) panels_.prepare(key_of(next), end, packer(next));
  }

 private:
  bool shares_panels() const { return blocking_.staging == Staging::shared_ring; }

  /// The columns of a staged tile, without its tail. A user's copy is given them all.
  Range copied_columns(const Step& step) const {
    const Index all = step.region.place.columns.size;
    if (!std::same_as<Copies, tile::Copies>) return {0, all};
    return {0, all - layout_.tail_columns().count(all, step.region.depth.size)};
  }

  auto b_tile(const Step& step) const { return b_[step.product].at(step.region.b_place()); }

  PanelKey key_of(const Step& step) const {
    return {worker_context_.group, step.product, step.region.b_place()};
  }

  auto b_panel(const Step& step, std::byte* memory) const {
    return layout_.b_panel<Operand, Atom::depth>(memory, step.region.depth.size,
                                                 step.region.place.columns.size);
  }

  auto packer(const Step& step) const {
    return [this, &step](std::byte* memory, Range portion) {
      const auto b = b_tile(step).slice_columns(copied_columns(step));
      const Piece piece = piece_of(b, portion);
      if (piece.empty()) return;
      worker_context_.tracer.enter(Phase::pack);
      const auto to = piece.of(b_panel(step, memory));
      if constexpr (packed) {
        tile::detail::widen<Plain>(piece.of(b), to);
      } else {
        Copies::template panel<typename Atom::Target>(piece.of(b), to);
      }
    };
  }

  /// Returns a strip of A, in place or as a copy that is reused until the strip changes.
  template <class T>
  RowMajor<const T> a_strip(const Region& region) {
    const Place place = region.a_place();
    const Matrix<const A> strip = a_.at(place);
    if constexpr (std::same_as<A, T>) {
      if (layout_.a_in_place()) return as_row_major(strip);
    }
    const auto copy = layout_.a_strip<T>(worker_context_.scratch, strip.rows(), strip.columns());
    if (std::exchange(copied_a_, place) != place) {
      worker_context_.tracer.enter(Phase::pack);
      Copies::template strip<typename Atom::Target>(strip, tile::as_panels(copy));
    }
    return copy;
  }

  const Array<const A>& a_;
  const Products<Source>& b_;
  const Blocking& blocking_;
  const ScratchLayout& layout_;
  WorkerContext worker_context_;
  Place copied_a_;
  std::byte* staged_ = nullptr;
  std::array<PanelSlot, 2> own_slots_;
  PanelRing own_ring_;
  PanelHolder panels_;
};

}  // namespace tilewright::block::detail
