#pragma once

#include "tilewright/device/graph/node.hpp"
#include "tilewright/device/launch_options.hpp"
#include "tilewright/device/worker.hpp"
#include "tilewright/kernel/commit_ring.hpp"

namespace tilewright::detail {

/// Calls a body for an item. An InOrder's state is in the shared `slot`.
template <class Parts>
const kernel::detail::Tally& call_body(FunctionRef<void(Worker<Parts>&, const Item&)> body,
                                       Worker<Parts>& worker, const Tiling& tiling,
                                       const schedule::detail::AnySchedule& schedule,
                                       const schedule::WorkItem& work,
                                       std::optional<Index> slot = {}, bool commits = false) {
  Item item = Item::of(work, tiling, schedule.is_ragged());
  if (slot) item.continues = commits;
  kernel::detail::WorkerAccess::begin(worker, work, item, slot);
  body(worker, item);
  poll_interrupt();
  return kernel::detail::WorkerAccess::tally(worker);
}

/// A tile program that a Launcher has checked and planned. It can be run any number of times, with
/// any body that does the same operations. It borrows its schedule.
template <class Parts>
class PlannedLaunch {
  using Access = kernel::detail::WorkerAccess;
  using Pass = kernel::detail::Pass;

 public:
  using Body = FunctionRef<void(Worker<Parts>&, const Item&)>;

  const LaunchPlan& plan() const { return plan_; }
  const kernel::detail::LaunchMemory& memory() const { return memory_; }

  CallFacts facts() const {
    CallFacts told{kind_.name, kind_.shape,    kind_.batches,    products_.a, products_.b,
                   kind_.name, plan_.schedule, plan_.operations, plan_.bytes};
    told.isa = name_of(isa_);
    told.multiplied = products_.gemm.multiplied();
    return told;
  }

  /// Runs on `workers`, in `plan().workspace_bytes`. `commit` is an InOrder's second body.
  void run_on(const Workers& workers, std::byte* workspace, Body body,
              std::optional<Body> commit = {}) const {
    memory_.clear_counters(workspace);
    kernel::detail::CommitRing ring(job_.outline.shares, job_.outline.shared_slots,
                                    job_.arrivals(workspace));
    workers.first(memory_.workers()).run([&, workspace](int number, Tracer tracer) {
      const Workers team = plan_.shares_products ? workers : workers.alone(tracer);
      with_worker(number, memory_.in(workspace, number), team, tracer,
                  [&](Worker<Parts>& worker, kernel::detail::Items& items) {
                    if (!commit) return run_items(worker, items, body);
                    ring.run(in_slot(worker, body, false), in_slot(worker, *commit, true), tracer);
                  });
    });
  }

  /// Does one worker's part, for a program that has no InOrder and does not share its products.
  void run_worker(int number, const TaskMemory& memory, Tracer tracer, Body body) const {
    with_worker(number, memory, Workers{}.alone(tracer), tracer,
                [&](Worker<Parts>& worker, kernel::detail::Items& items) {
                  run_items(worker, items, body);
                });
  }

  /// Returns the weights of the shares that a worker is dealt.
  Footprint footprint(int number, Body body) const {
    Worker<Parts> worker(Pass::price, isa_, products_);
    const kernel::detail::Hand hand = memory_.deal().hand(number);
    Footprint all;
    for (Index i = 0; i < hand.size; ++i) {
      schedule::for_each_item(schedule_, job_.grid, hand[i], [&](const schedule::WorkItem& item) {
        const auto& tally = call_body(body, worker, plan_.tiling, schedule_, item);
        all.add(tally.weight_bytes, tally.first_weights);
      });
    }
    return all;
  }

 private:
  friend class Launcher<Parts>;

  PlannedLaunch(const ProgramKind& kind, const LaunchPlan& plan, Isa isa,
                const schedule::detail::AnySchedule& schedule, const kernel::detail::Job& job,
                LaunchProducts<Parts> products)
      : kind_(kind),
        plan_(plan),
        isa_(isa),
        schedule_(schedule),
        job_(job),
        products_(std::move(products)) {}

  /// Divides one worker's memory into its regions. Planning calls it to measure them.
  void attach(Worker<Parts>& worker, ScratchAllocator& memory, const kernel::detail::Items* items,
              Tracer tracer) const {
    const kernel::detail::StateSlots slots{
        memory.take<std::byte>((1 + job_.outline.own_slots) * own_slot_bytes_), own_slot_bytes_,
        items, job_.slot_bytes};
    worker.staged_ = {memory.take<std::byte>(staged_bytes_), staged_bytes_};
    worker.memory_ = memory.take<std::byte>(products_.staged_bytes + products_.other_bytes);
    Access::attach(worker, {memory.take<std::byte>(scratch_bytes_), scratch_bytes_}, slots, tracer);
  }

  void with_worker(int number, const TaskMemory& memory, const Workers& team, Tracer tracer,
                   FunctionRef<void(Worker<Parts>&, kernel::detail::Items&)> use) const {
    kernel::detail::run_jobs(std::span(&job_, 1), memory_, &schedule_, number, memory,
                             [&](const kernel::detail::Job& /*job*/, kernel::detail::Items& items) {
                               Worker<Parts> worker(Pass::run, isa_, products_);
                               ScratchAllocator own(memory.own);
                               attach(worker, own, &items, tracer);
                               worker.team_ = team;
                               use(worker, items);
                             });
  }

  void run_items(Worker<Parts>& worker, kernel::detail::Items& items, Body body) const {
    while (const auto item = items.next()) call_body(body, worker, plan_.tiling, schedule_, *item);
  }

  /// Returns a function that calls a body for a share's one item, with its state in a ring slot.
  auto in_slot(Worker<Parts>& worker, Body body, bool commits) const {
    return [this, &worker, body, commits](Index share, Index slot) {
      if (const auto item = schedule_.item(job_.grid, share, 0))
        call_body(body, worker, plan_.tiling, schedule_, *item, slot, commits);
    };
  }

  ProgramKind kind_;
  LaunchPlan plan_;
  Isa isa_;
  schedule::detail::AnySchedule schedule_;
  kernel::detail::Job job_;
  kernel::detail::LaunchMemory memory_;

  /// A worker changes these only in the passes that plan.
  mutable LaunchProducts<Parts> products_;

  Index scratch_bytes_ = 0;
  Index own_slot_bytes_ = 0;
  Index staged_bytes_ = 0;
};

}  // namespace tilewright::detail
