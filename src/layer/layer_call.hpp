#pragma once

#include "tilewright/ops/layer.hpp"
#include "tilewright/ops/norm.hpp"
#include "tilewright/ops/rows.hpp"
#include "tilewright/runtime/scratch_allocator.hpp"

namespace tilewright::ops::detail {

/// A matrix with a row for each token, and any norm that the products which read it must apply.
struct LayerInput {
  AnyArray x;
  std::optional<Norm> norm{};
};

/// Where a mixer's or an FFN's result goes, and what is first added to it.
struct LayerOutput {
  AnyOutput out;
  std::optional<AnyArray> residual{};
};

inline Index outputs_of(const Projection& own) { return own.weights.layout().extent(1); }
inline Index inputs_of(const Projection& own) { return own.weights.layout().extent(0); }

/// Divides an axis of an array in two, of which the outer has `count` parts.
template <class T>
Array<T> split_axis(const Array<T>& array, int axis, Index count) {
  const Index size = array.layout().extent(axis) / std::max<Index>(count, 1);
  ArrayLayout layout = array.layout().with_axis(axis + 1);
  layout.set(axis + 1, count, size * array.layout().stride(axis));
  layout.set(axis, size, array.layout().stride(axis));
  return array.with_layout(layout);
}

/// Takes consecutive parts from an array's last axis.
class Columns {
 public:
  explicit Columns(const AnyOutput& whole) : whole_(whole) {}

  AnyOutput take(Index count) {
    return part_of(whole_, 0, {std::exchange(next_, next_ + count), count});
  }

  /// Takes [..., heads, size].
  AnyOutput take(Index heads, Index size) { return split_axis(take(heads * size), 0, heads); }

 private:
  AnyOutput whole_;
  Index next_ = 0;
};

/// One pass through a layer's code. The first has no memory and calls no operator: it counts the
/// buffers, and checks the projections and the norms before the second writes anything.
class LayerCall {
 public:
  const LayerState& state;
  const LayerStep& step;
  const Context& context;
  const DType dtype;

  LayerCall(const LayerState& own_state, const LayerStep& own_step, DType type, std::byte* memory)
      : state(own_state),
        step(own_step),
        context(own_step.attention.context),
        dtype(type),
        memory_(memory),
        runs_(memory != nullptr) {}

  /// The most memory that the buffers have taken at once.
  Index bytes() const { return std::max(bytes_, memory_.bytes()); }

  AnyOutput take(Index rows, Index columns, std::optional<DType> type = std::nullopt) {
    return take_rows(memory_, rows, columns, type.value_or(dtype));
  }

  template <class T>
  Matrix<T> take_matrix(Index rows, Index columns) {
    return row_major(memory_.take<T>(rows * columns), rows, columns);
  }

  /// Frees the buffers that `function` takes, once it returns.
  Status scoped(const auto& function) {
    const tilewright::detail::ScratchAllocator before = memory_;
    Status status = function();
    bytes_ = bytes();
    memory_ = before;
    return status;
  }

  /// Calls `operate` in the second pass only.
  Status run(const auto& operate) const { return runs_ ? operate() : Status(); }

  /// `options` may have an activation, an epilogue or `fast_math`.
  Status project(const LayerInput& input, const Projection& projection, const LayerOutput& to,
                 LinearOptions options = {}) const;

  /// Each rank of any team has some of x's columns.
  Status project_and_sum_ranks(const AnyArray& x, const Projection& projection,
                               const LayerOutput& to) const;

  /// Returns the projections' outputs, side by side in a new buffer.
  Result<AnyOutput> project(const LayerInput& input, Projections projections);

  /// Does nothing if there is no norm.
  Status normalize_in_place(const AnyOutput& x, const std::optional<Norm>& norm) const {
    if (!norm) return {};
    return runs_ ? normalize(x, *norm, x, {}, context) : norm->check(x, x);
  }

  /// Writes the last value that `build(program)` makes.
  Status compute(const AnyOutput& out, const auto& build) const {
    return run([&] {
      epilogue::Program program;
      build(program);
      return evaluate(program, out, context);
    });
  }

  Status copy(const AnyArray& from, const AnyOutput& to) const {
    return compute(to, [&](epilogue::Program& program) { program.load(from); });
  }

  /// out = activation(gate) × values
  Status apply_gate(const AnyArray& gate, Activation activation, const AnyArray& values,
                    const AnyOutput& out) const;

 private:
  tilewright::detail::ScratchAllocator memory_;
  Index bytes_ = 0;
  bool runs_;
};

// Each mixer returns what the layer's `output` projects, which has `width` columns.

Result<AnyOutput> mix(LayerCall& call, const SelfAttention& mixer, const LayerInput& input,
                      Index width);
Result<AnyOutput> mix(LayerCall& call, const LatentAttention& mixer, const LayerInput& input,
                      Index width);
Result<AnyOutput> mix(LayerCall& call, const GatedDeltaNet& mixer, const LayerInput& input,
                      Index width);
Result<AnyOutput> mix(LayerCall& call, const Mamba2& mixer, const LayerInput& input, Index width);

Status feed_forward(LayerCall& call, const DenseFfn& ffn, const LayerInput& input,
                    const LayerOutput& to);
Status feed_forward(LayerCall& call, const RoutedFfn& ffn, const LayerInput& input,
                    const LayerOutput& to);

}  // namespace tilewright::ops::detail
