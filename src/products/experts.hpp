#pragma once

#include "tilewright/moe/device.hpp"
#include "tilewright/ops/feed_forward.hpp"
#include "tilewright/ops/tuning.hpp"

namespace tilewright::ops::detail {

/// Converts the options to settings, with the process's tuning.
inline Result<FeedForwardSettings> settings_of(const FfnOptions& options) {
  const Result<const Tuning*> tuning = default_tuning();
  TILEWRIGHT_TRY(tuning.status());
  return FeedForwardSettings{options.context, options.choice, options.activations, *tuning};
}

/// The ready FFN's activation and last epilogue. They borrow its arguments.
struct FfnPrograms {
  epilogue::Program gate;
  epilogue::Program last;
  Status status;

  FfnPrograms(const FfnLayers& weights, const FfnOptions& options);
};

/// The ready MoE's arguments, as tw::Moe takes them. It borrows them. There may be no experts.
class MoeCall {
 public:
  MoeCall(const MoeWeights& weights, const FfnOptions& options);

  /// The other members may be used only if this is ok.
  const Status& status() const { return status_; }

  Experts<FunctionRef<FeedForwardWeights(Index)>> experts() const {
    return {weights_.gate_up.count(), *this, options_.down_bias};
  }
  const epilogue::Program& gate() const { return gate_; }
  const epilogue::Program& last() const { return last_; }

  FeedForwardWeights operator()(Index expert) const;

 private:
  Status build();

  const MoeWeights& weights_;
  const FfnOptions& options_;
  Index inner_size_ = 0;
  epilogue::Program gate_;
  epilogue::Program last_;
  Status status_;
};

}  // namespace tilewright::ops::detail
