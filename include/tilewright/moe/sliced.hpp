#pragma once

#include "tilewright/moe/routes.hpp"

namespace tilewright::detail {

/// The MoE of a few tokens, as two tile programs. In the first, each worker makes its slice of
/// every used expert's intermediate. In the second, it makes its slice of the output from all of
/// them.
///
/// Whole experts would leave most of a large machine idle, and move between NUMA nodes as the
/// routes change. Slices do neither, need no lock to add up, and have a plan that serves any
/// routes. In batch-invariant mode the two ways give the same bits.
template <class B, class Parts>
class SlicedMoe final : public GraphNode {
  using Call = FeedForwardCall<B, Parts>;

 public:
  enum class Routing : std::uint8_t { given, any };

  static bool suits(const Call& call, const Routes& routes) {
    constexpr Index most_tokens = 16;
    return call.given().options.choice == FusedChoice{} && call.tokens() <= most_tokens &&
           !call.given().out.layout().empty() && call.size().inner_size > 0 &&
           routes.ids.columns() > 0;
  }

  /// Every expert that the plan is to serve must have been checked.
  SlicedMoe(const Call& call, const AnyExperts& experts, const Routes& routes)
      : call_(call), experts_(experts), routes_(routes), sorted_(routes.ids, experts.count) {
    call_.choose_tiles({"auto", 1, false, call_.tokens(), {}, {}}, call_.tokens());
    blocks_.reserve(sorted_.tokens().size());
    list_blocks();
  }

  /// Plans for the routes as they are, and goes on to run if `runs`. Returns the scratch bytes.
  Result<Index> process(bool runs) {
    TILEWRIGHT_TRY(plan(Routing::given, runs));
    const Index own_bytes = std::max(up_->plan().workspace_bytes, down_->plan().workspace_bytes);
    if (!runs || is_only_inspected()) return shared_bytes() + own_bytes;
    const Context& context = call_.given().options.context;
    const auto both = [&](const Workers& workers, std::byte* memory) {
      up_->run_on(workers, memory + shared_bytes(), up_body(memory));
      down_->run_on(workers, memory + shared_bytes(), down_body(memory));
    };
    const int workers = std::max(up_->plan().workers, down_->plan().workers);
    TILEWRIGHT_TRY(with_reductions(call_.given().epilogue, context.resolved_batch_invariant(), [&] {
      return catching_refusal([&] {
        return with_workers(
            context, workers, shared_bytes() + own_bytes, nullptr, [&] { return facts(); }, both);
      });
    }));
    return 0;
  }

  Status plan(Routing routing, bool is_to_run) {
    routing_ = routing;
    LaunchOptions options = call_.launch_options("moe", route_count());
    const Result<int> threads = options.context.resolved_threads();
    TILEWRIGHT_TRY(threads.status());
    const Index workers =
        useful_workers(call_.cycles(1) * real(size().inner_size * route_count()), *threads);
    options.workers = workers;
    options.deals_ranges = true;

    // The experts are in enough groups to give the workers equal shares, and two each if possible.
    // The groups of one slice are consecutive shares, so the slice stays with the same few workers.
    inner_ = sliced(size().inner_size, workers);
    const Index slices = ceil_div(inner_.size, inner_.block);
    const Index wanted = workers / std::gcd(workers, slices);
    groups_ = std::min(std::max<Index>(wanted, workers > 1 ? 2 : 1), most_blocks());
    const auto keep = [&](auto& kept, const Axis& axis, const Tiling& tiling, const auto& body) {
      // Only the last slice may be narrower.
      const std::array<Index, 2> samples{0, tiling.grid(1).blocks() - 1};
      options.samples = std::span(samples).first(axis.size % axis.block == 0 ? 1 : 2);
      auto planned = keep_launch<Parts>(whole_blocks, tiling, body, options, is_to_run);
      if (planned.ok()) kept.emplace(std::move(*planned));
      return planned.status();
    };
    TILEWRIGHT_TRY(keep(up_, inner_, {.batches = slices * groups_}, up_body(nullptr)));
    options.kind.name = "moe_down";
    const Axis outputs = sliced(size().output_size, workers);
    return keep(down_, outputs, {.columns = outputs}, down_body(nullptr));
  }

  /// The first stage sorts the routes, which have been checked.
  NodeNeeds needs() const override {
    const kernel::detail::LaunchMemory& up = up_->memory();
    const kernel::detail::LaunchMemory& down = down_->memory();
    return {{1, up.workers(), down.workers()},
            std::max(up.counter_bytes(), down.counter_bytes()),
            shared_bytes(),
            std::max(up.worker_bytes(), down.worker_bytes())};
  }

  Footprint footprint(int stage, int task) const override {
    if (stage == 0) return {};
    const Footprint all = stage == 1 ? up_->footprint(task, up_body(nullptr))
                                     : down_->footprint(task, down_body(nullptr));
    return {all.bytes};  // Which expert comes first is not known.
  }

  void run(int stage, int task, const TaskMemory& memory, Tracer tracer) override {
    if (stage == 1) return up_->run_worker(task, memory, tracer, up_body(memory.shared));
    if (stage == 2) return down_->run_worker(task, memory, tracer, down_body(memory.shared));
    sorted_.sort(routes_.ids);
    list_blocks();
  }

 private:
  /// Some of one expert's sorted routes: no more than there are tokens.
  struct Block {
    Index expert;
    Range rows;
  };

  static constexpr schedule::DataParallel<> whole_blocks{};

  static Axis sliced(Index size, Index workers) {
    return {size, round_up(ceil_div(size, workers), tile::panel_width)};
  }

  const FeedForwardBlocking& size() const { return call_.size(); }
  Index route_count() const { return std::ssize(sorted_.tokens()); }
  Index most_blocks() const { return std::min(route_count(), experts_.count); }

  void list_blocks() {
    blocks_.clear();
    for (Index expert = 0; expert < experts_.count; ++expert) {
      for (Index block = 0; block * call_.tokens() < sorted_.count(expert); ++block)
        blocks_.push_back({expert, sorted_.block(expert, block, call_.tokens())});
    }
  }

  /// Calls `function` for the blocks of one of `groups`. To size the memory it calls it for every
  /// block that the plan must serve, and to price any routes for as many as there can be.
  void for_each_block(auto& worker, Index group, Index groups, const auto& function) const {
    const bool is_any = routing_ == Routing::any && !worker.is_running();
    const Index heights = worker.is_sizing() ? call_.tokens() : 1;
    const Index count = !is_any              ? std::ssize(blocks_)
                        : worker.is_sizing() ? experts_.count * heights
                                             : most_blocks();
    const Range own = worker.is_sizing() ? Range{0, count} : even_part(count, groups, group);
    for (const Range step : worker.steps(own, 1)) {
      function(is_any ? Block{step.begin / heights, {0, step.begin % heights + 1}}
                      : nth(blocks_, step.begin));
    }
  }

  // The shared memory holds the tokens' sums, and then the intermediate of each sorted route.

  Index sums_bytes() const {
    return call_.tokens() * odd_line_stride(size().output_size, DType::f32) * bytes_of<f32>;
  }

  Index shared_bytes() const {
    return sums_bytes() + route_count() * odd_line_stride(size().inner_size, size().operand) *
                              element_bytes(size().operand);
  }

  View<f32> sums_in(std::byte* shared) const {
    return view(row_major(reinterpret_cast<f32*>(shared), call_.tokens(), size().output_size,
                          odd_line_stride(size().output_size, DType::f32)));
  }

  View<void> intermediate_in(std::byte* shared) const {
    const std::array strides{odd_line_stride(size().inner_size, size().operand), Index{1}};
    return view(AnyOutput(shared != nullptr ? shared + sums_bytes() : nullptr, size().operand,
                          ArrayLayout(std::array{route_count(), size().inner_size}, strides)));
  }

  auto up_body(std::byte* shared) const {
    return [this, shared](auto& worker, const Item& item) {
      std::optional<Staged> staged;
      std::span<const Index> staged_tokens;
      const Range slice = inner_.range({item.batch / groups_, 1});
      for_each_block(worker, item.batch % groups_, groups_, [&](const Block& block) {
        const auto tokens = sorted_.tokens().subspan(static_cast<std::size_t>(block.rows.begin),
                                                     static_cast<std::size_t>(block.rows.size));
        if (!std::ranges::equal(tokens, std::exchange(staged_tokens, tokens)))
          staged.emplace(call_.stage(worker, item, IndexList(tokens), false));
        const View<void> own = intermediate_in(shared).rows(block.rows).columns(slice);
        call_.intermediate(worker, block.expert, experts_.weights(block.expert), *staged, slice,
                           [&](const Tile& /*ups*/) { return own; });
      });
    };
  }

  auto down_body(std::byte* shared) const {
    return [this, shared](auto& worker, const Item& item) {
      const View<f32> sums = sums_in(shared).columns(item.columns);
      const bool in_steps = call_.given().options.context.resolved_batch_invariant();
      worker.store(sums, 0.0F);
      for_each_block(worker, 0, 1, [&](const Block& block) {
        const Tile results = worker.tile(block.rows.size, item.columns.size);
        bool adds = start_from_bias(worker, results, experts_, block.expert, item.columns);
        const typename Call::Layer layer(experts_.weights(block.expert).down);
        for (const Range inner :
             worker.steps({0, size().inner_size}, in_steps ? size().step : size().inner_size)) {
          const View<void> hidden = intermediate_in(shared).rows(block.rows).columns(inner);
          const auto down = layer.rows(inner).columns(item.columns);
          std::exchange(adds, true) ? worker.matmul_add(results, hidden, down)
                                    : worker.matmul_into(results, hidden, down);
        }
        add_results(worker, results, routes_, sorted_, block.rows, sums);
      });
      worker.store(view(call_.given().out).columns(item.columns), worker.load(sums),
                   call_.given().epilogue.on(call_.isa()));
    };
  }

  /// The plans have counted only their samples, so this counts the work from the routes.
  CallFacts facts() const {
    CallFacts told = up_->facts();
    told.matrices = told.shape.m = 0;
    told.operations = 0;
    told.bytes =
        real(call_.tokens() * size().output_size * element_bytes(call_.given().out.dtype()));
    for (Index last = -1; const Block& block : blocks_) {
      const bool is_new = std::exchange(last, block.expert) != block.expert;
      told.shape.m += block.rows.size;
      told.matrices += is_new ? 1 : 0;
      const FeedForwardWeights own = experts_.weights(block.expert);
      for (const auto& layer : {std::optional(own.up), std::optional(own.down), own.gate}) {
        if (!layer) continue;
        const double weights = real(layer->n() * layer->k());
        told.operations += 2 * real(block.rows.size) * weights;
        if (is_new) told.bytes += weights * SlicedGemm<B, Parts>::bytes_per_weight(*layer);
      }
    }
    return told;
  }

  Call call_;
  AnyExperts experts_;
  Routes routes_;
  ExpertRows sorted_;
  std::vector<Block> blocks_;
  Routing routing_ = Routing::given;
  Axis inner_{};
  Index groups_ = 1;
  std::optional<PlannedLaunch<Parts>> up_;
  std::optional<PlannedLaunch<Parts>> down_;
};

}  // namespace tilewright::detail
