#pragma once

#include <optional>
#include <string_view>

#include "tilewright/device/options.hpp"
#include "tilewright/device/prologue.hpp"
#include "tilewright/epilogue/program.hpp"
#include "tilewright/ops/weights.hpp"

// The ready matrix products. They are compositions of tw::Gemm, compiled once for every type into
// the library tilewright::ops. On an error, nothing has been written.

namespace tilewright::ops {

enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu, sigmoid, tanh };

Result<Activation> parse_activation(std::string_view name);

/// Parses "auto", "float", "int8" or "int4".
Result<ActivationFormat> parse_activation_format(std::string_view name);

using Execution = GemmOptions;

/// `c` and `bias` broadcast to the result's shape.
struct MatmulOptions {
  std::optional<AnyArray> c{};  ///< It may be `out` itself. It is not read if beta is 0.
  f32 alpha = 1;
  f32 beta = 1;
  std::optional<AnyArray> bias{};
  Activation activation = Activation::none;

  /// Borrowed. It runs last, and its accumulator is the result of the rest.
  const epilogue::Program* epilogue = nullptr;

  /// A second b, of the first's shape and type, whose product is the epilogue's accumulator 1.
  std::optional<AnyArray> second_b{};

  Execution execution{};
};

/// The shape of a × b under NumPy's rules for batches and vectors, as a contiguous layout.
Result<ArrayLayout> matmul_shape(const ArrayLayout& a, const ArrayLayout& b);

/// The type that suits the result: a's, if it is a float. For operands of i8 or u8 it is i32 if the
/// options add nothing but arrays of i32, and otherwise f32.
DType matmul_dtype(DType a, const MatmulOptions& options);

/// out = activation(alpha × a × b + beta × c + bias)
///
/// Both operands are floats, or both are i8 or u8. For those, `out` may be i32 where that suits,
/// and is then exact; or a float; or i8 or u8, to which the f32 result is rounded with saturation.
/// A sum of their products that does not fit in 32 bits is an error.
Status matmul(const AnyArray& a, const AnyArray& b, const AnyOutput& out,
              const MatmulOptions& options = {});

/// A linear layer's [N, K] weights, packed or not. It borrows them.
class LinearWeights {
 public:
  LinearWeights(const Weights& packed) : packed_(&packed) {}

  template <std::convertible_to<AnyArray> Plain>
  LinearWeights(const Plain& plain) : plain_(plain) {}

  /// Null if they are not packed.
  const Weights* packed() const { return packed_; }
  const AnyArray& plain() const { return plain_; }

  DType dtype() const { return packed_ != nullptr ? packed_->dtype() : plain_.dtype(); }
  ArrayLayout layout() const {
    return packed_ != nullptr ? ArrayLayout(std::array{packed_->n(), packed_->k()})
                              : plain_.layout();
  }

 private:
  const Weights* packed_ = nullptr;
  AnyArray plain_;
};

/// The result, divided by `scale` and rounded, plus `zero_point`, saturates to an `out` of i8 or
/// u8.
struct Requantization {
  f32 scale;
  Index zero_point = 0;
};

/// A low-rank update of a linear layer's weights, by scale × b × a.
struct Lora {
  LinearWeights a;  ///< [rank, K]
  LinearWeights b;  ///< [N, rank]
  f32 scale = 1;
};

/// `bias` and `residual` broadcast to the result's shape.
struct LinearOptions {
  std::optional<AnyArray> bias{};
  Activation activation = Activation::none;
  std::optional<AnyArray> residual{};  ///< It may be `out` itself.

  /// As in MatmulOptions.
  const epilogue::Program* epilogue = nullptr;
  std::optional<LinearWeights> second_w{};

  Execution execution{};

  /// For quantised weights.
  ActivationFormat activations = ActivationFormat::automatic;

  std::optional<Requantization> requantization{};

  std::optional<Norm> norm{};  ///< Applied to x while it is packed.

  /// Adds scale × (x × aᵀ) × bᵀ to the product, in the same launch.
  std::optional<Lora> lora{};
};

/// [..., N] for an x of [..., K], as a contiguous layout.
Result<ArrayLayout> linear_shape(const ArrayLayout& x, const ArrayLayout& w);

/// out = activation(x × wᵀ + bias) + residual
Status linear(const AnyArray& x, const LinearWeights& w, const AnyOutput& out,
              const LinearOptions& options = {});

/// As `linear`, for activations that are already quantised. `w` must be quantised too.
Status quantized_linear(const QuantizedActivations& x, const LinearWeights& w, const AnyOutput& out,
                        const LinearOptions& options = {});

}  // namespace tilewright::ops
