#include "device_check.hpp"

namespace tilewright::ops::aicore::detail {

namespace model = tilewright::aicore;

AnyOutput DeviceCheck::add(const std::string& name, DType dtype, const ArrayLayout& layout,
                           f32 largest) {
  const model::GlobalArray array = memory_.allocate(name, dtype, model::Format::row, layout);
  if (!is_element(dtype)) largest = 4;
  std::uniform_real_distribution<f32> number(dtype == DType::u8 ? 0 : -largest, largest);
  std::vector<f32> values(static_cast<std::size_t>(layout.extent(0) * layout.extent(1)));
  for (Index i = 0; i < layout.batch_count(); ++i) {
    std::ranges::generate(values, [&] { return number(random_); });
    model::write_tile(values, array.matrix(i));
  }
  return arrays_.emplace(name, HostArray{array, {array.first.storage, dtype, layout}})
      .first->second.view;
}

Result<double> DeviceCheck::run(const DeviceLaunch& planned, DeviceOperator::Launcher launch,
                                double more, FunctionRef<Status()> on_model) {
  std::vector<std::span<std::byte>> copies;
  for (const model::DeviceArray& wanted : planned.arrays) {
    if (wanted.workspace_offset) continue;
    HostArray& array = arrays_.at(wanted.name);
    array.copy = memory_.convert("a copy", array.view, wanted.format);
    copies.emplace_back(array.copy.first.storage, static_cast<std::size_t>(wanted.bytes));
  }
  TILEWRIGHT_TRY(launch(planned, copies));
  TILEWRIGHT_TRY(on_model());
  double most = 0;
  for (const model::DeviceArray& own : planned.arrays) {
    if (own.workspace_offset || !own.is_written) continue;
    const Result<double> difference = arrays_.at(own.name).difference(own.name, more);
    TILEWRIGHT_TRY(difference.status());
    most = std::max(most, *difference);
  }
  return most;
}

Result<double> DeviceCheck::HostArray::difference(std::string_view name, double more) const {
  double largest = std::numeric_limits<f32>::min();
  double most = 0;
  for (Index i = 0; i < view.layout().batch_count(); ++i) {
    const std::vector<f32> theirs = model::read_tile<f32>(copy.matrix(i));
    for (auto other = theirs.begin();
         const double expected : model::read_tile<f32>(own.matrix(i))) {
      const double found = *other++;
      if (std::isfinite(expected)) largest = std::max(largest, std::abs(expected));
      if (expected == found || (std::isnan(expected) && std::isnan(found))) continue;
      most = std::isnan(expected - found) ? std::numeric_limits<double>::infinity()
                                          : std::max(most, std::abs(expected - found));
    }
  }
  const DType dtype = view.dtype();
  const double allowed = is_element(dtype) ? (1e-4 + last_place(dtype) + more) * largest
                         : is_byte(dtype)  ? 1
                                           : 0;
  if (most <= allowed) return most / largest;
  return invalid_value(name, " differs from the model's by ", std::to_string(most / largest),
                       " of its largest element");
}

}  // namespace tilewright::ops::aicore::detail
