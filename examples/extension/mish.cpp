// A fused kernel of your own as a Python extension: mish(x × weightᵀ + bias).

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>

#include "tilewright/tilewright.hpp"

namespace nb = nanobind;

namespace {

template <std::size_t Rank>
using Input = nb::ndarray<const float, nb::ndim<Rank>, nb::device::cpu>;

tw::Matrix<const float> view(const Input<2>& array) {
  const auto mode = [&](std::size_t axis) {
    return tw::mode(static_cast<tw::Index>(array.shape(axis)), array.stride(axis));
  };
  return tw::tensor(array.data(), mode(0), mode(1));
}

tw::Status fused(tw::Matrix<const float> x, tw::Matrix<const float> weight,
                 std::span<const float> bias, tw::Matrix<float> out) {
  const auto mish = [](const auto& v) { return v * tw::tanh(tw::log1p(tw::exp(v))); };
  const auto epilogue = tw::map(tw::acc + tw::per_column(bias), mish);
  return tw::Gemm<float, float, float>{}.run(x, weight.transposed(), out, epilogue);
}

auto linear(const Input<2>& x, const Input<2>& weight,
            const nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>& bias) {
  const std::size_t m = x.shape(0);
  const std::size_t n = weight.shape(0);
  auto* out = new float[m * n];
  const nb::capsule owner(out, [](void* memory) noexcept { delete[] static_cast<float*>(memory); });

  tw::Status status;
  {
    const nb::gil_scoped_release unlocked;
    status = fused(view(x), view(weight), {bias.data(), bias.size()},
                   tw::row_major(out, view(x).rows(), view(weight).rows()));
  }
  if (status.code() == tw::StatusCode::out_of_memory) throw std::bad_alloc();
  if (!status.ok()) throw nb::value_error(status.message().c_str());
  return nb::ndarray<nb::numpy, float, nb::ndim<2>>(out, {m, n}, owner);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(mish, module) {
  module.def("linear", linear, nb::arg("x"), nb::arg("weight"), nb::arg("bias"),
             "mish(x @ weight.T + bias), in one pass.");
}
