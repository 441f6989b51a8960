#include "integer_range.hpp"

#include <vector>

#include "tilewright/runtime/allocation.hpp"

namespace tilewright::ops::detail {
namespace {

Index largest_byte(DType dtype) { return dtype == DType::u8 ? 255 : 128; }

AnyArray bytes_along(const AnyArray& array, int axis, Range part) {
  ArrayLayout layout = array.layout();
  const Index stride = layout.stride(axis);
  layout.set(axis, part.size, stride);
  return {static_cast<const u8*>(array.data()) + part.begin * stride, array.dtype(), layout};
}

}  // namespace

Status check_sums_fit(const AnyArray& a, const AnyArray& b, const Context& context) {
  using Limits = std::numeric_limits<i32>;
  const Index safe_depth = Limits::max() / (largest_byte(a.dtype()) * largest_byte(b.dtype()));
  const Range depth{0, a.columns()};
  if (depth.size <= safe_depth) return {};
  const ArrayLayout shape = *matmul_shape(a.layout(), b.layout());
  if (shape.empty()) return {};
  if (tilewright::detail::recording != nullptr) {
    return invalid_value("K is ", depth.size, "; in a graph it must be at most ", safe_depth,
                         ", so that no sum can overflow");
  }

  // Parts of K that are too short to overflow are multiplied in turn, and added in 64 bits.
  return tilewright::detail::catching_allocation([&] {
    const Index count = shape.batch_count() * shape.extent(1) * shape.extent(0);
    std::vector<i32> sums(static_cast<std::size_t>(count));
    std::vector<Index> totals(sums.size());
    for (Index first = 0; first < depth.size; first += safe_depth) {
      const Range part = depth.part(first, safe_depth);
      TILEWRIGHT_TRY(matmul(bytes_along(a, 0, part),
                            bytes_along(b, b.layout().rank() > 1 ? 1 : 0, part),
                            AnyOutput(sums.data(), DType::i32, shape), {.execution = {context}}));
      for (std::size_t i = 0; i < sums.size(); ++i) totals[i] += sums[i];
    }
    for (const Index total : totals) {
      if (total >= Limits::min() && total <= Limits::max()) continue;
      return invalid_value("a sum of a's and b's products is ", total,
                           "; it must fit in 32 bits, as it does in parts of K of at most ",
                           safe_depth);
    }
    return Status();
  });
}

}  // namespace tilewright::ops::detail
