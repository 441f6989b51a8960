#include "tilewright/ops/weights.hpp"

namespace tilewright::ops {
namespace {

/// Row i of `out` becomes row `source_row(i)` of the weights.
template <class SourceRow>
Status unpack(const Weights& weights, Index count, const SourceRow& source_row,
              const Matrix<f32>& out) {
  if (out.rows() != count || out.columns() != weights.k()) {
    return invalid_value("out has shape [", out.rows(), ", ", out.columns(), "]; it must be [",
                         count, ", ", weights.k(), "]");
  }
  TILEWRIGHT_TRY(tilewright::detail::check_array("out", out));
  weights.visit([&](const auto& packed) {
    for (Index row = 0; row < count; ++row) {
      const Index source = source_row(row);
      for (Index k = 0; k < out.columns(); ++k) {
        write_element(out.address(row, k), static_cast<f32>(packed(source, k)));
      }
    }
  });
  return {};
}

}  // namespace

Index Weights::n() const {
  return visit([](const auto& packed) { return packed.n(); });
}

Index Weights::k() const {
  return visit([](const auto& packed) { return packed.k(); });
}

Index Weights::bytes() const {
  return visit([](const auto& packed) { return packed.bytes(); });
}

DType Weights::dtype() const {
  return visit([]<class T>(const PackedWeights<T>&) { return dtype_of<T>; });
}

Status Weights::dequantize(const Matrix<f32>& out) const {
  return unpack(
      *this, n(), [](Index row) { return row; }, out);
}

Status Weights::rows(std::span<const Index> ids, const Matrix<f32>& out) const {
  const Index count = n();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= count) {
      return invalid_value("ids[", i, "] is ", ids[i], "; it must be at least 0 and less than ",
                           count);
    }
  }
  return unpack(
      *this, std::ssize(ids), [&](Index row) { return ids.data()[row]; }, out);
}

Result<Weights> pack(const AnyArray& weight, const Context& context) {
  return with_element(weight.dtype(), [&]<class T>(T) -> Result<Weights> {
    Result<PackedWeights<T>> packed = PackedWeights<T>::pack(weight.as<T>(), context);
    TILEWRIGHT_TRY(packed.status());
    return Weights(std::move(*packed));
  });
}

}  // namespace tilewright::ops
