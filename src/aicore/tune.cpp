#include <chrono>

#include "timed_product.hpp"

namespace tilewright::ops::aicore {
namespace {

/// A search that varies one open setting at a time, and keeps each change that is faster.
class Search {
 public:
  Search(const Problem& problem, const Settings& given, Run first, double seconds,
         const std::function<void(double)>& progress)
      : problem_(problem),
        given_(given),
        kept_(given),
        best_(std::move(first)),
        seconds_(seconds),
        progress_(progress) {
    kept_.choice.pipeline = best_.choice.pipeline;
    kept_.choice.schedule = best_.choice.schedule;
  }

  Tuned run() && {
    const double untuned = best_.report.microseconds;
    const auto is_open = [](std::string_view name) { return name == "auto"; };
    do {
      improved_ = false;
      if (is_open(given_.choice.pipeline)) {
        for (const auto& policy : tilewright::aicore::detail::policies_of(pipeline::Auto{}))
          attempt([&](Settings& next) { next.choice.pipeline = policy.name(); });
      }
      if (is_open(given_.choice.schedule)) {
        for (const auto& schedule : detail::Schedules::schedules)
          attempt([&](Settings& next) { next.choice.schedule = schedule.name(); });
      }

      if (!given_.on_chip.shuffle_k)
        attempt(
            [&](Settings& next) { next.on_chip.shuffle_k = !best_.tiling.buffering.shuffle_k; });
      if (!given_.on_chip.padding)
        attempt([&](Settings& next) { next.on_chip.padding = !best_.tiling.buffering.padding; });
      if (!given_.choice.block) vary_l1_tile();
      if (!given_.choice.swizzle) vary_swizzle();
      if (!given_.on_chip.l0c_stages)
        attempt([&](Settings& next) {
          next.on_chip.l0c_stages = 3 - best_.tiling.buffering.l0c_stages;
        });
      for (Index stages = 2; !given_.choice.stages && stages <= 4; ++stages)
        attempt([&](Settings& next) { next.choice.stages = stages; });
    } while (improved_ && elapsed() < seconds_);
    return {std::move(best_), untuned, elapsed() < seconds_};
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
  void vary_l1_tile() {
    std::vector<GemmShape> blocks;
    for (const Index m : sizes_for(problem_.shape.m)) {
      for (const Index n : sizes_for(problem_.shape.n)) blocks.push_back({m, n, 0});
    }
    std::ranges::stable_sort(blocks, {},
                             [&](GemmShape block) { return bytes_of_busiest_core(block); });
    constexpr Index most_tried = 16;
    Index tried = 0;
    for (GemmShape block : blocks) {
      block.k = 2048 / element_bytes(problem_.dtype);
      while (block.k >= 32 && !attempt([&](Settings& next) { next.choice.block = block; }))
        block.k /= 2;
      if (block.k >= 32 && ++tried == most_tried) break;
    }
    for (GemmShape block = best_.tiling.l1; (block.k /= 2) >= 64;)
      attempt([&](Settings& next) { next.choice.block = block; });
  }

  /// Returns a number proportional to what the busiest core loads, if blocks are not split.
  Index bytes_of_busiest_core(GemmShape block) const {
    const Index blocks = problem_.batches * ceil_div(problem_.shape.m, block.m) *
                         ceil_div(problem_.shape.n, block.n);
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
    Result<Run> run = simulate(problem_, next);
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

  const Problem& problem_;
  const Settings& given_;
  Settings kept_;
  Run best_;
  double seconds_;
  const std::function<void(double)>& progress_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool improved_ = false;
};

}  // namespace

Result<Tuned> tune(const Problem& problem, const Settings& settings, double seconds,
                   const std::function<void(double)>& progress) {
  if (!(seconds > 0) || std::isinf(seconds))
    return invalid_value("seconds must be a positive number");
  Settings plain = settings;
  if (plain.choice.pipeline == "auto") plain.choice.pipeline = pipeline::Pingpong::name;
  if (plain.choice.schedule == "auto") plain.choice.schedule = schedule::DataParallel<>::name;
  Result<Run> first = simulate(problem, plain);
  if (!first.ok())
    first = simulate(problem, settings);  // A given tile may fit only another policy.
  TILEWRIGHT_TRY(first.status());
  return Search(problem, settings, std::move(*first), seconds, progress).run();
}

}  // namespace tilewright::ops::aicore
