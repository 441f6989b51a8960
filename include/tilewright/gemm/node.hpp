#pragma once

#include "tilewright/device/gemm_launch.hpp"
#include "tilewright/device/graph.hpp"

namespace tilewright::detail {

/// A product in a graph. Its first stage prepares any shared copies, and its second multiplies.
template <class Parts, class Call>
class GemmNode final : public GraphNode {
 public:
  GemmNode(const GemmJob& job, const GemmMemory& memory, const Call& call,
           const typename Parts::Pipeline& pipeline, const typename Parts::Schedule& schedule)
      : job_(job), memory_(memory), call_(call), pipeline_(pipeline), schedule_(schedule) {}

  NodeNeeds needs() const override {
    NodeNeeds own = NodeNeeds::of(memory_);
    own.tasks = {memory_.shared_elements() > 0 ? memory_.workers() : 0, memory_.workers()};
    return own;
  }

  Footprint footprint(int stage, int task) const override {
    Footprint all;
    if (stage == 0) return all;
    const block::Workload& work = job_.recipe.work;
    const double bytes_per_weight =
        work.encoding ? work.encoding->bytes_per_weight : real(element_bytes(work.b.dtype));
    const auto add = [&](const schedule::WorkItem& item) {
      const kernel::detail::Extent own = job_.recipe.extent_of(item);
      all.add(real(own.columns.size) * real(own.depth.size * work.products) * bytes_per_weight,
              block::detail::memory_of(call_.b[0], own.columns));
    };
    const kernel::detail::Hand hand = memory_.deal().hand(task);
    with_schedules(schedule_, [&](Schedules schedules) {
      for (Index i = 0; i < hand.size; ++i)
        schedule::for_each_item(nth(schedules, job_.schedule_number), job_.grid, hand[i], add);
    });
    return all;
  }

  void run(int stage, int task, const TaskMemory& memory, Tracer tracer) override {
    const auto only = [&](Index /*group*/, FunctionRef<void(const Call&)> use) { use(call_); };
    with_schedules(schedule_, [&](Schedules schedules) {
      const GemmLaunch<Parts, Call> launch({&job_, 1}, memory_, only, schedules, pipeline_);
      if (stage == 0) return launch.prepare(task, memory_.workers(), memory, tracer);
      launch.multiply(task, memory, {nullptr, nullptr, 0, tracer, nullptr}, false);
    });
  }

 private:
  GemmJob job_;
  GemmMemory memory_;
  Call call_;
  typename Parts::Pipeline pipeline_;
  typename Parts::Schedule schedule_;
};

}  // namespace tilewright::detail
