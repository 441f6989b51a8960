#pragma once

#include "tilewright/kernel/tile.hpp"
#include "tilewright/weights/view.hpp"

namespace tilewright {

/// A layer's [N, K] weights as the K×N right operand of a worker's `matmul`. It borrows them.
///
/// Kind says what code is compiled for it: PackedWeights<T>; Quantized; an Element, for weights of
/// that type whether packed or not; or void, for any.
template <class Kind>
class TransposedWeights {
 public:
  explicit TransposedWeights(const WeightView& weights)
      : weights_(weights), depth_{0, weights.k()}, columns_{0, weights.n()} {}

  Index height() const { return depth_.size; }
  Index width() const { return columns_.size; }

  /// Returns the element type, or nothing if the weights are quantised.
  std::optional<DType> dtype() const { return weights_.dtype(); }

  /// Selects some of the layer's outputs. Packed weights are read fastest from a multiple of 16.
  TransposedWeights columns(Range part) const { return with(&TransposedWeights::columns_, part); }

  /// Selects some of the layer's inputs. Packed weights can be cut only at multiples of 32, and
  /// those of an act-order checkpoint not at all.
  TransposedWeights rows(Range part) const { return with(&TransposedWeights::depth_, part); }

  /// Returns the whole weights, and this operand's rows and columns among theirs.
  friend std::tuple<const WeightView&, Range, Range> parts_of(const TransposedWeights& own) {
    return {own.weights_, own.depth_, own.columns_};
  }

 private:
  template <class Parts>
  friend class Worker;

  TransposedWeights with(Range TransposedWeights::*axis, Range part) const {
    TransposedWeights result = *this;
    detail::within(part, (this->*axis).size,
                   axis == &TransposedWeights::depth_ ? "rows" : "columns");
    result.*axis = {(this->*axis).begin + part.begin, part.size};
    return result;
  }

  WeightView weights_;
  Range depth_;
  Range columns_;
};

template <Element T>
auto transposed(const PackedWeights<T>& weights) {
  return TransposedWeights<PackedWeights<T>>(weights);
}

inline auto transposed(const QuantizedWeights& weights) {
  return TransposedWeights<Quantized>(weights);
}

inline auto transposed(const WeightView& weights) { return TransposedWeights<void>(weights); }

}  // namespace tilewright
