#include "inspecting.hpp"
#include "search.hpp"

namespace tilewright::ops {
namespace {

/// Tunes one kind of launch that a call makes, by timing the whole call with one row after another.
class LaunchTuner {
  using LaunchRecord = tilewright::detail::LaunchRecord;

 public:
  /// `earlier` are the rows of the call's other launches, which stay in force meanwhile.
  LaunchTuner(FunctionRef<Status()> call, Tuning::Row row, std::vector<Tuning::Row> earlier)
      : call_(call), row_(std::move(row)), earlier_(std::move(earlier)) {}

  Result<Tuned> tune(const TuneOptions& options) const {
    const Choice open{.block = GemmShape{}};
    const Result<Choice> settled = settle(open);
    TILEWRIGHT_TRY(settled.status());
    const auto timer = [&](const Choice& choice) {
      const Tuning tuning = with(choice);
      tilewright::detail::Inspector inspector{.tuning = &tuning};
      return detail::seconds_of([&] { return detail::inspect(inspector, call_); });
    };
    detail::Search search(options, timer, {open, *settled});
    return search.climb([&] { return try_all(search); }, row_);
  }

 private:
  Tuning with(const Choice& choice) const {
    std::vector<Tuning::Row> rows = earlier_;
    rows.emplace_back(row_).choice = choice;
    return Tuning(std::move(rows));
  }

  /// Returns what the launch resolves a choice to. The launch really runs, as the rest of the call
  /// may need its results.
  Result<Choice> settle(const Choice& choice) const {
    const Tuning tuning = with(choice);
    Choice settled;
    const auto observe = [&](const LaunchRecord& launch) {
      if (row_.program->view().is_like(launch.kind)) settled = detail::choice_of(launch);
      return Status();
    };
    tilewright::detail::Inspector inspector{.observe = observe, .tuning = &tuning};
    TILEWRIGHT_TRY(detail::inspect(inspector, call_));
    if (settled.block) return settled;
    return invalid_value("the call no longer launches '", row_.program->name,
                         "' as it did; it must do the same each time");
  }

  /// Changes one thing at a time. What the launch refuses, or cannot change, is skipped.
  Status try_all(detail::Search& search) const {
    const auto challenge = [&](const auto& change) {
      if (search.is_over()) return Status();
      Choice choice = search.leader().choice;
      change(choice, search.leader().settled);
      const Result<Choice> settled = settle(choice);
      return settled.ok() ? search.challenge({choice, *settled}) : Status();
    };
    for (const bool up : {true, false}) {
      // An FFN's default step is a fraction of what it computes at once, so try larger jumps too.
      for (const Index leap : {1, 4}) {
        TILEWRIGHT_TRY(challenge([&](Choice& next, const Choice& now) {
          next.block->k = detail::moved(now.block->k * (up ? leap : 1), up, 64);
        }));
      }
      TILEWRIGHT_TRY(challenge([&](Choice& next, const Choice& now) {
        next.block->m = detail::moved(now.block->m, up, 6);
      }));
      TILEWRIGHT_TRY(challenge([&](Choice& next, const Choice& now) {
        next.block->n = detail::moved(now.block->n, up, 16);
      }));
      TILEWRIGHT_TRY(challenge([&](Choice& next, const Choice& now) {
        next.workers = std::min<Index>(detail::moved(*now.workers, up, 1), row_.threads);
      }));
    }
    // In batch-invariant mode the schedule is left to the operator, which knows where it may split.
    if (row_.batch_invariant) return {};
    for (const auto& part : schedule::Auto::schedules) {
      if (part.on_request()) continue;
      TILEWRIGHT_TRY(
          challenge([&](Choice& next, const Choice& /*now*/) { next.schedule = part.name(); }));
    }
    return {};
  }

  FunctionRef<Status()> call_;
  Tuning::Row row_;
  std::vector<Tuning::Row> earlier_;
};

/// Returns a row with an empty choice for each kind of launch whose caller forces nothing.
Result<std::vector<Tuning::Row>> open_launches(FunctionRef<Status()> call) {
  std::vector<Tuning::Row> rows;
  bool any = false;
  const Tuning none({});
  tilewright::detail::Inspector inspector{.tuning = &none};
  const auto observe = [&](const tilewright::detail::LaunchRecord& launch) {
    any = true;
    const auto [m, n, k] = launch.kind.shape;
    const auto is_same = [&](const Tuning::Row& row) {
      return row.program->view().is_like(launch.kind);
    };
    if (launch.source.is_open && std::min({m, n, k, launch.kind.batches}) > 0 &&
        std::ranges::none_of(rows, is_same)) {
      rows.push_back({launch.isa,
                      *launch.context.resolved_threads(),
                      {},
                      {},
                      {},
                      launch.context.resolved_batch_invariant(),
                      launch.context.resolved_fast_math(),
                      StoredProgramKind::of(launch.kind)});
    }
    return Status();
  };
  inspector.observe = observe;
  TILEWRIGHT_TRY(detail::inspect(inspector, call));
  if (!any) return detail::refuse_call_without_launch();
  if (!rows.empty()) return rows;
  return invalid_value(
      "there is nothing to tune: each of the call's launches is empty, is a MoE of a few "
      "tokens, or is given a schedule, a tile, workers or a plan");
}

}  // namespace

Result<std::vector<Tuned>> tune_call(FunctionRef<Status()> call, const TuneOptions& options) {
  if (!(options.seconds > 0)) return invalid_value("seconds must be more than 0");
  const Result<std::vector<Tuning::Row>> open = open_launches(call);
  TILEWRIGHT_TRY(open.status());
  std::vector<Tuned> all;
  std::vector<Tuning::Row> found;
  TuneOptions each = options;
  if (options.progress) {
    each.progress = [&](double done) {
      options.progress((static_cast<double>(all.size()) + done) /
                       static_cast<double>(open->size()));
    };
  }
  for (const Tuning::Row& row : *open) {
    const Result<Tuned> tuned = LaunchTuner(call, row, found).tune(each);
    TILEWRIGHT_TRY(tuned.status());
    found.push_back(all.emplace_back(*tuned).row);
  }
  return all;
}

}  // namespace tilewright::ops
