#pragma once

#include <variant>

#include "tilewright/weights/packed.hpp"
#include "tilewright/weights/quantized.hpp"

namespace tilewright {

namespace detail {
template <class B, class Parts>
class SlicedGemm;
}

/// Some rows of a layer's [N, K] weights: a Tensor, an Array, PackedWeights or QuantizedWeights. It
/// borrows them.
class WeightView {
  using Quantization = block::detail::QuantizedSource;

 public:
  template <std::convertible_to<AnyArray> Plain>
  WeightView(const Plain& plain)
      : WeightView(AnyArray(plain), AnyArray(plain).rows(), AnyArray(plain).columns()) {}

  template <Element T>
  WeightView(const PackedWeights<T>& packed)
      : WeightView(detail::source_of(packed), packed.n(), packed.k()) {}

  WeightView(const QuantizedWeights& weights)
      : WeightView(quantized_source(weights), weights.n(), weights.k()) {}

  explicit WeightView(const Quantization& source)
      : WeightView(source, source.weights.columns(), source.k) {}

  template <Element T>
  explicit WeightView(const block::detail::PackedSource<T>& source)
      : WeightView(source, source.panels.columns(), source.panels.rows()) {}

  /// Calls `function(source, rows)` with the AnyArray, PackedSource or QuantizedSource that it
  /// views, and its rows among theirs.
  friend auto visit_source(const WeightView& view, const auto& function) {
    return std::visit([&](const auto& source) { return function(source, view.rows_); },
                      view.source_);
  }

  Index n() const { return rows_.size; }
  Index k() const { return k_; }

  /// Returns a view of the rows in `range`, such as the gate's half of a fused matrix.
  WeightView rows(Range range) const {
    WeightView part = *this;
    part.rows_ = intersection(rows_, {rows_.begin + range.begin, range.size});
    return part;
  }

  /// Returns the element type, or nothing if the weights are quantised.
  std::optional<DType> dtype() const {
    if (const auto* plain = std::get_if<AnyArray>(&source_)) return plain->dtype();
    return quantized() != nullptr ? std::nullopt
                                  : std::optional(static_cast<DType>(source_.index()));
  }

  /// Returns the array, if the weights are not packed.
  std::optional<AnyArray> plain() const {
    const auto* array = std::get_if<AnyArray>(&source_);
    return array != nullptr ? std::optional(*array) : std::nullopt;
  }

  /// Returns the panels that hold some of the rows, or nothing if the weights are not packed.
  std::span<const std::byte> memory(Range rows) const {
    const Index first = round_down(rows_.begin + rows.begin, tile::panel_width);
    const Range own{first, rows_.begin + rows.end() - first};
    return std::visit([&](const auto& source) { return block::detail::memory_of(source, own); },
                      source_);
  }

  /// The name of their type or format.
  std::string_view format() const {
    return dtype() ? name_of(*dtype()) : quantized()->decoder->name;
  }

 private:
  template <class B, class Parts>
  friend class detail::SlicedGemm;

  /// The packed alternatives must stay in DType's order; `dtype()` relies on it.
  using Source = std::variant<block::detail::PackedSource<f32>, block::detail::PackedSource<f16>,
                              block::detail::PackedSource<bf16>, AnyArray, Quantization>;

  WeightView(const Source& source, Index n, Index k) : source_(source), rows_{0, n}, k_(k) {}

  const Quantization* quantized() const { return std::get_if<Quantization>(&source_); }

  Source source_;
  Range rows_;
  Index k_;
};

}  // namespace tilewright
