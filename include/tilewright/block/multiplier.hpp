#pragma once

#include "tilewright/block/inputs.hpp"
#include "tilewright/block/panel_ring.hpp"
#include "tilewright/block/scratch.hpp"
#include "tilewright/runtime/executor.hpp"

namespace tilewright::block::detail {

/// What one worker brings to a main loop. Everything is borrowed.
struct WorkerContext {
  std::byte* scratch;      ///< For this worker alone, as the ScratchLayout divides it.
  PanelRing* shared_ring;  ///< Null unless the launch has one.
  Index group;             ///< Distinguishes this GEMM's panels from other groups' in the ring.
  Tracer tracer;
  const ProgressCallback* chore = nullptr;
};

/// One K step of one product.
struct Step {
  Region region;
  int product;
  tile::Update update;
};

/// The part of a main loop that knows the operands and the target: it brings tiles of A and B to a
/// multiply. It is called once for each strip, so the loop is compiled once for them all.
class Multiplier {
 public:
  Multiplier() = default;
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;

  /// Called before a step's first strip.
  virtual void begin(const Step& /*step*/) {}

  /// Multiplies one strip of `step` into `sums`.
  virtual void multiply(const Step& step, const Piece& strip, const RowMajor<f32>& sums,
                        tile::Lookahead& ahead) = 0;

  /// Queues a portion of the next step's B for prefetching.
  virtual void prefetch(const Step& /*next*/, Range /*portion*/, tile::Lookahead& /*ahead*/) const {
  }

  /// Packs the next step's B up to portion `end`. It is called only if B has several buffers.
  virtual void prepare(const Step& /*next*/, Index /*end*/) {}

 protected:
  ~Multiplier() = default;
};

}  // namespace tilewright::block::detail
