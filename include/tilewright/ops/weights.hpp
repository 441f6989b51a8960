#pragma once

#include <span>
#include <variant>

#include "tilewright/device/packed_weights.hpp"

namespace tilewright::ops {

/// PackedWeights whose type is known at run time.
class Weights {
 public:
  template <Element T>
  Weights(PackedWeights<T> packed) : packed_(std::move(packed)) {}

  Index n() const;
  Index k() const;
  Index bytes() const;
  DType dtype() const;

  /// Writes the weights to `out`, which is [N, K].
  Status dequantize(const Matrix<f32>& out) const;

  /// Writes the rows that `ids` name to `out`, which is [ids.size(), K].
  Status rows(std::span<const Index> ids, const Matrix<f32>& out) const;

  /// Calls a generic `function` with the weights in their real type, as a Gemm takes them.
  template <class Function>
  decltype(auto) visit(const Function& function) const {
    return std::visit(function, packed_);
  }

 private:
  std::variant<PackedWeights<f32>, PackedWeights<f16>, PackedWeights<bf16>> packed_;
};

/// Packs `weight`, which is [N, K], for `linear`.
Result<Weights> pack(const AnyArray& weight, const Context& context = {});

}  // namespace tilewright::ops
