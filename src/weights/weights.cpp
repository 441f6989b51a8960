#include "tilewright/ops/weights.hpp"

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
  return read(*this, {0, n()}, out);
}

Status Weights::rows(std::span<const Index> ids, const Matrix<f32>& out) const {
  const Index count = n();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= count) {
      return invalid_value("ids[", i, "] is ", ids[i], "; it must be at least 0 and less than ",
                           count);
    }
  }
  TILEWRIGHT_TRY(tilewright::detail::check_matrix("out", out, std::ssize(ids), k()));
  for (Index row = 0; const Index id : ids)
    TILEWRIGHT_TRY(read(*this, {id, 1}, out.slice_rows({row++, 1})));
  return {};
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
