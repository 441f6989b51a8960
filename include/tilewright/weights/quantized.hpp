#pragma once

#include <memory>

#include "tilewright/core/checks.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/weights/grouped.hpp"

namespace tilewright {

/// Constant [N, K] weights in any format, laid out for the multiply. As a GEMM's B, they are their
/// transpose. They serve every target, and copies share their memory.
class QuantizedWeights {
 public:
  /// Calls `fill(block, column, row, k)` on several threads, to set one column of a block of F to
  /// the weights of `row` from k on. The blocks begin as zeros.
  template <formats::Format F, class Fill>
  static Result<QuantizedWeights> pack(Index n, Index k, const Fill& fill,
                                       const Context& context = {}) {
    constexpr Index depth = decltype(F::codes)::depth;
    TILEWRIGHT_TRY(detail::WeightStorage::check_shape(n, k));
    TILEWRIGHT_TRY(detail::check_whole_blocks(k, F::name, depth));
    detail::WeightStorage storage{&tile::detail::decoder_of<F>(), n, k, {0, k}};
    TILEWRIGHT_TRY(storage.allocate(k / depth * bytes_of<F>));
    TILEWRIGHT_TRY(storage.fill_rows(context, [&](Range rows) {
      for (Index row = rows.begin; row < rows.end(); ++row) {
        F* block = reinterpret_cast<F*>(storage.panel_of(row));
        for (Index first = 0; first < k; first += depth)
          fill(*block++, row % tile::panel_width, row, first);
      }
    }));
    const ActivationFormat usual = storage.decoder->has_superblocks    ? ActivationFormat::automatic
                                   : storage.decoder->multiplies_bytes ? ActivationFormat::int8
                                                                       : ActivationFormat::floating;
    return detail::catching_allocation(
        [&]() -> Result<QuantizedWeights> { return QuantizedWeights(std::move(storage), usual); });
  }

  /// The loaders in tilewright/ops/formats.hpp use this constructor.
  QuantizedWeights(detail::WeightStorage storage, ActivationFormat activations)
      : storage_(std::make_shared<const detail::WeightStorage>(std::move(storage))),
        activations_(activations) {}

  Index n() const { return storage_->n; }
  Index k() const { return storage_->k; }
  Index bytes() const { return storage_->bytes(); }
  std::string_view format() const { return storage_->decoder->name; }

  /// The format to which a product with these weights converts floating-point activations. It is
  /// `automatic` for int8 with one scale for each of the weights' super-blocks.
  ActivationFormat activations() const { return activations_; }

  /// Returns the same weights with another activation format.
  Result<QuantizedWeights> with_activations(ActivationFormat activations) const {
    QuantizedWeights changed = *this;
    if (activations != ActivationFormat::automatic) changed.activations_ = activations;
    if (changed.activations_ == ActivationFormat::floating || storage_->decoder->multiplies_bytes)
      return changed;
    return invalid_value("activations is ", name_of(activations),
                         "; it must be float or auto, as the levels of ", format(),
                         " are not integers");
  }

  /// Writes the exact values of `rows` to `out`, which is [rows.size, K].
  Status read(Range rows, const Matrix<f32>& out) const {
    TILEWRIGHT_TRY(detail::check_within("rows", rows, n()));
    TILEWRIGHT_TRY(detail::check_matrix("out", out, rows.size, k()));
    const Result<Isa> isa = AllTargets::choose();
    TILEWRIGHT_TRY(isa.status());
    for (Index row = rows.begin; row < rows.end(); row = round_up(row + 1, tile::panel_width)) {
      const Range own = rows.part(row - rows.begin, tile::panel_width - row % tile::panel_width);
      detail::poll_interrupt(tile::panel_width * k() * bytes_of<f32>);
      read_panel(*isa, own, out.slice_rows({row - rows.begin, own.size}));
    }
    return {};
  }

  /// A copy of some rows and columns, with the same values, that does not keep the rest alive.
  Result<QuantizedWeights> slice(Range rows, Range columns, const Context& context = {}) const {
    TILEWRIGHT_TRY(detail::check_within("rows", rows, n()));
    TILEWRIGHT_TRY(detail::check_within("columns", columns, k()));
    const auto cut = storage_->sites.empty() ? detail::slice_blocks : detail::slice_groups;
    return detail::catching_allocation([&]() -> Result<QuantizedWeights> {
      Result<detail::WeightStorage> part = cut(*storage_, rows, columns, context);
      TILEWRIGHT_TRY(part.status());
      return QuantizedWeights(std::move(*part), activations_);
    });
  }

  friend const detail::WeightStorage& storage_of(const QuantizedWeights& weights) {
    return *weights.storage_;
  }

  friend block::detail::QuantizedSource quantized_source(const QuantizedWeights& weights) {
    return weights.storage_->source(weights.activations_);
  }

 private:
  void read_panel(Isa isa, Range rows, const Matrix<f32>& out) const {
    constexpr Index deepest = 256;
    alignas(cache_line_bytes) f32 buffer[deepest * tile::panel_width];
    const auto values = tile::packed_panels<1>(buffer, deepest, tile::panel_width);
    const block::detail::QuantizedSource source = quantized_source(*this);
    const auto decode = source.decoder->kernels(isa).decode_floats;
    const Index first_row = round_down(rows.begin, tile::panel_width);
    for (Index first = 0; first < source.weights.rows(); first += deepest) {
      const Range depth = Range{0, source.weights.rows()}.part(first, deepest);
      decode(source.weights.slice(depth, {first_row, tile::panel_width}), values);
      for (Index row = 0; row < rows.size; ++row) {
        for (Index i = 0; i < depth.size; ++i) {
          const Index column = source.order.empty() ? first + i : source.order.data()[first + i];
          if (column >= 0 && column < source.k)
            write_element(out.address(row, column), values(i, rows.begin - first_row + row));
        }
      }
    }
  }

  std::shared_ptr<const detail::WeightStorage> storage_;
  ActivationFormat activations_;
};

}  // namespace tilewright
