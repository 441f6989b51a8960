#pragma once

#include <random>

#include "tilewright/ops/aicore_emit.hpp"

namespace tilewright::ops::aicore::detail {

/// Returns the most by which two neighbours of a type differ, relative to them. For f32 it is 0.
constexpr double last_place(DType dtype) {
  return dtype == DType::f16 ? 0x1p-10 : dtype == DType::bf16 ? 0x1p-7 : 0;
}

/// Compares a device's results with the model's, on random arrays.
class DeviceCheck {
 public:
  /// Makes the array for one of the kernel's parameters. Floats are within `largest` of 0.
  AnyOutput add(const std::string& name, DType dtype, const ArrayLayout& layout, f32 largest);

  /// Has the device run on copies of the arrays, and then `on_model` on the arrays themselves.
  /// Returns the largest difference, relative to the largest finite result. It allows for sums in
  /// another order, for the last place of the results' type, and for `more` than those.
  Result<double> run(const DeviceLaunch& planned, DeviceOperator::Launcher launch, double more,
                     FunctionRef<Status()> on_model);

 private:
  struct HostArray {
    tilewright::aicore::GlobalArray own;
    AnyOutput view;
    tilewright::aicore::GlobalArray copy{};

    Result<double> difference(std::string_view name, double more) const;
  };

  tilewright::aicore::Program memory_{tilewright::aicore::chips[0], 1};
  std::map<std::string, HostArray> arrays_;
  std::mt19937 random_{1};  // NOLINT(cert-msc*)
};

}  // namespace tilewright::ops::aicore::detail
