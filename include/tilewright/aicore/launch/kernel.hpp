#pragma once

#include "tilewright/aicore/block/binning.hpp"
#include "tilewright/aicore/block/tiling.hpp"
#include "tilewright/aicore/kernel/lowering.hpp"
#include "tilewright/aicore/launch/options.hpp"
#include "tilewright/aicore/launch/worker.hpp"
#include "tilewright/device/launcher.hpp"

namespace tilewright::aicore {

/// One launch on the model, made of tile programs with barriers between them. Its functions throw a
/// Refusal where a launch would return an error. It borrows the options.
class Kernel {
  using AnySchedule = schedule::detail::AnySchedule;

 public:
  using Body = FunctionRef<void(Worker&, const Item&)>;

  Kernel(const Chip& chip, Index cores, const Options& options, Index cards = 1)
      : options_(options),
        program_(chip, cores, options.arithmetic, cards),
        shared_{GlobalArrays(program_)},
        samples_(options.samples() && cards == 1) {
    tilewright::detail::require_ok(program_.status());
    if (options.split_tail || options.through_ub)
      throw tilewright::detail::Refusal(invalid_value(
          options.split_tail ? "split_tail" : "through_ub", " is only for a plain product"));
    if (options.transcript != nullptr) {
      if (!options.transcript->cores.empty() || cards > 1)
        throw tilewright::detail::Refusal(
            invalid_value("an emitted kernel is one launch on one card, and this has more"));
      if (options.transcript->bin == nullptr)
        throw tilewright::detail::Refusal(
            invalid_value("only DeviceKernel::emit may give a tile program a transcript"));
      program_.transcribe(*options.transcript);
      for (const auto& [name, array] : options.names)
        options.transcript->parameters.push_back(name);
    }
    for (const auto& [name, array] : options.names) shared_.arrays.declare(name, array);
    for (Index group = 0; group < program_.cube_cores(); ++group)
      workers_.emplace_back(shared_, program_.card_of(group), program_.chip());
    loads_.resize(workers_.size());
    cores_ = cores;
    tiling_ = {.hf32 = options.hf32,
               .shuffle_k = options.shuffle_k.value_or(false),
               .across_blocks = options.across_blocks.value_or(true)};
    if (const auto& tile = options.l1_tile) {
      tilewright::detail::require_ok(detail::check_tile("the L1 tile", *tile, DType::f16));
      std::tie(tiling_.rows, tiling_.columns, tiling_.depth) = std::tie(tile->m, tile->n, tile->k);
    }
    if (lag() < 0 || lag() > 16)
      throw tilewright::detail::Refusal(
          invalid_value("there are ", lag(), " preload stages; there must be from 0 to 16"));
  }

  const Chip& chip() const { return program_.chip(); }
  const Options& options() const { return options_; }
  const detail::CubeTiling& cube_tiling() const { return tiling_; }
  Index cores() const { return cores_; }
  Index cards() const { return program_.cube_cores() / cores_; }
  GlobalArrays& arrays() { return shared_.arrays; }

  /// Records all the items, even of a large kernel that is only timed.
  void never_sample() { samples_ = false; }

  /// Adds a tile program on one card. Each share goes to the core that has had the least work since
  /// the last barrier. With `commit`, the two bodies are those of an InOrder.
  void launch(const AnySchedule& schedule, const tilewright::Tiling& tiling, Body body,
              Index card = 0, RuntimeSwizzle swizzle = {}, std::optional<Body> commit = {}) {
    tilewright::detail::require_ok(tiling.check());
    schedule::Grid grid = tiling.grid(cores_);
    grid.swizzle = schedule.swizzle().value_or(swizzle);
    const schedule::Outline outline = schedule.outline(grid);
    if (outline.shares > detail::most_instructions / 4)
      throw tilewright::detail::Refusal(detail::too_many_instructions());
    for (Index share = 0; share < outline.shares; ++share) {
      const auto own = std::span(loads_).subspan(static_cast<std::size_t>(card * cores_),
                                                 static_cast<std::size_t>(cores_));
      const Index group = commit
                              ? share % cores_
                              : &*std::ranges::min_element(own, {}, &Load::dealt) - loads_.data();
      for (Index position = 0; const auto work = schedule.item(grid, share, position); ++position) {
        if (!grid.holds(*work))
          throw tilewright::detail::Refusal(
              invalid_value("schedule '", schedule.name(), "' has an item outside the tiling"));
        const Item item = Item::of(*work, tiling, schedule.is_ragged());
        if (!deal(group, item, commit.has_value())) continue;
        Worker& worker = detail::nth(workers_, group);
        call(worker, *work, item, body);
        tilewright::detail::require_ok(tilewright::detail::check_cut(
            schedule, grid, commit.has_value(), *work, position, worker.tally_));
        if (commit) call_commit(worker, *work, item, *commit);
      }
      if (commit && (group + 1 == cores_ || share + 1 == outline.shares)) commit_in_turn(group + 1);
    }
    if (shared_.slots.empty()) return;
    std::vector<AnyArray> slots;
    for (const auto& [first, array] : std::exchange(shared_.slots, {})) slots.emplace_back(array);
    barrier(Scope::card, slots);
    for (Worker& worker : workers_) worker.resume();
  }

  /// Adds work for one vector core of a card.
  void on_vector_core(Index card, Index number, FunctionRef<void(Worker&)> work) {
    // The first vector core of every group comes before any second one.
    Worker& worker = detail::nth(workers_, card * cores_ + number % cores_);
    worker.half_ = static_cast<int>(number / cores_);
    call(worker, {}, {0, {}, {}, {}, false, true, true},
         [&](Worker& own, const Item&) { work(own); });
    worker.half_ = -1;
  }

  /// Orders all that has been added, on every card, before all that is added later: as far as they
  /// touch `arrays`, or else any array.
  void barrier(Scope scope = Scope::card, std::optional<std::span<const AnyArray>> arrays = {}) {
    for (Worker& worker : workers_) {
      detail::Barrier own{scope, std::nullopt};
      if (arrays) {
        own.arrays.emplace();
        for (const AnyArray& array : *arrays)
          own.arrays->push_back(shared_.arrays.place(array, false, worker.card_));
      }
      detail::Dataflow& flow = worker.flow_;
      flow.add(
          {.kind = detail::Node::Kind::barrier, .barrier = static_cast<int>(flow.barriers.size())},
          {});
      flow.barriers.push_back(std::move(own));
    }
    end_phase();
    // The cube cores work on through a barrier of the team, so their turns go on too.
    if (scope == Scope::card) std::ranges::fill(loads_, Load{});
  }

  Index barriers() const { return std::ssize(scales_); }

  /// About how many operations have been added.
  double operations() const { return operations_; }

  /// Records, checks, times and computes the kernel. If it fails, nothing has been written.
  Result<Report> run() {
    end_phase();
    for (Index group = 0; group < program_.cube_cores(); ++group) {
      detail::Dataflow& flow = detail::nth(workers_, group).flow_;
      if (program_.transcript() != nullptr && !detail::fit_to_bin(flow, program_)) continue;
      detail::lower(program_, group, std::move(flow), tiling_, lag());
    }
    program_.insert_flags(options_.unit_flag.value_or(true));
    if (options_.edit) options_.edit(program_);
    Result<Report> report = program_.run();
    if (!report.ok() || std::ranges::max(scales_) == 1) return report;

    double more = 0;
    double begin = report->start_microseconds;
    for (std::size_t phase = 0; phase < scales_.size(); ++phase) {
      const double end =
          phase < report->barriers.size() ? report->barriers[phase] : report->microseconds;
      more += (end - std::exchange(begin, end)) * (scales_[phase] - 1);
    }
    report->extrapolate(more);
    return report;
  }

 private:
  /// A core's work since the last barrier, in elements of the tiling.
  struct Load {
    double dealt = 0;
    double recorded = 0;
  };

  /// Past about this many operations between two barriers, a sample is large enough.
  static constexpr double sample_operations = 300'000;

  /// Products that go straight to UB arrive sooner than through GM, and have less room to wait in.
  Index lag() const { return options_.preload_stages.value_or(chip().l0c_to_ub > 0 ? 2 : 3); }

  /// Counts an item, and returns whether to record it. A sample ends where all cores are level.
  bool deal(Index group, const Item& item, bool is_needed) {
    const double work = detail::real(round_up(item.rows.size, fractal_lines)) *
                        detail::real(std::max<Index>(item.columns.size, 1)) *
                        detail::real(std::max<Index>(item.depth.size, 1));
    Load& load = detail::nth(loads_, group);
    load.dealt += work;
    if (samples_ && !sample_end_ && operations_ - phase_began_ > sample_operations)
      sample_end_ = std::ranges::max(loads_, {}, &Load::recorded).recorded;
    if (sample_end_ && item.is_first && item.is_last && !is_needed &&
        load.recorded + work / 2 > *sample_end_)
      return false;
    load.recorded += work;
    return true;
  }

  void end_phase() {
    const double recorded = std::ranges::max(loads_, {}, &Load::recorded).recorded;
    scales_.push_back(recorded > 0 ? std::ranges::max(loads_, {}, &Load::dealt).dealt / recorded
                                   : 1);
    sample_end_.reset();
    phase_began_ = operations_;
  }

  void call(Worker& worker, const schedule::WorkItem& work, const Item& item, Body body) {
    worker.begin(work, item);
    body(worker, item);
    worker.end();
    operations_ += std::exchange(worker.operations_, 0);
    tilewright::detail::check_interrupt();
    if (2 * operations_ > detail::most_instructions)
      throw tilewright::detail::Refusal(detail::too_many_instructions());
  }

  void call_commit(Worker& worker, const schedule::WorkItem& work, Item item, Body commit) {
    item.continues = true;
    call(worker, work, item, [&](Worker& own, const Item& given) {
      own.defer();
      commit(own, given);
    });
  }

  /// Runs the commits of one wave of items, with a barrier after each.
  void commit_in_turn(Index groups) {
    for (Index group = 0; group < groups; ++group) {
      detail::nth(workers_, group).resume();
      barrier();
    }
  }

  const Options& options_;
  Program program_;
  detail::SharedByWorkers shared_;
  bool samples_;
  Index cores_ = 0;
  detail::CubeTiling tiling_;
  std::deque<Worker> workers_;

  std::vector<Load> loads_;
  std::vector<double> scales_;  // For each phase between barriers, its work over that recorded.
  std::optional<double> sample_end_;
  double operations_ = 0;
  double phase_began_ = 0;
};

}  // namespace tilewright::aicore
