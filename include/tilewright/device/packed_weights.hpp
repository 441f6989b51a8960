#pragma once

#include "tilewright/arch/targets.hpp"
#include "tilewright/block/inputs.hpp"
#include "tilewright/device/checks.hpp"
#include "tilewright/device/context.hpp"
#include "tilewright/runtime/buffer.hpp"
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
/// every target, and do not refer to the array that they came from.
template <Element T>
class PackedWeights {
 public:
  /// `weight` is [N, K], as a linear layer holds it. As a GEMM's B, the result is its transpose.
  static Result<PackedWeights> pack(const Array<const T>& weight, const Context& context = {}) {
    TILEWRIGHT_TRY(detail::check_array("weight", weight));
    if (weight.layout().rank() != 2) {
      return invalid_value("weight has shape ", weight.layout().shape_text(),
                           "; it must be [N, K]");
    }
    const Result<Isa> isa = AllTargets::choose(context.isa);
    TILEWRIGHT_TRY(isa.status());
    const Result<Executor*> executor = context.resolved_executor();
    TILEWRIGHT_TRY(executor.status());

    const Index n = weight.rows();
    const Index k = weight.columns();
    Result<Buffer> buffer = Buffer::allocate(tile::packed_bytes<T, group>(k, n), "packed weights");
    TILEWRIGHT_TRY(buffer.status());
    PackedWeights packed(std::move(*buffer), n, k);
    if (k > 0) packed.fill(weight.at({{}, {0, n}, {0, k}}).transposed(), *isa, **executor);
    return packed;
  }

  Index n() const { return n_; }
  Index k() const { return k_; }
  Index bytes() const { return buffer_.size(); }

  /// The element that was `weight(row, column)`.
  T operator()(Index row, Index column) const { return panels()(column, row); }

 private:
  friend block::detail::PackedSource<T> detail::source_of<>(const PackedWeights& weights);

  static constexpr Index group = tile::packed_group<T>;

  PackedWeights(Buffer buffer, Index n, Index k) : buffer_(std::move(buffer)), n_(n), k_(k) {}

  tile::Panels<T, group> panels() const {
    return tile::packed_panels<group>(reinterpret_cast<T*>(buffer_.data()), k_, n_);
  }

  void fill(const Matrix<const T>& b, Isa isa, Executor& executor) const {
    constexpr Index width = 4 * tile::panel_width;
    constexpr Index bytes_worth_a_task = Index{256} << 10;
    const int tasks = static_cast<int>(
        std::clamp<Index>(bytes() / bytes_worth_a_task, 1, std::max(1, executor.concurrency())));
    const Index share = round_up(ceil_div(n_, tasks), width);
    executor.run(tasks, [&](int task) {
      const Range own = Range{0, n_}.part(task * share, share);
      AllTargets::dispatch(isa, [&]<class Target>(Target) {
        for (Index offset = 0; offset < own.size; offset += width) {
          const Range columns = own.part(offset, width);
          tile::pack<arch::Plain<Target>>(b.slice_columns(columns),
                                          panels().slice_columns(columns));
        }
      });
    });
  }

  Buffer buffer_;
  Index n_;
  Index k_;
};

/// Packs a Tensor or an Array of shape [N, K].
template <class Weight>
auto pack(const Weight& weight, const Context& context = {}) {
  return PackedWeights<std::remove_const_t<typename Weight::Value>>::pack(weight, context);
}

}  // namespace tilewright
