#pragma once

#include "tilewright/device/prologue.hpp"
#include "tilewright/runtime/context.hpp"

// The norms by themselves. As a prologue, `linear` and `ffn` take a Norm in their options.

namespace tilewright::ops {

/// An addition that is fused before a norm. Both arrays have x's shape.
struct Residual {
  AnyArray values;

  /// Receives x + values, which is then normalised. It may be the same array as either.
  AnyOutput sum;
};

/// Normalises along the last axis. `out` may be `x`, unless the residual's sum is.
Status normalize(const AnyArray& x, const Norm& norm, const AnyOutput& out,
                 const std::optional<Residual>& residual = std::nullopt,
                 const Context& context = {});

inline Status rms_norm(const AnyArray& x, const std::optional<AnyArray>& weight, f32 eps,
                       const AnyOutput& out, const std::optional<Residual>& residual = std::nullopt,
                       const Context& context = {}) {
  return normalize(x, {NormKind::rms, weight, std::nullopt, eps}, out, residual, context);
}

inline Status layer_norm(const AnyArray& x, const std::optional<AnyArray>& weight,
                         const std::optional<AnyArray>& bias, f32 eps, const AnyOutput& out,
                         const std::optional<Residual>& residual = std::nullopt,
                         const Context& context = {}) {
  return normalize(x, {NormKind::layer, weight, bias, eps}, out, residual, context);
}

}  // namespace tilewright::ops
