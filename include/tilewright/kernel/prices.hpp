#pragma once

#include "tilewright/core/index.hpp"

// Rough costs of a worker's operations, in cycles. A launch uses them before any product has been
// planned, to choose its number of workers and to divide the work among them.

namespace tilewright::detail {

/// A core does two vectors of multiply-adds in a cycle.
constexpr double multiply_cycles(double multiply_adds, Index lanes) {
  return multiply_adds / real(2 * lanes);
}

/// Fetching elements of B takes as long as multiplying a dozen more rows by them.
constexpr double fetch_cycles(double elements, Index lanes) {
  return multiply_cycles(12 * elements, lanes);
}

/// Returns the cost of fetching `weights` elements of B, and multiplying `rows` rows by them.
constexpr double product_cycles(Index rows, double weights, Index lanes) {
  return multiply_cycles(real(rows) * weights, lanes) + fetch_cycles(weights, lanes);
}

/// Returns the cost of one element-wise pass over a tile.
constexpr double pass_cycles(Index rows, Index columns) {
  return real(rows) * (10 + 0.5 * real(columns));
}

}  // namespace tilewright::detail
