#pragma once

#include "tilewright/device/any_epilogue.hpp"
#include "tilewright/device/fused_choice.hpp"
#include "tilewright/device/launch.hpp"
#include "tilewright/epilogue/functions.hpp"
#include "tilewright/epilogue/reduction.hpp"
#include "tilewright/runtime/row_shares.hpp"

namespace tilewright {

/// The layers of down(gate(x) ∘ up(x)), or of down(up(x)). Each may have its own format.
struct FeedForwardWeights {
  WeightView up;    ///< [intermediate, input]
  WeightView down;  ///< [output, intermediate]
  std::optional<WeightView> gate{};
};

/// How an Ffn or a Moe runs.
struct FeedForwardSettings {
  Context context{};
  FusedChoice choice{};

  /// The activations' format for quantised weights. For int8 or int4, all must be integer formats.
  ActivationFormat activations = ActivationFormat::automatic;

  /// Borrowed. It is used if `choice` leaves everything open.
  const Tuning* tuning = nullptr;
};

namespace detail {

/// The sizes of a feed-forward network, and of its tiles.
struct FeedForwardBlocking {
  Index input_size = 0;
  Index inner_size = 0;  ///< The size of the intermediate.
  Index output_size = 0;
  bool gated = false;
  DType operand = DType::f32;  ///< The type in which the products take A.

  Index rows = 1;   ///< Tokens in a block.
  Index step = 1;   ///< Columns of the intermediate in a step. A block is split only between steps.
  Index width = 1;  ///< The most columns that are computed at once, in whole steps.

  Index steps() const { return std::max<Index>(ceil_div(inner_size, step), 1); }
};

template <class B>
concept FeedForwardType = Element<B> || std::same_as<B, Quantized> || std::is_void_v<B>;

/// The gate that an Ffn or a Moe has unless it is given another.
struct DefaultGate {};

/// What Ffn and Moe share: their checks, their tiles, and the body that computes a block. An FFN is
/// expert 0.
template <class B, class Parts>
class FeedForwardCall {
  using TargetList = typename Parts::TargetList;
  using Products = SlicedGemm<B, Parts>;
  using Blocking = FeedForwardBlocking;

 public:
  using Layer = TransposedWeights<B>;

  struct Arguments {
    AnyArray x;
    std::optional<AnyPrologue> prologue;
    Index experts;
    FunctionRef<FeedForwardWeights(Index)> weights;
    AnyOutput out;
    AnyEpilogue<TargetList> gate;
    AnyEpilogue<TargetList> epilogue;
    const FeedForwardSettings& options;

    /// Returns a copy that `graph` keeps, and adds its arrays to the call's. The weights and the
    /// two epilogues must already be kept.
    const Arguments& recorded(Graph& graph, GraphArrays& arrays) const {
      FeedForwardSettings& settled = graph.keep(options);
      settled.context = options.context.settled();
      settled.choice = kept_choice(graph, options.choice);
      arrays.read(x).write(out).use_operands_of(gate).use_operands_of(epilogue);
      for (Index expert = 0; expert < experts; ++expert) {
        const FeedForwardWeights own = weights(expert);
        arrays.read(own.up.plain(), own.down.plain(), own.gate ? own.gate->plain() : std::nullopt);
      }
      return graph.keep(
          Arguments{x, prologue ? std::optional(prologue->recorded(graph, arrays)) : std::nullopt,
                    experts, weights, out, gate, epilogue, settled});
    }
  };

  explicit FeedForwardCall(const Arguments& arguments) : given_(arguments) {}

  /// Checks the arguments and the first expert's weights. `check_expert` checks the others.
  Status check() {
    const auto& [x, prologue, experts, weights, out, gate, epilogue, options] = given_;
    TILEWRIGHT_TRY(check_array("x", x));
    if (x.layout().rank() == 0)
      return invalid_value("x has no dimensions; it must be [..., input size]");
    const FeedForwardWeights first = weights(0);
    size_ = {x.columns(), first.up.n(), first.down.n(), first.gate.has_value()};
    TILEWRIGHT_TRY(check_array("out", out));
    TILEWRIGHT_TRY(check_expert(0));
    ArrayLayout shape = x.layout();
    shape.set(0, size_.output_size, 1);
    TILEWRIGHT_TRY(check_shaped("out", out, shape));
    TILEWRIGHT_TRY(check_output("out", out, {{"x", x}}));
    if (prologue) TILEWRIGHT_TRY(prologue->check(x, out, epilogue));
    TILEWRIGHT_TRY(check_epilogue(epilogue, out, out.layout(),
                                  std::array{epilogue::Operand{"x", x}}, Reductions::allowed));
    if (epilogue.products() > 1)
      return invalid_value("the epilogue reads 2 products; it must read 1");
    TILEWRIGHT_TRY(check_gate());

    const Result<Isa> isa = TargetList::choose(options.context.isa);
    TILEWRIGHT_TRY(isa.status());
    TargetList::dispatch(*isa, [&]<class Target>(Target) {
      machine_ = block::Machine::of<Target, bf16, bf16>(caches(), 1);
    });
    return {};
  }

  Status check_expert(Index expert) {
    const FeedForwardWeights own = given_.weights(expert);
    const auto check = [&](std::string_view name, const WeightView& view, Index n,
                           Index k) -> Status {
      TILEWRIGHT_TRY(Products::check(name, view, given_.out, given_.options.activations));
      all_bf16_ = all_bf16_ && view.dtype() == DType::bf16;
      if (view.n() == n && view.k() == k) return {};
      return invalid_value(name, " has shape [", view.n(), ", ", view.k(), "]; it must be [", n,
                           ", ", k, "], for an x of ", given_.x.layout().shape_text(),
                           " and an intermediate size of ", size_.inner_size);
    };
    if (own.gate.has_value() != size_.gated)
      return invalid_value("every expert must have a gate, or none");
    TILEWRIGHT_TRY(check("up", own.up, size_.inner_size, size_.input_size));
    if (own.gate) TILEWRIGHT_TRY(check("gate", *own.gate, size_.inner_size, size_.input_size));
    TILEWRIGHT_TRY(check("down", own.down, size_.output_size, size_.inner_size));
    divisible_ = divisible_ && Products::can_cut_along_k(own.down);
    if (Products::has_superblocks(own.down)) step_granule_ = formats::superblock_depth;
    return {};
  }

  const Arguments& given() const { return given_; }
  Isa isa() const { return machine_.isa; }

  /// The type in which the products take A, going by the experts that have been checked.
  DType operand() const {
    return all_bf16_ && given_.x.dtype() == DType::bf16 ? machine_.operand : DType::f32;
  }

  const Blocking& size() const { return size_; }
  Index tokens() const { return rows_of(given_.x); }

  /// Estimates one worker's time for `rows` tokens and one column of the intermediate.
  double cycles(Index rows) const {
    return product_cycles(rows, real(weights_per_column()), machine_.lanes);
  }

  /// Chooses tiles for blocks of up to `tallest` rows. Every expert in use must be checked first.
  ///
  /// In batch-invariant mode the steps depend on the weights' shape alone, and each is summed on
  /// its own. Their number is a multiple of `step_multiple`, unless they would then be narrow.
  void choose_tiles(const FusedPlan& plan, Index tallest, Index step_multiple = 1) {
    const Index inner = std::max<Index>(size_.inner_size, 1);
    size_.operand = operand();
    size_.rows =
        std::max<Index>(plan.rows ? std::min(*plan.rows, tallest)
                                  : even_piece(tallest, most_rows(), machine_.row_granule()),
                        1);
    if (!divisible_) {
      size_.step = size_.width = inner;
    } else if (plan.depth) {
      size_.step = size_.width = *plan.depth;
    } else if (given_.options.context.resolved_batch_invariant()) {
      const Index steps = round_up(ceil_div(inner, 1024), step_multiple);
      size_.step = size_.width =
          std::max<Index>(round_up(ceil_div(inner, steps), step_granule_), 256);
    } else {
      // Quantised weights prefer steps of whole runs. The gate's and up's sums should stay in L2.
      const Index fitting = machine_.caches.l2_share() / (4 * size_.rows * bytes_of<f32>);
      size_.step = inner >= 4 * Index{plan.workers} * tile::detail::longest_run
                       ? tile::detail::longest_run
                       : 64;
      size_.width = std::clamp<Index>(round_down(fitting, 256), 1024, 4096);
      size_.width = std::min(size_.width, round_up(inner, size_.step));
    }
  }

  /// Makes the number of blocks of tokens a multiple of `multiple`, unless they would be too short.
  void cut_tokens(Index multiple) {
    constexpr Index fewest_rows = 32;
    const Index blocks = round_up(ceil_div(tokens(), size_.rows), multiple);
    if (blocks == 0 || tokens() / blocks < fewest_rows) return;
    size_.rows = std::min(size_.rows, round_up(ceil_div(tokens(), blocks), machine_.row_granule()));
  }

  /// Returns the tiling. Its depth is the intermediate's axis, over which the down product sums.
  Tiling tiling(Index experts, Index rows) const {
    return {.batches = size_.output_size > 0 ? experts : 0,
            .rows = {rows, size_.rows},
            .depth = {size_.inner_size, size_.step}};
  }

  /// Returns the options for a launch of `rows` rows in all. The caller then chooses the workers.
  LaunchOptions launch_options(std::string_view name, Index rows) const {
    return {.context = given_.options.context,
            .tuning = given_.options.tuning,
            .activations = given_.options.activations,
            .kind = {name,
                     {rows, size_.inner_size, size_.input_size},
                     given_.experts,
                     name_of(given_.x.dtype()),
                     given_.weights(0).up.format()}};
  }

  /// Stages the item's tokens: the rows of x that `chosen` names, or else the item's own rows.
  /// `reusable` is as in StageOptions.
  Staged stage(auto& worker, const Item& item, std::optional<IndexList> chosen,
               bool reusable = true) const {
    const View<const void> x = view(given_.x);
    return worker.stage(chosen ? x : x.rows(item.rows), {.weights = size_.operand,
                                                         .rows = chosen,
                                                         .prologue = given_.prologue,
                                                         .reusable = reusable});
  }

  /// Computes the columns `inner` of an expert's intermediate, and returns where they are.
  /// `destination(up's product)` gives that place, which may be the same tile.
  auto intermediate(auto& worker, Index expert, const FeedForwardWeights& own, const Staged& tokens,
                    Range inner, const auto& destination) const {
    const Tile first = worker.matmul(tokens, Layer(own.gate.value_or(own.up)).columns(inner));
    const Tile ups = own.gate ? worker.matmul(tokens, Layer(own.up).columns(inner)) : first;
    const auto hidden = destination(ups);
    worker.apply(hidden, first, ups, {{expert}, {0, ups.height()}, inner}, given_.gate.on(isa()));
    return hidden;
  }

  /// Sets `sums` to, or adds to them, what the item's columns of the intermediate contribute. The
  /// intermediate is made a tile at a time, and is the left operand of the down product.
  void compute(auto& worker, const Item& item, const Staged& tokens, const Tile& sums,
               bool adds) const {
    const FeedForwardWeights own = given_.weights(item.batch);
    if (item.depth.size == 0 && !adds) worker.assign(sums, 0);
    const Index width = even_piece(item.depth.size, size_.width, size_.step);
    for (const Range inner : worker.steps(item.depth, width)) {
      const auto project_down = [&](const auto& destination) {
        const auto hidden = intermediate(worker, item.batch, own, tokens, inner, destination);
        const Layer down = Layer(own.down).rows(inner);
        std::exchange(adds, true) ? worker.matmul_add(sums, hidden, down)
                                  : worker.matmul_into(sums, hidden, down);
      };
      if (size_.operand == DType::f32) {
        project_down([](const Tile& ups) { return ups; });
      } else {
        project_down(
            [&](const Tile&) { return worker.buffer(sums.height(), inner.size, size_.operand); });
      }
    }
  }

 private:
  /// Returns the height of the tallest block. It is enough that rereading the weights for each
  /// block takes a small part of the time, or somewhat less if the tokens then stay in L2.
  Index most_rows() const {
    constexpr Index plenty = 528;
    if (!divisible_) return plenty / 4;
    const Index fitting =
        machine_.caches.l2_share() / (2 * std::max<Index>(size_.input_size, 1) * bytes_of<f32>);
    return fitting >= plenty / 3 ? std::min(fitting, plenty) : plenty;
  }

  Index weights_per_column() const {
    return size_.input_size * (size_.gated ? 2 : 1) + size_.output_size;
  }

  Status check_gate() const {
    const int products = size_.gated ? 2 : 1;
    TILEWRIGHT_TRY(given_.gate.status());
    if (given_.gate.products() != products) {
      return invalid_value("the activation reads ", given_.gate.products(),
                           " product(s); it must read ",
                           size_.gated ? "2, the gate's and up's" : "1, as there is no gate");
    }
    const ArrayLayout shape(std::array{given_.experts, Index{1}, size_.inner_size});
    Status status;
    given_.gate.for_each_operand([&](const epilogue::Operand& operand) {
      if (status.ok()) status = check_array(operand.name, operand.array, Kinds::numbers);
      if (status.ok() && (operand.written || !broadcasts(operand.array.layout(), shape))) {
        status = invalid_value(operand.name, " has shape ", operand.array.layout().shape_text(),
                               "; in the activation it must only be read, and broadcast to ",
                               shape.shape_text());
      }
      if (status.ok()) status = check_disjoint("out", given_.out, operand.name, operand.array);
    });
    return status;
  }

  const Arguments& given_;
  Blocking size_;
  block::Machine machine_;
  bool all_bf16_ = true;
  Index step_granule_ = 64;
  bool divisible_ = true;  ///< Whether a block can be cut along the intermediate.
};

/// Calls `function` with `gate`, or for a DefaultGate with SiLU.
template <class Gate, class Function>
auto with_gate(const Gate& gate, bool gated, const Function& function) {
  if constexpr (std::same_as<Gate, DefaultGate>) {
    return gated ? function(silu(acc) * acc2) : function(silu(acc));
  } else {
    static_assert(Epilogue<Gate>,
                  "The gate must be a tree or a Program; wrap a lambda as tw::map(tw::acc, "
                  "tw::acc2, lambda).");
    return function(gate);
  }
}

}  // namespace detail
}  // namespace tilewright
