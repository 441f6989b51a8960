#pragma once

#include <span>

#include "tilewright/core/element.hpp"
#include "tilewright/core/status.hpp"
#include "tilewright/runtime/context.hpp"

// Choosing the next token from one row of logits. Both functions run on the calling thread.

namespace tilewright::ops {

/// What is taken off the logit of each token that has been seen.
struct Penalties {
  f32 repetition = 1;  ///< It divides a positive logit, and multiplies a negative one.
  f32 presence = 0;    ///< It is subtracted once.
  f32 frequency = 0;   ///< It is subtracted for each time that the token was seen.
};

/// Applies the penalties in place, in the order of their members. On an error, nothing is written.
Status penalize(std::span<f32> logits, std::span<const Index> seen, const Penalties& penalties);

/// The filters apply in the order of their members. Of equal logits, the first counts as larger.
struct SampleOptions {
  double temperature = 0;  ///< 0 takes the largest logit.
  Index top_k = 0;         ///< Keeps this many of the likeliest tokens; 0 keeps all.
  double top_p = 1;        ///< Keeps the fewest likeliest tokens that make up this probability.
  double min_p = 0;  ///< Keeps the tokens that are this many times as likely as the likeliest.

  /// Whether `top_p` and `min_p` see the logits before the temperature does, as in llama.cpp.
  bool temperature_last = false;

  Context context{};
};

/// Returns the token that `uniform`, which is at least 0 and less than 1, picks among those that
/// the filters keep. A logit of -∞ bans its token. NaN, +∞ and banning every token are errors.
Result<Index> sample(std::span<const f32> logits, double uniform,
                     const SampleOptions& options = {});

}  // namespace tilewright::ops
