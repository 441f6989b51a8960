// A ready operator from C++: link tilewright::ops, and no template is compiled.

#include <array>
#include <cstdio>

#include "tilewright/ops/matmul.hpp"

int main() {
  const std::array<tw::f32, 3> x{1, 2, 3};
  const std::array<tw::f32, 6> weight{1, 0, -1, 1, 1, 1};
  const std::array<tw::f32, 2> bias{0.5F, 0.5F};
  std::array<tw::f32, 2> out{};

  const tw::Result<tw::ops::Weights> packed = tw::ops::pack(tw::array(weight.data(), {2, 3}));
  const tw::Status status =
      !packed.ok() ? packed.status()
                   : tw::ops::linear(tw::array(x.data(), {3}), *packed, tw::array(out.data(), {2}),
                                     {.bias = tw::array(bias.data(), {2}),
                                      .activation = tw::ops::Activation::relu});
  if (!status.ok()) {
    std::fprintf(stderr, "%s\n", status.message().c_str());
    return 1;
  }
  std::printf("relu(x @ w.T + bias) = [%g, %g]\n", out[0], out[1]);
}
