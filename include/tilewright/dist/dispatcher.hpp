#pragma once

#include "tilewright/dist/exchange.hpp"
#include "tilewright/moe/device.hpp"

namespace tilewright::dist::detail {

/// Sends a rank's tokens to their experts, and combines the results that come back. The rows of the
/// exchange are the routes, sorted by expert, so no permuted copy of the tokens is made.
template <class TargetList>
class Dispatcher {
  using Route = tilewright::detail::ExpertRows::Route;

 public:
  /// All arguments are borrowed. With `by_route`, each route's result is kept apart until all have
  /// arrived, so that the order of a token's sum does not depend on the other tokens.
  Dispatcher(Isa isa, const tilewright::detail::ExpertRows& rows, const Routes& routes,
             Index columns, bool by_route, ScratchAllocator& memory)
      : isa_(isa),
        rows_(rows),
        routes_(routes),
        slots_(by_route ? std::max<Index>(routes.ids.columns(), 1) : 1),
        sums_(row_major(memory.take<f32>(routes.ids.rows() * slots_ * columns),
                        routes.ids.rows() * slots_, columns)) {}

  /// Copies the token of each of the part's routes into its message.
  void dispatch(const RunPart& part, const AnyArray& x) const {
    for_each_route(part, [&]<class Target>(Target, Route route, const MessageView& row) {
      row.fill<Target>({x, {route.token, 1}, part.columns});
    });
  }

  /// Zeroes the tokens' sums. Call it for every token before the first `combine`.
  void clear(Range tokens) const {
    std::fill(sums_.address(tokens.begin * slots_, 0), sums_.address(tokens.end() * slots_, 0),
              0.0F);
  }

  /// Adds the part's results to their tokens' sums, with the routes' weights. Parts that are
  /// combined concurrently must have different columns.
  void combine(const RunPart& part) const {
    for_each_route(part, [&]<class Target>(Target, Route route, const MessageView& row) {
      alignas(cache_line_bytes) f32 buffer[row_piece];
      const f32 weight = routes_.weights.first_at({{}, {route.token, 1}, {route.choice, 1}});
      const Range slot{route.token * slots_ + route.choice % slots_, 1};
      for_each_piece(part.columns.size, [&](Range piece) {
        add<Target>(sums_.slice(slot, part.columns.part(piece.begin, piece.size)), weight,
                    row.slice({0, 1}, piece).template floats<Target>(buffer));
      });
    });
  }

  /// Returns the tokens' finished sums. Call it once for a token, because it adds up the slots in
  /// place.
  RowMajor<const f32> totals(Range tokens) const {
    for (Index slot = tokens.begin * slots_; slots_ > 1 && slot < tokens.end() * slots_; ++slot) {
      if (slot % slots_ == 0) continue;
      on_target<TargetList>(isa_, [&]<class Target>(Target) {
        add<Target>(sums_.slice_rows({round_down(slot, slots_), 1}), 1,
                    sums_.slice_rows({slot, 1}));
      });
    }
    return row_major(sums_.address(tokens.begin * slots_, 0), tokens.size, sums_.columns(),
                     slots_ * sums_.columns());
  }

 private:
  template <class Target>
  static void add(const RowMajor<f32>& to, f32 weight, const RowMajor<const f32>& from) {
    Target::enter([=]() TILEWRIGHT_INLINE {
      tile::detail::add_multiple<typename Target::Vector>(to, weight, from);
    });
  }

  template <class Function>
  void for_each_route(const RunPart& part, const Function& function) const {
    on_target<TargetList>(isa_, [&](auto target) {
      for (Index row = 0; row < part.own_rows.size; ++row)
        function(target, rows_[part.rows().begin + row],
                 part.message.slice({row, 1}, {0, part.columns.size}));
    });
  }

  Isa isa_;
  const tilewright::detail::ExpertRows& rows_;
  const Routes& routes_;
  Index slots_;
  RowMajor<f32> sums_;
};

}  // namespace tilewright::dist::detail
