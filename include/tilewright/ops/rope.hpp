#pragma once

#include <optional>
#include <span>

#include "tilewright/core/array.hpp"
#include "tilewright/runtime/context.hpp"

namespace tilewright::ops {

/// The rotary embedding of some tokens. It owns nothing.
struct Rope {
  std::span<const Index> positions;  ///< One for each token.

  /// [positions, rotary size]: each pair's cosine, and then each pair's sine.
  AnyArray table;

  /// Whether a pair is two neighbours, as in GPT-J, and not an element from each half.
  bool interleaved = false;

  /// Where in a head the part that is rotated begins.
  Index offset = 0;
};

/// Fills a table of [positions, 2 × frequencies.size()], times `scale`. The angles are in double.
Status rope_table(std::span<const double> frequencies, const AnyOutput& table, double scale = 1);

/// Rotates each head of `x`, which is [..., heads, size]. `out` may be `x`.
Status rope(const AnyArray& x, const Rope& rotation, const AnyOutput& out,
            const Context& context = {});

}  // namespace tilewright::ops
