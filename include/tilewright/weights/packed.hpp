#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/block/inputs.hpp"
#include "tilewright/core/checks.hpp"
#include "tilewright/runtime/allocation.hpp"
#include "tilewright/runtime/row_shares.hpp"
#include "tilewright/runtime/weight_memory.hpp"
#include "tilewright/tile/pack.hpp"

namespace tilewright {

template <Element T>
class PackedWeights;

namespace detail {
template <class T>
block::detail::PackedSource<T> source_of(const PackedWeights<T>& weights) {
  return {weights.panels()};
}
}  // namespace detail

/// Constant weights, laid out once for the multiply. They keep their type and their values, serve
/// every target, and do not refer to the array that they came from. Copies share their memory.
template <Element T>
class PackedWeights {
 public:
  /// `weight` is [N, K], as a linear layer holds it. As a GEMM's B, the result is its transpose.
  template <class TargetList = AllTargets>
  static Result<PackedWeights> pack(const Array<const T>& weight, const Context& context = {}) {
    TILEWRIGHT_TRY(detail::check_array("weight", weight));
    if (weight.layout().rank() != 2) {
      return invalid_value("weight has shape ", weight.layout().shape_text(),
                           "; it must be [N, K]");
    }
    const Result<Isa> isa = TargetList::choose(context.isa);
    TILEWRIGHT_TRY(isa.status());
    const auto b = weight.at({{}, {0, weight.rows()}, {0, weight.columns()}}).transposed();
    return filled(weight.rows(), weight.columns(), context,
                  [&](Range columns, const tile::Panels<T, group>& to) {
                    detail::on_target<TargetList>(*isa, [&]<class Target>(Target) {
                      tile::pack<Target>(b.slice_columns(columns), to);
                    });
                  });
  }

  Index n() const { return n_; }
  Index k() const { return k_; }
  Index bytes() const { return buffer_->size(); }

  /// The element that was `weight(row, column)`.
  T operator()(Index row, Index column) const { return panels()(column, row); }

  /// A copy of some rows and columns.
  Result<PackedWeights> slice(Range rows, Range columns, const Context& context = {}) const {
    TILEWRIGHT_TRY(detail::check_within("rows", rows, n_));
    TILEWRIGHT_TRY(detail::check_within("columns", columns, k_));
    return filled(rows.size, columns.size, context,
                  [&](Range own, const tile::Panels<T, group>& to) {
                    for (Index k = 0; k < columns.size; ++k) {
                      for (Index i = 0; i < own.size; ++i)
                        to(k, i) = (*this)(rows.begin + own.begin + i, columns.begin + k);
                    }
                  });
  }

 private:
  friend block::detail::PackedSource<T> detail::source_of<>(const PackedWeights& weights);

  static constexpr Index group = tile::packed_group<T>;

  PackedWeights(Buffer buffer, Index n, Index k)
      : buffer_(std::make_shared<const Buffer>(std::move(buffer))), n_(n), k_(k) {}

  tile::Panels<T, group> panels() const {
    return tile::packed_panels<group>(reinterpret_cast<T*>(buffer_->data()), k_, n_);
  }

  /// Allocates the weights, and calls `fill` with a few of the N rows at a time and their panels.
  static Result<PackedWeights> filled(
      Index n, Index k, const Context& context,
      FunctionRef<void(Range, const tile::Panels<T, group>&)> fill) {
    constexpr Index width = 4 * tile::panel_width;
    Result<Buffer> buffer = detail::allocate_weights(tile::packed_bytes<T, group>(k, n));
    TILEWRIGHT_TRY(buffer.status());
    Result<PackedWeights> packed = detail::catching_allocation(
        [&]() -> Result<PackedWeights> { return PackedWeights(std::move(*buffer), n, k); });
    TILEWRIGHT_TRY(packed.status());
    TILEWRIGHT_TRY(
        detail::fill_weights(context, k > 0 ? n : 0, width, packed->bytes(), [&](Range own) {
          for (Index offset = 0; offset < own.size; offset += width) {
            fill(own.part(offset, width), packed->panels().slice_columns(own.part(offset, width)));
          }
        }));
    return packed;
  }

  std::shared_ptr<const Buffer> buffer_;
  Index n_;
  Index k_;
};

/// Packs a Tensor or an Array of shape [N, K]. A shorter list of targets to pack on compiles
/// sooner, and gives the same result.
template <class TargetList = AllTargets, class Weight>
auto pack(const Weight& weight, const Context& context = {}) {
  return PackedWeights<std::remove_const_t<typename Weight::Value>>::template pack<TargetList>(
      weight, context);
}

}  // namespace tilewright
