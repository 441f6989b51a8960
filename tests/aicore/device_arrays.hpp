#pragma once

#include <sstream>

#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::test {

/// The memory of each of the caller's arrays, in a kernel's order.
using Memories = std::span<const std::span<std::byte>>;

/// Reads a device's array, in its own format.
class DeviceMatrix {
 public:
  DeviceMatrix(const aicore::DeviceLaunch& launch, Memories memories, std::string_view name,
               Index rows, Index columns)
      : rows_(rows), columns_(columns) {
    const auto own = std::ranges::find(launch.arrays, name, &aicore::DeviceArray::name);
    const Index bytes = bytes_of_tile(own->format, own->dtype, rows, columns);
    std::byte* const data = memories[static_cast<std::size_t>(own - launch.arrays.begin())].data();
    for (Index address = 0; address < own->bytes; address += bytes) {
      matrices_.push_back(
          aicore::read_tile<f32>({{.storage = data,
                                   .address = address,
                                   .dtype = own->dtype,
                                   .format = own->format,
                                   .layout = layout_of(own->format, own->dtype, rows, columns),
                                   .box_rows = {0, rows},
                                   .box_columns = {0, columns}}}));
    }
  }

  /// An extent of 1 broadcasts.
  double operator()(Index batch, Index row, Index column) const {
    return matrices_[static_cast<std::size_t>(batch) % matrices_.size()]
                    [static_cast<std::size_t>(row % rows_ * columns_ + column % columns_)];
  }

 private:
  Index rows_;
  Index columns_;
  std::vector<std::vector<f32>> matrices_;
};

/// Returns the first element of `out` that is not `epilogue(sum, batch, row, column)` in float64.
std::string first_wrong(const aicore::DeviceLaunch& launch, Memories memories, GemmShape shape,
                        Index batches, const auto& epilogue) {
  const auto [m, n, k] = shape;
  const DeviceMatrix a(launch, memories, "a", m, k);
  const DeviceMatrix b(launch, memories, "b", k, n);
  const DeviceMatrix out(launch, memories, "out", m, n);
  const DType type = std::ranges::find(launch.arrays, "out", &aicore::DeviceArray::name)->dtype;
  const double last_place = type == DType::f16 ? 0x1p-11 : type == DType::bf16 ? 0x1p-8 : 0;
  for (Index i = 0; i < batches * m * n; ++i) {
    const auto [batch, row, column] = std::array{i / (m * n), i / n % m, i % n};
    double sum = 0;
    for (Index step = 0; step < k; ++step) sum += a(batch, row, step) * b(batch, step, column);
    const double expected = epilogue(sum, batch, row, column);
    if (std::abs(out(batch, row, column) - expected) <=
        2e-5 + (last_place + 1e-6) * std::abs(expected))
      continue;
    return (std::ostringstream() << "element " << i << " is " << out(batch, row, column)
                                 << ", and not " << expected)
        .str();
  }
  return "";
}

}  // namespace tilewright::test
