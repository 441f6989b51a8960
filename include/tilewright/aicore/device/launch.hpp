#pragma once

#include "tilewright/aicore/kernel/group_kernel.hpp"
#include "tilewright/aicore/kernel/padding.hpp"
#include "tilewright/aicore/launch/options.hpp"
#include "tilewright/device/gemm_jobs.hpp"

namespace tilewright::aicore::detail {

using tilewright::detail::GemmJob;
using tilewright::detail::GemmMemory;

/// Records planned products as one kernel. They share one tiling and one schedule, and share s runs
/// on cube core s mod cores.
class Launch {
 public:
  /// All arguments are borrowed.
  Launch(Program& program, const Options& options, const Tiling& tiling, const OwnLoop& own_loop)
      : program_(program), options_(options), tiling_(tiling), own_loop_(own_loop) {}

  /// `products` is indexed by group. The Launch must outlive the program's run.
  void record(std::span<const GemmJob> jobs, std::span<const Product> products,
              const schedule::detail::AnySchedule& schedule, const GemmMemory& memory,
              std::byte* workspace) {
    Padding padding(program_);
    for (const GemmJob& job : jobs) {
      if (job.shares.size == 0) continue;
      PlacedProduct& placed = placed_.emplace_back(place(nth(products, job.group)));
      if (tiling_.buffering.padding) {
        placed.a = padding.aligned("padded a", placed.a);
        placed.b = padding.aligned("padded b", placed.b);
      }
      assign_tasks(job, placed, schedule, memory, workspace);
    }
    padding.finish();
    if (options_.split_tail) split_tail(tasks_);
    if (options_.samples()) keep_sample();
    record_cores();
  }

  /// The busiest core's work, over that which was recorded.
  double scale() const { return scale_; }

 private:
  /// Adds a product's arrays to GM, and decides whether the cube core applies its epilogue.
  PlacedProduct place(const Product& product) {
    const auto operand = [&](std::string_view name, const AnyArray& array,
                             std::optional<Format> format) {
      const GlobalArray given = program_.global(name, array);
      return format && *format != given.first.format ? program_.convert(name, array, *format)
                                                     : given;
    };
    PlacedProduct placed{
        &product, operand("a", product.a, options_.layout_a),
        operand("b", product.b,
                product.unpacked_b ? options_.layout_b.value_or(Format::zN) : options_.layout_b),
        program_.global("out", product.out)};
    for (const epilogue::Operand& own : product.operands) {
      const AnyOutput writable(const_cast<void*>(own.array.data()), own.array.dtype(),
                               own.array.layout());
      placed.operands.push_back(own.written ? program_.global(own.name, writable)
                                            : program_.global(own.name, own.array));
    }

    if (product.formula) placed.slots = product.formula->slots();
    placed.finishes_on_cube =
        !options_.through_ub && product.on_cube && has_room_for(*product.on_cube);
    if (placed.finishes_on_cube) {
      const CubeEpilogue& epilogue = *product.on_cube;
      if (epilogue.bias) placed.bias = program_.global("the bias", *epilogue.bias);
      if (epilogue.scales) placed.scales = program_.global("the scales", *epilogue.scales);
    }
    return placed;
  }

  /// Returns whether the cube core can apply the epilogue. The rows of bias and scales need room in
  /// L1 and in their tables, and the bias needs a flag. The bias table has the sums' type, so a
  /// bias of floats cannot be added to integer sums.
  bool has_room_for(const CubeEpilogue& epilogue) const {
    if (!epilogue.bias && !epilogue.scales) return true;
    const Chip& chip = program_.chip();
    const Index row = RowLoader::bytes(tiling_.l1.n);
    const Buffering& buffering = tiling_.buffering;
    const bool for_bias = row <= chip.capacity(Memory::bias) && is_element(tiling_.dtype) &&
                          std::max(tiling_.a_stages() + buffering.l1_stages,
                                   buffering.l0a_stages + buffering.l0b_stages) < Flag::ids;
    return !own_loop_ && tiling_.l1_bytes() + 2 * row <= chip.capacity(Memory::l1) &&
           (!epilogue.bias || for_bias) &&
           (!epilogue.scales || row <= chip.capacity(Memory::fixpipe));
  }

  /// Runs GemmKernel for each core to turn the job's shares into tasks and reductions.
  void assign_tasks(const GemmJob& job, const PlacedProduct& placed,
                    const schedule::detail::AnySchedule& schedule, const GemmMemory& memory,
                    std::byte* workspace) {
    const Index cores = program_.cube_cores();
    tasks_.resize(static_cast<std::size_t>(cores));
    memory.clear_counters(workspace);
    const Range first_shares = job.shares.part(0, cores);
    for (Index share = first_shares.begin; share < first_shares.end(); ++share) {
      const auto core = static_cast<int>(share % cores);
      TaskList list(program_, placed, memory.in(workspace, 0).own, nth(tasks_, core), reductions_);
      kernel::detail::ShareQueue queue({share, cores, ceil_div(job.shares.end() - share, cores)});
      const kernel::detail::TaskMemory own = memory.in(workspace, core);
      kernel::detail::Items items(job, schedule, own, share, queue);
      kernel::detail::GemmKernel(job.recipe, placed.product->out.layout(), items, own.own)
          .run(list, [](const Place& /*place*/) {});
    }
  }

  /// Cuts a large product down to each core's first blocks, and all pieces of split ones.
  void keep_sample() {
    constexpr double sample_multiplies = 200'000;
    const auto multiplies = [&](const Task& task) {
      return real(ceil_div(task.a.rows(), tiling_.l0.m) * ceil_div(task.b.columns(), tiling_.l0.n) *
                  std::max<Index>(ceil_div(task.a.columns(), tiling_.l0.k), 1));
    };
    double most = 0;
    double most_kept = 0;
    for (std::vector<Task>& tasks : tasks_) {
      double all = 0;
      double kept = 0;
      std::vector<Task> sample;
      for (const Task& task : tasks) {
        all += multiplies(task);
        if (kept * real(std::ssize(tasks_)) >= sample_multiplies && !task.shared) continue;
        kept += multiplies(task);
        sample.push_back(task);
      }
      tasks = std::move(sample);
      most = std::max(most, all);
      most_kept = std::max(most_kept, kept);
    }
    if (most_kept > 0) scale_ = most / most_kept;
  }

  void record_cores() {
    std::vector<Completion> completions;
    for (const Reduction& reduction : reductions_)
      completions.emplace_back(*reduction.placed->product, reduction.place);

    const auto up_to_last_piece = [](const std::vector<Task>& tasks) {
      return tasks.rend() - std::find_if(tasks.rbegin(), tasks.rend(),
                                         [](const Task& task) { return task.shared; });
    };
    Index strips = 1;
    for (const PlacedProduct& placed : placed_) strips = std::max(strips, placed.strips());
    Index latest = 0;
    for (const std::vector<Task>& tasks : tasks_)
      latest = std::max(latest, up_to_last_piece(tasks));

    for (Index core = 0; core < std::ssize(tasks_) && program_.status().ok(); ++core) {
      const std::vector<Task>& tasks = nth(tasks_, core);
      // A core with no piece of a split block joins the reductions at about the same time as the
      // others.
      const Index own = up_to_last_piece(tasks);
      GroupKernel(program_, core, tiling_, reductions_, completions, strips)
          .record(tasks, own > 0 ? own : std::min(latest, std::ssize(tasks)), own_loop_);
    }
  }

  Program& program_;
  const Options& options_;
  const Tiling& tiling_;
  const OwnLoop& own_loop_;
  std::deque<PlacedProduct> placed_;
  std::vector<std::vector<Task>> tasks_;
  std::vector<Reduction> reductions_;
  double scale_ = 1;
};

}  // namespace tilewright::aicore::detail
