#pragma once

#include "tilewright/device/any_epilogue.hpp"
#include "tilewright/device/feed_forward/projector.hpp"
#include "tilewright/device/row_shares.hpp"
#include "tilewright/epilogue/functions.hpp"
#include "tilewright/kernel/feed_forward_worker.hpp"

namespace tilewright::detail {

template <class B>
concept FeedForwardType = Element<B> || std::same_as<B, Quantized> || std::is_void_v<B>;

/// The gate that an Ffn or a Moe has unless it is given another.
struct DefaultGate {};

/// What Ffn and Moe share: their checks, their tiles, and their workers' loops. An FFN is expert 0.
template <class B, class Parts>
class FeedForwardCall {
  using TargetList = typename Parts::TargetList;
  using Products = SlicedGemm<B, Parts>;
  using Blocking = block::detail::FeedForwardBlocking;

 public:
  struct Arguments {
    AnyArray x;
    std::optional<AnyPrologue> prologue;
    Index experts;
    FunctionRef<FeedForwardWeights(Index)> weights;
    AnyOutput out;
    AnyEpilogue<TargetList> gate;
    AnyEpilogue<TargetList> epilogue;
    const FeedForwardSettings& options;
  };

  explicit FeedForwardCall(const Arguments& arguments) : given_(arguments) {}

  /// All but the other experts' weights.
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
    if (prologue) TILEWRIGHT_TRY(prologue->check(x, out));
    TILEWRIGHT_TRY(
        check_epilogue(epilogue, out, out.layout(), std::array{epilogue::Operand{"x", x}}));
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
    return Products::check_first_row("down", own.down);
  }

  Isa isa() const { return machine_.isa; }
  const Blocking& size() const { return size_; }
  Index tokens() const { return rows_of(given_.x); }

  /// Whether a block can be cut along the intermediate.
  bool divisible() const { return divisible_; }

  /// Of one worker, for a block and one column of the intermediate. Fetching its weights costs as
  /// much as some more rows.
  double cycles(Index rows) const {
    return real(rows + 12) * real(weights_a_column()) / real(2 * machine_.lanes);
  }

  /// Once every expert that is used has been checked. Blocks have up to `tallest` rows.
  ///
  /// In batch-invariant mode the steps depend on the weights' shape alone, and each is summed on
  /// its own. Their number is a multiple of `step_multiple`, unless they would then be narrow.
  void choose_tiles(Index tallest, Index workers, Index step_multiple = 1) {
    const auto& [context, choice, activations] = given_.options;
    const Index inner = std::max<Index>(size_.inner_size, 1);
    size_.operand = all_bf16_ && given_.x.dtype() == DType::bf16 ? machine_.operand : DType::f32;
    size_.rows =
        std::max<Index>(choice.tile ? std::min(choice.tile->rows, tallest)
                                    : even_piece(tallest, most_rows(), machine_.row_granule()),
                        1);
    if (!divisible_) {
      size_.step = size_.width = inner;
    } else if (choice.tile) {
      size_.step = size_.width = choice.tile->depth;
    } else if (context.resolved_batch_invariant()) {
      const Index steps = round_up(ceil_div(inner, 1024), step_multiple);
      size_.step = size_.width = std::max<Index>(round_up(ceil_div(inner, steps), 64), 256);
    } else {
      // Quantised weights like whole runs, and the gate's and up's sums should stay in L2.
      const Index fitting = machine_.caches.l2_share() / (4 * size_.rows * bytes_of<f32>);
      size_.step =
          inner >= 4 * workers * tile::detail::longest_run ? tile::detail::longest_run : 64;
      size_.width = std::clamp<Index>(round_down(fitting, 256), 1024, 4096);
      size_.width = std::min(size_.width, round_up(inner, size_.step));
    }
  }

  /// Cuts the tokens into a multiple of so many blocks, unless that would leave them short.
  void cut_tokens(Index multiple) {
    constexpr Index fewest_rows = 32;
    const Index blocks = round_up(ceil_div(tokens(), size_.rows), multiple);
    if (given_.options.choice.tile || blocks == 0 || tokens() / blocks < fewest_rows) return;
    size_.rows = std::min(size_.rows, round_up(ceil_div(tokens(), blocks), machine_.row_granule()));
  }

  /// Starts planning the products, for this many workers each.
  void begin_plan(int workers) {
    const double bytes = real(weights_a_column() * size_.inner_size) *
                         Products::bytes_a_weight(given_.weights(0).up);
    projector_.emplace(given_.options, workers,
                       given_.experts > 1 || bytes > real(workers * machine_.caches.l2_share()));
  }

  /// Plans those of one item, by running the loop without memory.
  Status plan(Index expert, Index rows, Range inner, bool adds) {
    Status status;
    ScratchAllocator none;
    const FeedForwardWeights own = given_.weights(expert);
    const auto sums = kernel::detail::take_results(none, 1, size_)[0][0];
    block::detail::FeedForwardLoop(size_, none)
        .run(
            expert, inner, sums.slice({0, rows}, {0, size_.output_size}), adds,
            [&](const block::detail::Projection& part) {
              if (status.ok()) status = projector_->plan(own, part);
            },
            [](const epilogue::Tile&, const AnyOutput&) {}, {});
    return status;
  }

  /// One worker's loop. Its products run on `team`.
  class Worker final : public kernel::detail::FeedForwardWorker {
   public:
    Worker(const FeedForwardCall& call, ScratchAllocator& memory, const Workers& team)
        : call_(call),
          loop_(call.size_, memory),
          products_(memory.take<std::byte>(call.projector_->bytes())),
          team_(team) {}

    void pack(Index rows, FunctionRef<Index(Index)> token) override {
      const Arguments& given = call_.given_;
      Tracer{team_.timelines}.enter(Phase::pack);
      prepared_ = {};
      for (Index row = 0; row < rows; ++row) {
        const tile::InputRow from(given.x, token(row));
        if (given.prologue) {
          given.prologue->apply(call_.isa(), from, loop_.token(row));
          continue;
        }
        on_target<TargetList>(call_.isa(), [&]<class Target>(Target) {
          tile::detail::copy_row<Target>(from, loop_.token(row));
        });
      }
    }

    void run(Index expert, Range inner, const RowMajor<f32>& sums, bool adds) override {
      const FeedForwardWeights weights = call_.given_.weights(expert);
      const auto project = [&](const block::detail::Projection& part) {
        call_.projector_->run(weights, part, team_, products_, prepared_);
      };
      loop_.run(expert, inner, sums, adds, project, call_.given_.gate.on(call_.isa()),
                Tracer{team_.timelines});
    }

   private:
    const FeedForwardCall& call_;
    block::detail::FeedForwardLoop loop_;
    std::byte* products_;
    Workers team_;
    typename Products::Prepared prepared_;
  };

  /// Once every item has been planned.
  Index worker_bytes() const {
    ScratchAllocator none;
    const Worker worker(*this, none, {});
    return none.bytes();
  }

  /// For `rows` in all, which go through `experts` sets of weights.
  CallFacts facts(std::string_view name, std::string_view schedule, Index rows,
                  Index experts) const {
    const auto [up, down, gate] = given_.weights(0);
    const auto bytes = [](const WeightView& view) {
      return real(view.n() * view.k()) * Products::bytes_a_weight(view);
    };
    const double weights = real(weights_a_column()) * real(size_.inner_size);
    return {name,
            {rows, size_.inner_size, size_.input_size},
            experts,
            name_of(given_.x.dtype()),
            up.format(),
            name,
            schedule,
            2 * real(rows) * weights,
            real(experts) * (bytes(up) + bytes(down) + (gate ? bytes(*gate) : 0)),
            nullptr,
            name_of(isa()),
            projector_->multiplied()};
  }

 private:
  /// Enough that reading the weights again for each block is a small part of its time, or nearly so
  /// if the tokens then stay in L2.
  Index most_rows() const {
    constexpr Index plenty = 528;
    if (!divisible_) return plenty / 4;
    const Index fitting =
        machine_.caches.l2_share() / (2 * std::max<Index>(size_.input_size, 1) * bytes_of<f32>);
    return fitting >= plenty / 3 ? std::min(fitting, plenty) : plenty;
  }

  Index weights_a_column() const {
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
      if (status.ok()) status = check_apart("out", given_.out, operand.name, operand.array);
    });
    return status;
  }

  const Arguments& given_;
  Blocking size_;
  block::Machine machine_;
  bool all_bf16_ = true;
  bool divisible_ = true;
  std::optional<Projector<B, Parts>> projector_;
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

}  // namespace tilewright::detail
