#pragma once

#include "tilewright/block/multiplier.hpp"
#include "tilewright/block/sum_slots.hpp"
#include "tilewright/core/interrupt.hpp"

namespace tilewright::block::detail {

/// The K loop of one output block on a CPU.
///
/// For each K step the Multiplier takes a tile of B, and the block's rows are swept past it in
/// strips. In the last step the sums go to the Sink, such as an epilogue's Writer, a few at a time
/// while they are still in cache.
template <class TargetList, class Sink>
class MainLoop {
 public:
  /// Everything is borrowed.
  MainLoop(Multiplier& multiplier, int products, const Sink& sink, Isa isa,
           const Blocking& blocking, const ScratchLayout& layout,
           const WorkerContext& worker_context)
      : multiplier_(multiplier),
        products_(products),
        sink_(sink),
        isa_(isa),
        blocking_(blocking),
        layout_(layout),
        worker_context_(worker_context) {}

  /// Runs `task`. Before the last step it calls `claim_next()` once, which returns this worker's
  /// next Task or null, so that the next tile of B can be fetched early.
  void run(const Task& task, FunctionRef<const Task*()> claim_next) {
    const Index count = steps_in(task) * products_;
    Step step = step_of(task, 0);
    for (Index number = 1; number < count; ++number) {
      const Step next = step_of(task, number);
      sweep(task, step, &next, false);
      step = next;
    }
    const bool finishing = task.finishes && !sums_in_output();
    const Task* const following = claim_next();
    if (following == nullptr) return sweep(task, step, nullptr, finishing);
    const Step next = step_of(*following, 0);
    sweep(task, step, &next, finishing);
  }

  /// Adds up the partial sums of the split block at `place`, and applies the epilogue.
  void reduce(const Place& place, const SumSlots& sums, Range slots) const {
    const Sums first = sums[slots.begin];
    const Region region{place, {}};
    for_each_part(place, finished_columns(blocking_), [&](const Piece& part) {
      worker_context_.tracer.enter(Phase::reduce);
      const auto add_up = [&](int product, const RowMajor<f32>& out) {
        on_target([&]<class Target>(Target) {
          sums.add_up<Target>(slots, product, part, part.of(out), sink_.integer_sums());
        });
      };
      if (sums_in_output()) return add_up(0, sink_.sums_at(place));
      add_up(0, first[0]);
      if (products_ > 1) add_up(1, first[1]);
      finish({part.of(first[0]), part.of(first[1])}, region.slice(part).place);
    });
  }

 private:
  template <class Function>
  void on_target(const Function& function) const {
    tilewright::detail::on_target<TargetList>(isa_, function);
  }

  bool sums_in_output() const { return sink_.holds_sums() && !blocking_.private_sums; }

  /// K = 0 still takes one step, so that the output is written.
  Index steps_in(const Task& task) const {
    return std::max<Index>(ceil_div(task.region.depth.size, blocking_.block.k), 1);
  }

  Step step_of(const Task& task, Index number) const {
    const bool continues = task.continues || (sink_.adds_in_place() && sums_in_output());
    const Index turn = products_ > 1 ? number / 2 : number;
    const Index position = task.first_step == 0 ? turn : (turn + task.first_step) % steps_in(task);
    return {{task.region.place,
             task.region.depth.part(position * blocking_.block.k, blocking_.block.k)},
            products_ > 1 ? static_cast<int>(number % 2) : 0,
            turn == 0 && !continues ? tile::Update::overwrite : layout_.update()};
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

  /// Runs one K step over the block, strip by strip, and meanwhile fetches B for `next`.
  void sweep(const Task& task, const Step& step, const Step* next, bool finishing) {
    const Place& place = step.region.place;
    Progress progress{place.rows.size * place.columns.size};
    const Index width = finishing ? finished_columns(blocking_) : place.columns.size;

    multiplier_.begin(step);
    for_each_part(place, width, [&](const Piece& part) {
      for (Index offset = 0; offset < part.rows.size; offset += blocking_.strip_rows) {
        const Piece strip{part.rows.part(offset, blocking_.strip_rows), part.columns};
        const Range portion = progress.advance(strip);
        tile::Lookahead ahead;
        if (blocking_.prefetch && next != nullptr) multiplier_.prefetch(*next, portion, ahead);
        if (finishing && (blocking_.prefetch || blocking_.prefetch_epilogue))
          sink_.prefetch(step.region.slice(strip).place, ahead);
        multiplier_.multiply(step, strip, sums(task, step.product, strip), ahead);
        if (next != nullptr && panel_count(blocking_) > 1)
          multiplier_.prepare(*next, portion.end());
        if (worker_context_.chore != nullptr) (*worker_context_.chore)();
        tilewright::detail::poll_interrupt(strip.rows.size * strip.columns.size *
                                           step.region.depth.size);
      }
      if (finishing)
        finish({sums(task, 0, part), sums(task, step.product, part)},
               step.region.slice(part).place);
    });
  }

  void finish(const Sums& sums, const Place& place) const {
    worker_context_.tracer.enter(Phase::epilogue);
    on_target([&]<class Target>(Target) { sink_.template write<Target>(sums, place); });
  }

  RowMajor<f32> sums(const Task& task, int product, const Piece& part) const {
    if (task.sums) return part.of((*task.sums)[static_cast<std::size_t>(product)]);
    if (sums_in_output()) return part.of(sink_.sums_at(task.region.place));
    return layout_.sums(worker_context_.scratch, product, part.rows, part.columns);
  }

  Multiplier& multiplier_;
  int products_;
  const Sink& sink_;
  Isa isa_;
  const Blocking& blocking_;
  const ScratchLayout& layout_;
  WorkerContext worker_context_;
};

}  // namespace tilewright::block::detail
