#pragma once

#include "tilewright/aicore/launch/grouped_products.hpp"
#include "tilewright/ops/aicore_fused.hpp"

// What the fused operators on a chip share. Those that return no Status throw a Refusal.

namespace tilewright::ops::aicore::detail {

namespace model = tilewright::aicore;
using model::Kernel;
using model::detail::Formula;
using model::detail::value_of;
using ChipWeights = model::Weights;
using tilewright::detail::nth;
using tilewright::detail::require_ok;

template <class... Pieces>
void require(bool holds, const Pieces&... pieces) {
  if (!holds) require_ok(invalid_value(pieces...));
}

/// Makes the arrays of an operator that is only timed. They have addresses, and no memory.
class Placeholders {
 public:
  AnyOutput array(std::string_view name, DType dtype, std::initializer_list<Index> shape);

  /// The activations of a product, which may be bytes with scales.
  model::detail::Activations activations(const Types& types, Index batches, Index rows, Index k);

  /// [N, K] weights in the format that `types` names.
  ChipWeights weights(const Types& types, Index n, Index k, const Settings& settings);

 private:
  Index next_ = Index{1} << 52;
};

/// Requires sizes from 0 to 2^24.
void require_sizes(std::initializer_list<std::pair<std::string_view, Index>> sizes);

/// Requires floats.
DType result_type(const Types& types);

/// Makes a CPU operator's checks of its arguments, without running it.
void check_as_on_cpu(FunctionRef<Status()> call);

ChipWeights chip_weights(const WeightView& view, const Settings& settings);
Formula formula_of(const epilogue::Program& program);

/// Returns the Settings for an operator that is only timed.
Settings without_arithmetic(Settings settings);

/// Makes a kernel for `cards`, has `add` fill it and the Run's choices, and runs it.
Result<Run> run_kernel(const Settings& settings, Index cards, FunctionRef<void(Kernel&, Run&)> add);

/// The order of the blocks of a fused operator's products.
inline RuntimeSwizzle swizzle_of(const Settings& settings) {
  return settings.choice.swizzle.value_or(RuntimeSwizzle{3});
}

}  // namespace tilewright::ops::aicore::detail
