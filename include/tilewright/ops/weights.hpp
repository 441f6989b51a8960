#pragma once

#include <span>
#include <variant>

#include "tilewright/weights/packed.hpp"
#include "tilewright/weights/quantized.hpp"
#include "tilewright/weights/quantized_activations.hpp"

namespace tilewright::ops {

/// PackedWeights or QuantizedWeights, whose type is known at run time.
class Weights {
 public:
  template <Element T>
  Weights(PackedWeights<T> packed) : packed_(Floats(std::move(packed))) {}
  Weights(QuantizedWeights quantized) : packed_(std::move(quantized)) {}

  Index n() const;
  Index k() const;
  Index bytes() const;

  /// The element type, or f32 if the weights are quantised.
  DType dtype() const;

  /// The name of their type or format.
  std::string_view format() const;

  /// Null if the weights are not quantised.
  const QuantizedWeights* quantized() const { return std::get_if<QuantizedWeights>(&packed_); }

  /// Writes the weights to `out`, which is [N, K].
  Status dequantize(const Matrix<f32>& out) const;

  /// Writes the rows that `ids` name to `out`, which is [ids.size(), K].
  Status rows(std::span<const Index> ids, const Matrix<f32>& out,
              const Context& context = {}) const;

  /// A copy of some rows and columns, with the same values.
  Result<Weights> slice(Range rows, Range columns, const Context& context = {}) const;

  /// The same weights, for which `ActivationFormat::automatic` stands for `activations`.
  Result<Weights> with_activations(ActivationFormat activations) const;

  /// Calls a generic `function` with PackedWeights of their real type, as a Gemm takes them. They
  /// must not be quantised.
  template <class Function>
  decltype(auto) visit(const Function& function) const {
    return std::visit(function, std::get<Floats>(packed_));
  }

 private:
  using Floats = std::variant<PackedWeights<f32>, PackedWeights<f16>, PackedWeights<bf16>>;

  template <class Function>
  auto visit_any(const Function& function) const {
    return quantized() != nullptr ? function(*quantized()) : visit(function);
  }

  std::variant<Floats, QuantizedWeights> packed_;
};

namespace detail {

template <class Packed>
Result<Weights> weights_of(Result<Packed> packed) {
  TILEWRIGHT_TRY(packed.status());
  return Weights(std::move(*packed));
}

}  // namespace detail

/// Packs `weight`, which is [N, K], for `linear`.
Result<Weights> pack(const AnyArray& weight, const Context& context = {});

}  // namespace tilewright::ops
