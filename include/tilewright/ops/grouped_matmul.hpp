#pragma once

#include "tilewright/ops/matmul.hpp"

// Products of different shapes in one launch: tw::GroupedGemm, compiled once for every type. On an
// error, nothing has been written.

namespace tilewright::ops {

struct GroupedOptions {
  std::optional<AnyArray> bias{};  ///< [N], or [G, N] for one to each group.
  Activation activation = Activation::none;

  /// Borrowed. It runs last. With `offs`, its arrays broadcast to [G, rows, columns].
  const epilogue::Program* epilogue = nullptr;

  Execution execution{};
};

/// [T, N] for an a of [T, K] and a b of [G, K, N]; [G, M, N] for [M, T] and [T, N].
Result<ArrayLayout> grouped_matmul_shape(const ArrayLayout& a, const ArrayLayout& b, Index groups);

/// `offs` are the groups' cumulative ends along T. Rows of `out` past the last become zero.
Status grouped_matmul(const AnyArray& a, const AnyArray& b, std::span<const Index> offs,
                      const AnyOutput& out, const GroupedOptions& options = {});

struct MatrixProduct {
  AnyArray a;
  AnyArray b;
  AnyOutput out;
};

/// Runs unrelated products in one launch. Every a must have the same type, and so must every b.
Status grouped_matmul(std::span<const MatrixProduct> products, const GroupedOptions& options = {});

}  // namespace tilewright::ops
