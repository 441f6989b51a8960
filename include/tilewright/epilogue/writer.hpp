#pragma once

#include "tilewright/epilogue/epilogue.hpp"
#include "tilewright/tile/lookahead.hpp"

namespace tilewright::epilogue {

/// Where a block's finished tiles go: through an epilogue, into the output.
template <Epilogue E, class D>
class Writer {
 public:
  Writer(const E& epilogue, const Array<D>& output) : epilogue_(epilogue), output_(output) {}

  /// Whether the sums are the result as they stand, so that they can be kept in the output.
  bool holds_sums() const {
    return epilogue_.is_identity() && output_.dtype() == DType::f32 &&
           (output_.layout().stride(0) == 1 || output_.columns() == 1);
  }

  /// Requires `holds_sums()`.
  RowMajor<f32> sums_at(const Place& place) const {
    return as_row_major(AnyOutput(output_).at<f32>(place));
  }

  /// Queues what `write` will touch at `place`.
  void prefetch(const Place& place, tile::Lookahead& ahead) const {
    const auto queue = [&](const auto& matrix) { ahead.add(tile::Lines::of(matrix)); };
    epilogue_.for_each_operand([&](const Operand& operand) {
      if (operand.array.rows() > 1) operand.array.visit(place, queue);
    });
    output_.visit(place, queue);
  }

  template <class Target>
  void write(const Tile& tile) const {
    epilogue_.template apply<Target>(tile, output_);
  }

 private:
  const E& epilogue_;
  const Array<D>& output_;
};

}  // namespace tilewright::epilogue
