#pragma once

#include "tilewright/aicore/launch/kernel.hpp"

namespace tilewright::detail {

/// How `launch` runs a tile program on the model of a chip. Of several schedules, it takes the one
/// with the shortest modelled time.
template <class P, class S, ChipTag Target, class C, bool Fast>
class Launcher<Composition<P, S, Target, C, Fast>> {
  using AnySchedule = schedule::detail::AnySchedule;

 public:
  using Body = aicore::Kernel::Body;

  /// Everything is borrowed. `commit` is an InOrder's second body.
  Launcher(Schedules schedules, const Tiling& tiling, const LaunchOptions& options, Body body,
           std::optional<Body> commit)
      : schedules_(schedules),
        tiling_(tiling),
        options_(options),
        on_chip_(options.on_chip != nullptr ? *options.on_chip : aicore::Options{}),
        chip_(on_chip_.chip.value_or(Target::chip)),
        cores_(options.workers.value_or(chip_.usual_cores)),
        body_(body),
        commit_(commit) {}

  /// Plans, and goes on to run if `runs`.
  Result<LaunchPlan> process(bool runs) {
    TILEWRIGHT_TRY(aicore::detail::check_cores(chip_, cores_));
    TILEWRIGHT_TRY(tiling_.check());
    tiling_ = balanced(tiling_, cores_);
    const Result<int> named = find_named(schedules_, options_.schedule, "schedule");
    TILEWRIGHT_TRY(named.status());
    if (*named >= 0) schedules_ = schedules_.subspan(static_cast<std::size_t>(*named), 1);

    const Result<const AnySchedule*> chosen =
        runs && schedules_.size() == 1 ? schedules_.data() : fastest();
    TILEWRIGHT_TRY(chosen.status());
    if (runs) {
      Result<aicore::Report> report = run(**chosen, on_chip_);
      TILEWRIGHT_TRY(report.status());
      if (on_chip_.report != nullptr) *on_chip_.report = std::move(*report);
    }
    return LaunchPlan{tiling_, (*chosen)->name(), static_cast<int>(cores_)};
  }

 private:
  /// Schedules whose cuts the body does not support are left out.
  Result<const AnySchedule*> fastest() const {
    aicore::Options timed = on_chip_;
    timed.arithmetic = aicore::Arithmetic::skipped;
    timed.edit = {};
    timed.transcript = nullptr;
    const AnySchedule* best = nullptr;
    double least = 0;
    for (const AnySchedule& candidate : schedules_) {
      if (candidate.on_request() && best != nullptr) continue;
      const Result<aicore::Report> report = run(candidate, timed);
      if (best == nullptr) TILEWRIGHT_TRY(report.status());
      if (!report.ok() || (best != nullptr && report->microseconds >= least)) continue;
      best = &candidate;
      least = report->microseconds;
    }
    return best;
  }

  Result<aicore::Report> run(const AnySchedule& schedule, const aicore::Options& options) const {
    if (options_.context.resolved_batch_invariant() && schedule.splits_k() &&
        !schedule.has_fixed_cuts())
      return refuse_to_split(schedule.name());
    return catching_refusal([&] {
      aicore::Kernel kernel(chip_, cores_, options);
      kernel.launch(schedule, tiling_, body_, 0, {}, commit_);
      return kernel.run();
    });
  }

  Schedules schedules_;
  Tiling tiling_;
  const LaunchOptions& options_;
  aicore::Options on_chip_;
  aicore::Chip chip_;
  Index cores_;
  Body body_;
  std::optional<Body> commit_;
};

}  // namespace tilewright::detail
