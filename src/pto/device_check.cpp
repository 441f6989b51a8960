// Checks a device's results for an emitted product.

#include <random>

#include "fixed_product.hpp"

namespace tilewright::ops::aicore {
namespace {

namespace model = tilewright::aicore;

/// A matrix of random numbers, on the host.
class HostArray {
 public:
  HostArray(DType dtype, const ArrayLayout& layout, f32 largest, std::mt19937& random)
      : program_(model::chips[0], 1),
        array_(program_.allocate("an array", dtype, model::Format::row, layout)) {
    std::uniform_real_distribution<f32> number(dtype == DType::u8 ? 0 : -largest, largest);
    std::vector<f32> values(static_cast<std::size_t>(layout.extent(0) * layout.extent(1)));
    for (Index i = 0; i < layout.batch_count(); ++i) {
      std::ranges::generate(values, [&] { return number(random); });
      model::write_tile(values, array_.matrix(i));
    }
    view_ = AnyOutput(array_.first.storage, dtype, layout);
  }

  const AnyOutput& view() const { return view_; }

  /// Returns the bytes of a copy for the device.
  std::span<std::byte> copy_as(const model::DeviceArray& wanted) {
    copy_ = program_.convert("a copy", view_, wanted.format);
    return {copy_.first.storage, static_cast<std::size_t>(wanted.bytes)};
  }

  /// Returns how far the copy is from this, relative to the largest finite element. It allows for
  /// sums in another order, and for the last place of the type.
  Result<double> difference(std::string_view name) const {
    double largest = std::numeric_limits<f32>::min();
    double most = 0;
    for (Index i = 0; i < view_.layout().batch_count(); ++i) {
      const std::vector<f32> theirs = model::read_tile<f32>(copy_.matrix(i));
      for (auto other = theirs.begin();
           const double own : model::read_tile<f32>(array_.matrix(i))) {
        const double found = *other++;
        if (std::isfinite(own)) largest = std::max(largest, std::abs(own));
        if (own == found || (std::isnan(own) && std::isnan(found))) continue;
        most = std::isnan(own - found) ? std::numeric_limits<double>::infinity()
                                       : std::max(most, std::abs(own - found));
      }
    }
    const DType dtype = view_.dtype();
    const double last_place = dtype == DType::f16 ? 0x1p-10 : dtype == DType::bf16 ? 0x1p-7 : 0;
    const double allowed = is_element(dtype) ? (1e-4 + last_place) * largest
                           : is_byte(dtype)  ? 1
                                             : 0;
    if (most <= allowed) return most / largest;
    return invalid_value(name, " differs from the model's by ", std::to_string(most / largest),
                         " of its largest element");
  }

 private:
  model::Program program_;
  model::GlobalArray array_;
  model::GlobalArray copy_;
  AnyOutput view_;
};

}  // namespace

Result<double> DeviceProduct::check(GemmShape shape, Index batches, Launcher launch) const {
  const Result<DeviceLaunch> planned = tiling(shape, batches);
  TILEWRIGHT_TRY(planned.status());
  return tilewright::detail::catching_refusal([&]() -> Result<double> {
    const auto [m, n, k] = shape;
    const DType dtype = product_->problem.dtype;
    std::mt19937 random(1);  // NOLINT(cert-msc*)
    std::map<std::string, HostArray> arrays;
    const auto add = [&](const std::string& name, DType type, const ArrayLayout& layout,
                         f32 largest) {
      return arrays.try_emplace(name, type, layout, is_element(type) ? largest : 4, random)
          .first->second.view();
    };
    const AnyArray a =
        add("a", dtype, ArrayLayout(std::array{batches, m, k}), 3 / std::sqrt(static_cast<f32>(k)));
    const AnyArray b = add("b", dtype, ArrayLayout(std::array{batches, k, n}), 1);
    const AnyOutput out =
        add("out", *product_->problem.out_dtype, ArrayLayout(std::array{batches, m, n}), 1);
    std::vector<void*> terms;
    for (const detail::FixedProduct::Array& own : product_->arrays)
      terms.push_back(add(own.name, own.dtype, own.layout({shape, batches}), 1).data());

    std::vector<std::span<std::byte>> copies;
    for (const model::DeviceArray& own : planned->arrays) {
      if (!own.workspace_offset) copies.push_back(arrays.at(own.name).copy_as(own));
    }
    TILEWRIGHT_TRY(launch(*planned, copies));

    const epilogue::Program program = product_->epilogue_for({shape, batches}, terms);
    Settings settings = product_->settings;
    settings.epilogue = product_->steps.empty() ? nullptr : &program;
    TILEWRIGHT_TRY(matmul(a, b, out, settings).status());
    double most = 0;
    for (const model::DeviceArray& own : planned->arrays) {
      if (own.workspace_offset || !own.is_written) continue;
      const Result<double> difference = arrays.at(own.name).difference(own.name);
      TILEWRIGHT_TRY(difference.status());
      most = std::max(most, *difference);
    }
    return most;
  });
}

}  // namespace tilewright::ops::aicore
