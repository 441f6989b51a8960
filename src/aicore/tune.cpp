#include <chrono>

#include "tilewright/ops/aicore_dist.hpp"
#include "timed_product.hpp"

namespace tilewright::ops::aicore {
namespace {

/// A search that varies one open setting at a time, and keeps each change that is faster.
class Search {
 public:
  using Simulate = FunctionRef<Result<Run>(const Settings&)>;

  Search(Simulate simulate, const Settings& given, Run first, double seconds,
         const std::function<void(double)>& progress)
      : simulate_(simulate),
        given_(given),
        kept_(given),
        best_(std::move(first)),
        seconds_(seconds),
        progress_(progress) {
    kept_.choice.pipeline = best_.choice.pipeline;
    kept_.choice.schedule = best_.choice.schedule;
  }

  /// Calls `vary`, which makes attempts, until none of them helps.
  Tuned run(FunctionRef<void(Search&)> vary) && {
    const double untuned = best_.report.microseconds;
    do {
      improved_ = false;
      vary(*this);
    } while (improved_ && elapsed() < seconds_);
    return {std::move(best_), untuned, elapsed() < seconds_};
  }

  void vary_communication() {
    const Communication& given = given_.communication;
    if (given_.choice.pipeline == "auto")
      attempt([&](Settings& next) { next.choice.pipeline = pipeline::Preload::name; });
    const Index interval = *best_.communication->interval;
    for (const Index rows : {interval / 2, interval * 2, interval / 4, interval * 4}) {
      if (!given.interval && rows >= 16)
        attempt([&](Settings& next) { next.communication.interval = round_up(rows, 16); });
    }
    const Index cubes = *best_.choice.workers;
    for (const Index cores : {2 * cubes, cubes, ceil_div(cubes, 2), ceil_div(cubes, 4)}) {
      if (!given.cores) attempt([&](Settings& next) { next.communication.cores = cores; });
    }
    for (const RuntimeSwizzle swizzle :
         {RuntimeSwizzle{}, {2}, {4}, {2, Bands::columns}, {4, Bands::columns}}) {
      if (!given.swizzle) attempt([&](Settings& next) { next.communication.swizzle = swizzle; });
    }
    if (!given_.on_chip.shuffle_k)
      attempt([&](Settings& next) {
        next.on_chip.shuffle_k = !kept_.on_chip.shuffle_k.value_or(false);
      });
    if (!given_.choice.swizzle) vary_swizzle();
  }

  const Settings& kept() const { return kept_; }

  void vary_product(const Problem& problem) {
    const auto is_open = [](std::string_view name) { return name == "auto"; };
    if (is_open(given_.choice.pipeline)) {
      for (const auto& policy : tilewright::aicore::detail::policies_of(pipeline::Auto{}))
        attempt([&](Settings& next) { next.choice.pipeline = policy.name(); });
    }
    if (is_open(given_.choice.schedule)) {
      for (const auto& schedule : detail::Schedules::schedules)
        attempt([&](Settings& next) { next.choice.schedule = schedule.name(); });
    }

    if (!given_.on_chip.shuffle_k)
      attempt([&](Settings& next) { next.on_chip.shuffle_k = !best_.tiling.buffering.shuffle_k; });
    if (!given_.on_chip.padding)
      attempt([&](Settings& next) { next.on_chip.padding = !best_.tiling.buffering.padding; });
    if (!given_.choice.block) vary_l1_tile(problem);
    if (!given_.choice.swizzle) vary_swizzle();
    if (!given_.on_chip.l0c_stages)
      attempt(
          [&](Settings& next) { next.on_chip.l0c_stages = 3 - best_.tiling.buffering.l0c_stages; });
    for (Index stages = 2; !given_.choice.stages && stages <= 4; ++stages)
      attempt([&](Settings& next) { next.choice.stages = stages; });
  }

 private:
  /// Returns the sizes to try: the usual ones, and those that cut `extent` evenly for some cores.
  std::vector<Index> sizes_for(Index extent) const {
    std::vector<Index> sizes{128, 256, 64, 32, 512, 192, 96};
    const Index cores = *best_.choice.workers;
    for (const Index parts : {Index{1}, Index{2}, Index{3}, Index{4}, cores / 2, cores, 2 * cores})
      sizes.push_back(round_up(ceil_div(extent, std::max<Index>(parts, 1)), 16));
    std::vector<Index> distinct;
    for (const Index size : sizes) {
      if (size >= 16 && size <= std::min<Index>(round_up(extent, 16), 1024) &&
          std::ranges::count(distinct, size) == 0)
        distinct.push_back(size);
    }
    return distinct;
  }

  /// Tries each block with the deepest step that fits, and then the best block with shallower
  /// steps. Blocks that would leave most cores idle, or far outnumber the cores, are tried last.
  void vary_l1_tile(const Problem& problem) {
    std::vector<GemmShape> blocks;
    for (const Index m : sizes_for(problem.shape.m)) {
      for (const Index n : sizes_for(problem.shape.n)) blocks.push_back({m, n, 0});
    }
    std::ranges::stable_sort(
        blocks, {}, [&](GemmShape block) { return bytes_of_busiest_core(problem, block); });
    constexpr Index most_tried = 16;
    Index tried = 0;
    for (GemmShape block : blocks) {
      block.k = 2048 / element_bytes(problem.dtype);
      while (block.k >= 32 && !attempt([&](Settings& next) { next.choice.block = block; }))
        block.k /= 2;
      if (block.k >= 32 && ++tried == most_tried) break;
    }
    for (GemmShape block = best_.tiling.l1; (block.k /= 2) >= 64;)
      attempt([&](Settings& next) { next.choice.block = block; });
  }

  /// Returns a number proportional to what the busiest core loads, if blocks are not split.
  Index bytes_of_busiest_core(const Problem& problem, GemmShape block) const {
    const Index blocks =
        problem.batches * ceil_div(problem.shape.m, block.m) * ceil_div(problem.shape.n, block.n);
    return ceil_div(blocks, *best_.choice.workers) * (block.m + block.n);
  }

  void vary_swizzle() {
    for (const Index height : {1, 2, 3, 4, 6, 8}) {
      for (const Bands bands : {Bands::rows, Bands::columns})
        attempt([&](Settings& next) { next.choice.swizzle = {height, bands}; });
    }
  }

  /// Simulates a change, and returns whether it could run. The change is kept only if it gains
  /// 0.1%, so that the simpler setting wins a tie.
  bool attempt(FunctionRef<void(Settings&)> change) {
    if (progress_) progress_(std::min(elapsed() / seconds_, 1.0));
    if (elapsed() >= seconds_) return false;
    Settings next = kept_;
    change(next);
    Result<Run> run = simulate_(next);
    if (run.ok() && run->report.microseconds < 0.999 * best_.report.microseconds) {
      kept_ = next;
      best_ = std::move(*run);
      improved_ = true;
    }
    return run.ok();
  }

  double elapsed() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  Simulate simulate_;
  const Settings& given_;
  Settings kept_;
  Run best_;
  double seconds_;
  const std::function<void(double)>& progress_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool improved_ = false;
};

Status check_seconds(double seconds) {
  return seconds > 0 && !std::isinf(seconds) ? Status()
                                             : invalid_value("seconds must be a positive number");
}

}  // namespace

Result<Tuned> tune(const Problem& problem, const Settings& settings, double seconds,
                   const std::function<void(double)>& progress) {
  TILEWRIGHT_TRY(check_seconds(seconds));
  Settings plain = settings;
  if (plain.choice.pipeline == "auto") plain.choice.pipeline = pipeline::Pingpong::name;
  if (plain.choice.schedule == "auto") plain.choice.schedule = schedule::DataParallel<>::name;
  Result<Run> first = simulate(problem, plain);
  if (!first.ok())
    first = simulate(problem, settings);  // A given tile may fit only another policy.
  TILEWRIGHT_TRY(first.status());
  const auto timed = [&](const Settings& own) { return simulate(problem, own); };
  return Search(timed, settings, std::move(*first), seconds, progress).run([&](Search& search) {
    search.vary_product(problem);
  });
}

Result<Tuned> tune(const DistributedProblem& problem, const Settings& settings, double seconds,
                   const std::function<void(double)>& progress) {
  TILEWRIGHT_TRY(check_seconds(seconds));
  const auto timed = [&](Settings own) {
    own.measures_hidden = false;
    return simulate(problem, own);
  };
  Settings plain = settings;
  if (plain.choice.pipeline == "auto") plain.choice.pipeline = pipeline::Pingpong::name;
  Result<Run> first = timed(plain);
  TILEWRIGHT_TRY(first.status());
  Settings best;
  Tuned tuned =
      Search(timed, settings, std::move(*first), seconds, progress).run([&](Search& search) {
        search.vary_communication();
        best = search.kept();
      });
  Result<Run> whole = simulate(problem, best);
  TILEWRIGHT_TRY(whole.status());
  tuned.best = std::move(*whole);
  return tuned;
}

}  // namespace tilewright::ops::aicore
