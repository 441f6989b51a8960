#include "tilewright/ops/weights.hpp"

#include "../rows/row_work.hpp"

namespace tilewright::ops {
namespace {

/// Unpacks some rows of the weights into `out`, which must have as many rows.
Status read(const Weights& weights, Range rows, const Matrix<f32>& out) {
  if (out.columns() == 0) return {};
  if (weights.quantized() != nullptr) return weights.quantized()->read(rows, out);
  weights.visit([&](const auto& packed) {
    for (Index row = 0; row < rows.size; ++row) {
      tilewright::detail::poll_interrupt(out.columns() * bytes_of<f32>);
      for (Index k = 0; k < out.columns(); ++k)
        write_element(out.address(row, k), static_cast<f32>(packed(rows.begin + row, k)));
    }
  });
  return {};
}

}  // namespace

Index Weights::n() const {
  return visit_any([](const auto& packed) { return packed.n(); });
}

Index Weights::k() const {
  return visit_any([](const auto& packed) { return packed.k(); });
}

Index Weights::bytes() const {
  return visit_any([](const auto& packed) { return packed.bytes(); });
}

DType Weights::dtype() const {
  if (quantized() != nullptr) return DType::f32;
  return visit([]<class T>(const PackedWeights<T>&) { return dtype_of<T>; });
}

std::string_view Weights::format() const {
  return quantized() != nullptr ? quantized()->format() : name_of(dtype());
}

Status Weights::dequantize(const Matrix<f32>& out) const {
  TILEWRIGHT_TRY(tilewright::detail::check_matrix("out", out, n(), k()));
  constexpr Index width = tile::panel_width;
  return detail::run_rows(
      {}, [&] { return GraphArrays().write(AnyArray(out)); }, ceil_div(n(), width),
      width * k() * bytes_of<f32>,
      [&own = detail::kept(*this), out](auto /*target*/, Range panels) {
        const Range rows = Range{0, own.n()}.part(panels.begin * width, panels.size * width);
        tilewright::detail::require_ok(read(own, rows, out.slice_rows(rows)));
      });
}

Status Weights::rows(std::span<const Index> ids, const Matrix<f32>& out,
                     const Context& context) const {
  TILEWRIGHT_TRY(tilewright::detail::check_matrix("out", out, std::ssize(ids), k()));
  TILEWRIGHT_TRY(detail::check_indices(
      [&] { return GraphArrays().read(ids); },
      [ids, count = n()] { return detail::check_row_numbers("ids", ids, count); }));
  const auto arrays = [&] { return GraphArrays().read(ids).write(AnyArray(out)); };
  return detail::run_rows(
      context, arrays, std::ssize(ids), tile::panel_width * k(),
      [&own = detail::kept(*this), ids, out](auto /*target*/, Range rows) {
        for (Index row = rows.begin; row < rows.end(); ++row)
          tilewright::detail::require_ok(read(own, {ids.data()[row], 1}, out.slice_rows({row, 1})));
      });
}

Result<Weights> Weights::with_activations(ActivationFormat activations) const {
  if (quantized() != nullptr) {
    Result<QuantizedWeights> changed = quantized()->with_activations(activations);
    TILEWRIGHT_TRY(changed.status());
    return Weights(std::move(*changed));
  }
  if (activations == ActivationFormat::automatic || activations == ActivationFormat::floating)
    return *this;
  return invalid_value("activations is '", name_of(activations), "', but weights of ", format(),
                       " are not quantised");
}

Result<Weights> Weights::slice(Range rows, Range columns, const Context& context) const {
  return visit_any(
      [&](const auto& packed) { return detail::weights_of(packed.slice(rows, columns, context)); });
}

Result<Weights> pack(const AnyArray& weight, const Context& context) {
  TILEWRIGHT_TRY(tilewright::detail::check_array("weight", weight));
  return with_element(weight.dtype(), [&]<class T>(T) {
    return detail::weights_of(PackedWeights<T>::pack(weight.as<T>(), context));
  });
}

}  // namespace tilewright::ops
